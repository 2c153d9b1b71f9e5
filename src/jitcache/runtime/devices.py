"""This process's GPUs."""

import contextlib
import ctypes
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import settings
from jitcache.artifacts.fetch import Destination
from jitcache.compiler.target import Target
from jitcache.driver_api import DeviceAttribute
from jitcache.errors import ArgumentError, NoDeviceError
from jitcache.process import PerProcess
from jitcache.runtime import fastpath
from jitcache.runtime.arguments import struct_bytes
from jitcache.runtime.arrays import Pointer, arrays_in, leaves
from jitcache.runtime.context import Context
from jitcache.runtime.driver import Driver
from jitcache.runtime.platform import Platform, choose
from jitcache.tracing import outside_graphs
from jitcache.wording import plural

if TYPE_CHECKING:
    from jitcache.compiler.gpus import DeviceCaps

_ADDRESSES = range(1 << 16, 1 << 57)  # the driver need not be asked about other numbers


class DeviceInfo(NamedTuple):
    """What `jitcache.device` returns."""

    name: str
    sm: int
    multiprocessors: int
    shared_limit: int


class Device:
    def __init__(self, host: "Host", ordinal: int) -> None:
        self.host = host
        self.driver = driver = host.driver
        self.ordinal = ordinal
        self.handle = driver.query("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self.handle)
        self.name = name.value.decode(errors="replace")
        self.sm = 10 * self.attribute(DeviceAttribute.COMPUTE_CAPABILITY_MAJOR)
        self.sm += self.attribute(DeviceAttribute.COMPUTE_CAPABILITY_MINOR)
        self.shared_limit = self.attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self.multiprocessors = self.attribute(DeviceAttribute.MULTIPROCESSOR_COUNT)
        self._other_contexts: dict[int, Context] = {}

    def __str__(self) -> str:
        major, minor = self.driver.version
        return f"cuda:{self.ordinal} ({self.name}, sm_{self.sm}, driver CUDA {major}.{minor})"

    @property
    def destination(self) -> Destination:
        return Destination(Target(self.sm), self.driver.version, str(self))

    @cached_property
    def caps(self) -> "DeviceCaps":
        """The capabilities, capped at those usual for the model, so that calls select only what warmup builds."""
        from jitcache.compiler.gpus import DeviceCaps  # only operators ask

        usual = DeviceCaps.of(self.sm, self.name)
        return usual._replace(shared_limit=min(self.shared_limit, usual.shared_limit))

    @cached_property
    def primary(self) -> Context:
        """The context that torch and CuPy use. Making it takes GPU memory, so it waits until needed."""
        return Context(self, self.driver.query("cuDevicePrimaryCtxRetain", self.handle))

    def entered(self) -> contextlib.AbstractContextManager[Context]:
        """Work in this thread's context if that is on this device, or else in the primary one."""
        driver = self.driver
        handle = driver.query("cuCtxGetCurrent")
        if handle == self.primary.handle:
            return self.primary
        if handle and driver.query("cuCtxGetDevice") == self.handle:
            identity = ctypes.c_ulonglong()  # a handle can be reused after its context is destroyed
            driver.call("cuCtxGetId", handle, ctypes.byref(identity))
            return self._other_contexts.setdefault(identity.value, Context(self, handle))
        return self._pushed()

    @contextlib.contextmanager
    def _pushed(self) -> Iterator[Context]:
        self.driver.call("cuCtxPushCurrent_v2", self.primary.handle)
        try:
            yield self.primary
        finally:
            self.driver.query("cuCtxPopCurrent_v2")

    def attribute(self, attribute: DeviceAttribute) -> int:
        return self.driver.query("cuDeviceGetAttribute", attribute, self.handle)


class Host:
    """The platform, its driver and its devices, with the settings that launches would otherwise keep asking for."""

    def __init__(self, platform: Platform) -> None:
        self.settings = settings.current()
        self.platform = platform
        self.driver = Driver(platform)
        self.devices = [Device(self, ordinal) for ordinal in range(self.driver.device_count)]

    def device(self, ordinal: int | None = None) -> Device:
        """The device with this ordinal, or by default this thread's current one."""
        if ordinal is None:
            has_context = self.driver.query("cuCtxGetCurrent")
            handle = self.driver.query("cuCtxGetDevice") if has_context else self.devices[0].handle
            return next(device for device in self.devices if device.handle == handle)
        if ordinal >= len(self.devices):
            raise NoDeviceError(f"there is no cuda:{ordinal}: the driver has {plural(len(self.devices), 'GPU')}.")
        return self.devices[ordinal]

    def named(self, given: object, values: Sequence[object] = ()) -> Device:
        """The device that a user means by an ordinal, by "cuda:1", or by torch's or CuPy's device.

        None and a bare "cuda" leave the choice to the described arguments in `values`.
        """
        if given is None or (self.platform.uses_host_memory and str(given) == "cpu"):  # where `x.device` is then
            return self.device_for(values)
        match = re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", str(getattr(given, "id", given)))
        if not match:
            raise ArgumentError(f"a device is an ordinal such as 0, or torch's or CuPy's CUDA device; not {given!r}.")
        return self.device(int(match[1])) if match[1] else self.device_for(values)

    def device_for(self, values: Sequence[Any]) -> Device:
        """The device of the first array among described arguments, else of their addresses, else the current one."""
        for array in arrays_in(values):
            if array.device is not None:
                return self.device(array.device)
        if len(self.devices) == 1:
            return self.devices[0]
        addresses = [value.target for value in values if type(value) is Pointer and type(value.target) is int]
        if (first := next(self._holders(addresses), None)) is not None:
            return self.device(first)
        # A struct may hold pointers to each peer of the current device, in the order of their ranks.
        current, holders = self.device(), set(self._holders(_words_of_structs(values)))
        if not holders or current.ordinal in holders:
            return current
        if len(holders) > 1:
            places = " and ".join(f"cuda:{each}" for each in sorted(holders))
            raise ArgumentError(f"the launch's structs point to {places}. Choose with kernel.launch(..., device=).")
        return self.device(holders.pop())

    def _holders(self, addresses: Iterable[int]) -> Iterator[int]:
        ordinals = (self.driver.device_holding(each) for each in addresses if each in _ADDRESSES)
        return (each for each in ordinals if each is not None)

    def reconfigure(self) -> None:
        """Take up new settings. If they ask for other devices, the next launch makes a new host."""
        self.close()
        old, self.settings = self.settings, settings.current()
        if old.platform != self.settings.platform:
            state.host = None

    def close(self) -> None:
        """Make the C launcher forget every launch."""
        fastpath.end_session()


def _words_of_structs(values: Sequence[object]) -> Iterator[int]:
    """Each may be a pointer. Bytes and NumPy records do not say which are."""
    for value in leaves(values):
        if type(value) is Pointer and type(value.target) is int:
            yield value.target
        elif (data := struct_bytes(value)) and len(data) % 8 == 0:
            yield from memoryview(data).cast("Q")


class _State(PerProcess):
    def reset(self) -> None:
        super().reset()
        self.host: Host | None = None

    def after_fork(self) -> None:
        fastpath.end_session()  # the parent's driver handles are void
        self.reset()

    def reconfigure(self) -> None:
        if self.host:
            self.host.reconfigure()


state = _State()
settings.listeners.append(state.reconfigure)


def host() -> Host:
    if state.host is None:
        with state.lock:
            state.host = state.host or Host(choose()())
    return state.host


@outside_graphs
def device(ordinal: object = None) -> DeviceInfo:
    """Describe a GPU: its `name`, `sm` (90 for an H100), `multiprocessors`, and `shared_limit` in bytes for a block.

    Args:
        ordinal: an integer, or torch's or CuPy's device. By default, this thread's current one.
    """
    found = host().named(ordinal)
    return DeviceInfo(found.name, found.sm, found.multiprocessors, found.shared_limit)
