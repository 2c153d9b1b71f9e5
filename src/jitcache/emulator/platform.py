"""The emulator as the runtime's platform."""

import ctypes
from collections.abc import Sequence
from typing import Any

from jitcache.artifacts.artifact import Artifact
from jitcache.driver_api import PROTOTYPES
from jitcache.emulator import machine, on_device
from jitcache.emulator.access import POISON
from jitcache.emulator.driver import EmulatedDriver
from jitcache.emulator.global_memory import Extent
from jitcache.emulator.host import is_readable
from jitcache.runtime import arrays, devices, streams
from jitcache.runtime.arrays import Array
from jitcache.runtime.driver import Driver
from jitcache.runtime.function import Function
from jitcache.runtime.platform import Platform
from jitcache.tracing import outside_graphs


class EmulatedPlatform(Platform):
    uses_host_memory = True
    host_memory_advice = "Place it with jitcache.emulator.on_device"

    def __init__(self) -> None:
        self.machine = machine.current()
        self.place = self._place

    def load_driver(self) -> dict[str, Any]:
        driver = EmulatedDriver(self.machine)
        return {name: driver.function(name) for name in PROTOTYPES}

    def locate(self, array: Array, driver: Driver) -> Array:
        if array.size == 0:
            return array._replace(device=None)
        if not is_readable(array.address):
            return array._replace(invalid_reason="is in a real GPU's memory, but JITCACHE_EMULATE is set")
        return array._replace(device=driver.device_holding(array.address))

    def default_stream(self, ordinal: int) -> int:
        return self.machine.thread.stream

    def take_fault(self) -> str | None:
        thread = self.machine.thread
        interruption, fault = thread.interruption, thread.fault
        thread.interruption = thread.fault = None
        if interruption:
            raise interruption
        return fault

    def on_start(self) -> None:
        """Unlike CUDA, the emulator survives a fork."""

    def on_load(self, artifact: Artifact) -> None:
        if artifact.cubin:
            self.machine.ptx_by_cubin[artifact.cubin] = artifact.ptx

    def on_launch(self, function: Function | None, values: Sequence[object]) -> None:
        """The next kernels may touch the bytes of these arrays."""
        labels = [f" ({parameter})" for parameter in function.signature] if function else [""] * len(values)
        self.machine.thread.register_extents(
            Extent(array.span.start, array.span.stop, f"argument {position}{label}", not array.readonly, array.owner)
            for position, (label, value) in enumerate(zip(labels, values, strict=True), 1)
            for array in arrays.arrays_in([value])
        )

    def on_allocate(self, result: object, like: object) -> None:
        """A new array starts as NaN, so that reading it before writing it shows."""
        model, made = arrays.describe_all([like, result], devices.host())
        if (
            isinstance(model, Array)
            and isinstance(made, Array)
            and model.device is not None
            and not made.invalid_reason
        ):
            ctypes.memset(made.address, POISON, len(made.span))
            if made.library is not arrays.CUPY:
                on_device(result, model.device)

    @outside_graphs  # the C launcher comes straight here from compiled code
    def _place(self, function: Function | None, arguments: Sequence[object]) -> tuple[int, int] | None:
        host = devices.host()
        values = arrays.describe_all(arguments, host)
        found, device = arrays.arrays_in(values), host.device_for(values)
        if any(array.invalid_reason or array.device != device.ordinal for array in found):
            return None
        self.on_launch(function, values)
        return device.ordinal, streams.queue_for(found, device).stream
