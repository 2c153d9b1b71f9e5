"""The driver's function table, from `libcuda` or from the emulator. Nothing touches it until needed."""

import ctypes
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitcache import settings
from jitcache.driver_api import PROTOTYPES, Error
from jitcache.errors import LaunchError, NoDeviceError

if TYPE_CHECKING:
    from jitcache.emulator.machine import Machine

LIBRARY = "libcuda.so.1"

_WITHOUT_A_GPU = (
    "\n  To build kernels for other machines: jitcache warmup --arch sm_90"
    "\n  To run them on the CPU emulator: set JITCACHE_EMULATE=sm_90"
)
_FORKED = (
    "CUDA was initialised before this process was forked, and it does not survive a fork.\n"
    '  Start workers with the "spawn" method, or fork before the first launch. '
    "Compiling for a named target is safe before a fork."
)


class DriverError(LaunchError):
    """A driver call failed. Callers that know more about the circumstances explain it further."""

    code: int
    fault: str | None  # the emulator's account of what the kernel did wrong


class Driver:
    def __init__(self, bind: Callable[[str], Any], machine: "Machine | None" = None) -> None:
        self.functions = {name: bind(name) for name in PROTOTYPES}
        self.machine = machine
        self.version = divmod(self.query("cuDriverGetVersion") // 10, 100)

    def call(self, name: str, *arguments: object) -> None:
        if code := self.functions[name](*arguments):
            raise self.failure(name, code)

    def query(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives its result."""
        result = PROTOTYPES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value or 0

    def failure(self, name: str, code: int) -> DriverError:
        fault = None
        if self.machine:
            thread = self.machine.thread
            interruption, fault = thread.interruption, thread.fault
            thread.interruption = thread.fault = None
            if interruption:
                raise interruption
        label, text = (self._text(function, code) for function in ("cuGetErrorName", "cuGetErrorString"))
        error = DriverError(f"{name} returned {label or f'error {code}'}" + (f" ({text})" if text else ""))
        error.code, error.fault = code, fault
        return error

    def _text(self, function: str, code: int) -> str:
        text = ctypes.c_char_p()
        self.functions[function](code, ctypes.byref(text))
        return (text.value or b"").decode(errors="replace")


_initialised_in: int | None = None


def open_driver() -> Driver:
    """A driver that is initialised and has at least one device."""
    global _initialised_in
    if settings.current().emulate:
        from jitcache.emulator import machine
        from jitcache.emulator.driver import EmulatedDriver

        driver = Driver(EmulatedDriver(machine.current()).function, machine.current())
    elif _initialised_in not in (None, os.getpid()):
        raise NoDeviceError(_FORKED)
    else:
        driver = _load()
    try:
        driver.call("cuInit", 0)
        found = driver.query("cuDeviceGetCount")
    except DriverError as error:
        if error.code != Error.NO_DEVICE:
            raise NoDeviceError(_explain_start(error)) from None
        found = 0
    if not found:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible!r}."
        release = "{}.{}".format(*driver.version)
        raise NoDeviceError(f"the NVIDIA driver (CUDA {release}) finds no GPU.{hidden}{_WITHOUT_A_GPU}")
    if not driver.machine:
        _initialised_in = os.getpid()
    return driver


def _load() -> Driver:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise NoDeviceError(
            f"there is no NVIDIA driver here ({error}). In a container, pass --gpus.{_WITHOUT_A_GPU}"
        ) from None

    def bind(name: str) -> Any:
        if not hasattr(library, name):
            raise NoDeviceError(f"the NVIDIA driver is too old (it lacks {name}): jitcache needs 525 or later.")
        return ctypes.CFUNCTYPE(ctypes.c_int, *PROTOTYPES[name])((name, library))

    try:
        return Driver(bind)
    except DriverError as error:
        raise NoDeviceError(_explain_start(error)) from None


def _explain_start(error: DriverError) -> str:
    hints: dict[int, str] = {
        Error.NOT_INITIALIZED: f"\n  The usual cause: {_FORKED}",
        Error.STUB_LIBRARY: f" That {LIBRARY} is the toolkit's stub: take its folder out of LD_LIBRARY_PATH.",
        Error.SYSTEM_DRIVER_MISMATCH: f" {LIBRARY} and the kernel module differ, as after an update with no reboot.",
    }
    return f"the NVIDIA driver does not start: {error.args[0]}.{hints.get(error.code, '')}{_WITHOUT_A_GPU}"
