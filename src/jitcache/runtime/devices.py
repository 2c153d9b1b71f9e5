"""This process's GPUs, and the contexts that kernels are loaded in."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from functools import cached_property

from jitcache import settings
from jitcache.artifacts.fetch import Destination
from jitcache.compiler.target import Target
from jitcache.driver_api import DeviceAttribute
from jitcache.errors import NoDeviceError
from jitcache.runtime.driver import Driver, open_driver
from jitcache.wording import plural


class Context:
    def __init__(self, device: "Device", handle: int) -> None:
        self.device = device
        self.handle = handle


class Device:
    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self.handle = driver.query("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self.handle)
        self.name = name.value.decode(errors="replace")
        self.sm = 10 * self._attribute(DeviceAttribute.COMPUTE_CAPABILITY_MAJOR)
        self.sm += self._attribute(DeviceAttribute.COMPUTE_CAPABILITY_MINOR)
        self.shared_limit = self._attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self._others: dict[int, Context] = {}

    def __str__(self) -> str:
        major, minor = self.driver.version
        return f"cuda:{self.ordinal} ({self.name}, sm_{self.sm}, driver CUDA {major}.{minor})"

    @property
    def destination(self) -> Destination:
        return Destination(Target(self.sm), self.driver.version, str(self))

    @cached_property
    def primary(self) -> Context:
        """The context that torch and CuPy use. Making it takes GPU memory, so it waits until needed."""
        return Context(self, self.driver.query("cuDevicePrimaryCtxRetain", self.handle))

    @contextlib.contextmanager
    def entered(self) -> Iterator[Context]:
        """Work in this thread's context if that is on this device, or else in the primary one."""
        driver = self.driver
        handle = driver.query("cuCtxGetCurrent")
        if handle == self.primary.handle:
            yield self.primary
        elif handle and driver.query("cuCtxGetDevice") == self.handle:
            identity = ctypes.c_ulonglong()  # a handle can be reused after its context is destroyed
            driver.call("cuCtxGetId", handle, ctypes.byref(identity))
            yield self._others.setdefault(identity.value, Context(self, handle))
        else:
            driver.call("cuCtxPushCurrent_v2", self.primary.handle)
            try:
                yield self.primary
            finally:
                driver.query("cuCtxPopCurrent_v2")

    def _attribute(self, attribute: DeviceAttribute) -> int:
        return self.driver.query("cuDeviceGetAttribute", attribute, self.handle)


class Host:
    """The driver and its devices, with the settings that launches would otherwise keep asking for."""

    def __init__(self) -> None:
        self.settings = settings.current()
        self.driver = open_driver()
        self.machine = self.driver.machine
        self.memory_is_the_hosts = bool(self.machine)  # the benchmarks set it too, against their stand-in driver
        self.devices = [Device(self.driver, each) for each in range(self.driver.query("cuDeviceGetCount"))]

    def device(self, ordinal: int | None = None) -> Device:
        """Without an ordinal, this thread's current device."""
        if ordinal is None:
            has_context = self.driver.query("cuCtxGetCurrent")
            handle = self.driver.query("cuCtxGetDevice") if has_context else self.devices[0].handle
            return next(device for device in self.devices if device.handle == handle)
        if ordinal >= len(self.devices):
            raise NoDeviceError(f"there is no cuda:{ordinal}: the driver has {plural(len(self.devices), 'GPU')}.")
        return self.devices[ordinal]


_host: Host | None = None
_lock = threading.Lock()
_listeners: list[Callable[[], None]] = []


def host() -> Host:
    global _host
    if _host is None:
        with _lock:
            _host = _host or Host()
    return _host


def reset() -> None:
    global _host, _lock
    _host, _lock = None, threading.Lock()
    _changed()


def on_change(listener: Callable[[], None]) -> None:
    """Call `listener` when the host is dropped, or its settings change."""
    _listeners.append(listener)


def _changed() -> None:
    for listener in _listeners:
        listener()


def _reconfigured() -> None:
    if _host and _host.settings.emulate != settings.current().emulate:
        reset()
    elif _host:
        _host.settings = settings.current()
        _changed()


settings.on_configure(_reconfigured)
os.register_at_fork(after_in_child=reset)
