"""The emulated driver: the functions of `driver_api`, with the real one's rules and error codes."""

import ctypes
from typing import Any

from jitcache import driver_api
from jitcache.driver_api import Error
from jitcache.emulator.driver.devices import DeviceCalls
from jitcache.emulator.driver.kernels import KernelCalls
from jitcache.emulator.driver.launches import LaunchCalls
from jitcache.emulator.driver.memory import MemoryCalls
from jitcache.emulator.driver.state import require
from jitcache.emulator.driver.streams import StreamCalls
from jitcache.emulator.faults import Fault
from jitcache.tracing import outside_graphs


class EmulatedDriver(DeviceCalls, KernelCalls, LaunchCalls, MemoryCalls, StreamCalls):
    """Work is done before each call returns, so a fault is reported by its own launch, and is not sticky."""

    def function(self, name: str) -> Any:
        """A real C function pointer, so that callers cannot tell it from libcuda's."""
        method, thread = getattr(self, name), self.machine.thread

        @outside_graphs  # the C launcher comes straight here from compiled code
        def call(*arguments: object) -> int:
            try:
                require(
                    self._initialised or name.startswith(("cuInit", "cuDriver", "cuGetE")),
                    Error.NOT_INITIALIZED,
                )
                method(*arguments)
            except Fault as fault:
                thread.fault = str(fault) or None
                return fault.code
            except BaseException as error:  # such as Ctrl-C, which cannot pass through C
                thread.interruption = error
                return Error.LAUNCH_FAILED
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *driver_api.PROTOTYPES[name])(call)
