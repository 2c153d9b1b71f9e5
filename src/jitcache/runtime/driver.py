"""Calls into the CUDA driver, with its error codes turned into exceptions."""

import ctypes
import os

from jitcache.driver_api import PROTOTYPES, Error, PointerAttribute
from jitcache.errors import LaunchError, NoDeviceError
from jitcache.runtime.platform import FORKED, LIBRARY, WITHOUT_A_GPU, Platform

_START_HINTS: dict[int, str] = {
    Error.NOT_INITIALIZED: f"\n  The usual cause: {FORKED}",
    Error.STUB_LIBRARY: f" That {LIBRARY} is the toolkit's stub: take its folder out of LD_LIBRARY_PATH.",
    Error.SYSTEM_DRIVER_MISMATCH: f" {LIBRARY} and the kernel module differ, as after an update with no reboot.",
}


class DriverError(LaunchError):
    """A driver call failed. Callers that know more about the circumstances explain it further."""

    code: int
    fault: str | None  # the platform's account of what the kernel did wrong


def installed_release(platform: Platform) -> tuple[int, int]:
    """The driver's CUDA release. This does not initialise it, so the process may still fork."""
    version = ctypes.c_int()
    platform.load_driver()["cuDriverGetVersion"](version)
    return divmod(version.value // 10, 100)


class Driver:
    """A driver that is initialised and has at least one device."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.functions = platform.load_driver()
        try:
            self.version = divmod(self.query("cuDriverGetVersion") // 10, 100)
            self.device_count = self._start()
        except DriverError as error:
            hint = _START_HINTS.get(error.code, "")
            raise NoDeviceError(f"the NVIDIA driver does not start: {error.args[0]}.{hint}{WITHOUT_A_GPU}") from None
        if not self.device_count:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            hidden = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
            release = "{}.{}".format(*self.version)
            raise NoDeviceError(f"the NVIDIA driver (CUDA {release}) finds no GPU.{hidden}{WITHOUT_A_GPU}")
        platform.on_start()

    def call(self, name: str, *arguments: object) -> None:
        if code := self.functions[name](*arguments):
            raise self.failure(name, code)

    def query(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives its result."""
        result = PROTOTYPES[name][0]._type_()
        if code := self.functions[name](result, *arguments):
            raise self.failure(name, code)
        return result.value or 0

    def device_holding(self, address: int) -> int | None:
        """The ordinal of the device that has this address, or None for host memory."""
        ordinal = ctypes.c_int()
        name = "cuPointerGetAttribute"
        code = self.functions[name](ctypes.byref(ordinal), PointerAttribute.DEVICE_ORDINAL, address)
        if code not in (0, Error.INVALID_VALUE):
            raise self.failure(name, code)
        return None if code or ordinal.value < 0 else ordinal.value

    def failure(self, name: str, code: int) -> DriverError:
        fault = self.platform.take_fault()
        label, text = (self._text(function, code) for function in ("cuGetErrorName", "cuGetErrorString"))
        error = DriverError(f"{name} returned {label or f'error {code}'}" + (f" ({text})" if text else ""))
        error.code, error.fault = code, fault
        return error

    def _start(self) -> int:
        """Initialise the driver, and return the number of devices."""
        try:
            self.call("cuInit", 0)
            return self.query("cuDeviceGetCount")
        except DriverError as error:
            if error.code != Error.NO_DEVICE:
                raise
            return 0

    def _text(self, function: str, code: int) -> str:
        text = ctypes.c_char_p()
        self.functions[function](code, ctypes.byref(text))
        return (text.value or b"").decode(errors="replace")
