"""This process's GPUs, and the contexts that kernels are loaded in."""

import contextlib
import ctypes
from _thread import RLock
from collections.abc import Iterator, Sequence
from functools import cached_property

from jitcache import settings
from jitcache.artifacts.artifact import Artifact
from jitcache.artifacts.fetch import Destination
from jitcache.compiler.capabilities import DeviceCaps
from jitcache.compiler.target import Target
from jitcache.driver_api import DeviceAttribute
from jitcache.errors import NoDeviceError
from jitcache.process import state
from jitcache.runtime import fastpath
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.driver import Driver
from jitcache.runtime.function import Function
from jitcache.runtime.platform import Platform, choose
from jitcache.wording import plural


class Context:
    """A CUDA context, with the kernels that are loaded in it. As a context manager it does nothing."""

    def __init__(self, device: "Device", handle: int) -> None:
        self.device = device
        self.handle = handle
        self.functions: dict[str, Function] = {}  # by key
        self._lock = RLock()

    def load(self, artifact: Artifact, stream: int) -> Function:
        """Load each artifact once. The context must be current."""
        with self._lock:
            if artifact.key not in self.functions:
                self.functions[artifact.key] = Function(artifact, self, stream)
            return self.functions[artifact.key]

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Device:
    def __init__(self, host: "Host", ordinal: int) -> None:
        self.host = host
        self.driver = driver = host.driver
        self.ordinal = ordinal
        self.handle = driver.query("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self.handle)
        self.name = name.value.decode(errors="replace")
        self.sm = 10 * self._attribute(DeviceAttribute.COMPUTE_CAPABILITY_MAJOR)
        self.sm += self._attribute(DeviceAttribute.COMPUTE_CAPABILITY_MINOR)
        self.shared_limit = self._attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self._other_contexts: dict[int, Context] = {}

    def __str__(self) -> str:
        major, minor = self.driver.version
        return f"cuda:{self.ordinal} ({self.name}, sm_{self.sm}, driver CUDA {major}.{minor})"

    @property
    def destination(self) -> Destination:
        return Destination(Target(self.sm), self.driver.version, str(self))

    @cached_property
    def caps(self) -> DeviceCaps:
        """Its capabilities, capped at its SM's usual ones so that it selects only what a build host has warmed."""
        usual = DeviceCaps.of(self.sm)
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

    def _attribute(self, attribute: DeviceAttribute) -> int:
        return self.driver.query("cuDeviceGetAttribute", attribute, self.handle)


class Host:
    """The platform, its driver and its devices, with the settings that launches would otherwise keep asking for."""

    def __init__(self, platform: Platform) -> None:
        self.settings = settings.current()
        self.platform = platform
        self.generation = 0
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

    def device_for(self, values: Sequence[object]) -> Device:
        """The device of the first array among described arguments, else of the first address, else the current one."""
        addresses = []
        for value in values:
            target = value.target if type(value) is Pointer else value
            if type(target) is Array and target.device is not None:
                return self.device(target.device)
            if type(value) is Pointer and isinstance(target, int):
                addresses.append(target)
        return self.device(self.driver.device_holding(addresses[0]) if addresses else None)

    def reconfigure(self) -> None:
        """Take up new settings. If they ask for other devices, the next launch makes a new host."""
        self.close()
        old, self.settings = self.settings, settings.current()
        if old.platform != self.settings.platform:
            state.host = None

    def close(self) -> None:
        """Make the C launcher, or its shortcuts, forget every launch."""
        self.generation += 1
        fastpath.end_session()


def host() -> Host:
    if state.host is None:
        with state.lock:
            state.host = state.host or Host(choose()())
    return state.host
