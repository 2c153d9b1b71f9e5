"""Allocate arrays: in the caller's library for an operator's results, or straight from the driver."""

import array
import ctypes
import math
from collections.abc import Sequence
from typing import Any

from jitcache import dtypes
from jitcache.errors import ArgumentError
from jitcache.runtime import arguments, arrays, devices, streams
from jitcache.runtime.devices import Device
from jitcache.runtime.launch_errors import refuse_tracer
from jitcache.tracing import outside_graphs

_captured: list[object] = []  # workspaces in CuPy's graphs, any of which may yet be replayed


class Buffer:
    """Device memory with no array library behind it, so that `selftest` needs none."""

    address = 0

    def __init__(self, device: Device, shape: Sequence[int], dtype: str, data: bytes | None = None) -> None:
        self.device, self.shape, self.dtype = device, tuple(shape), dtype
        self.nbytes = math.prod(shape) * dtypes.ITEMSIZE[dtype]
        with device.entered():
            self.address = device.driver.query("cuMemAlloc_v2", max(self.nbytes, 1))
            if data:
                device.driver.call("cuMemcpyHtoD_v2", self.address, data, self.nbytes)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        typestr = f"|V{dtypes.ITEMSIZE[self.dtype]}"
        return {"version": 3, "data": (self.address, False), "shape": self.shape, "typestr": typestr}

    def read(self) -> bytes:
        data = ctypes.create_string_buffer(self.nbytes)
        with self.device.entered():
            self.device.driver.call("cuCtxSynchronize")
            self.device.driver.call("cuMemcpyDtoH_v2", data, self.address, self.nbytes)
        return data.raw

    def close(self) -> None:
        """Free it now. The garbage collector might do so during a graph capture, and spoil that."""
        address, self.address = self.address, 0
        if address:
            with self.device.entered():
                self.device.driver.functions["cuMemFree_v2"](address)  # it waits for work in flight

    __del__ = close


def empty(like: Any, name: str, shape: Sequence[int] | None = None, dtype: str | None = None) -> Any:
    """An uninitialised dense array of `like`'s library, on its device. This launches no kernel."""
    library = arrays.library_of(like)
    if library is None:
        raise ArgumentError(f"{name} must be a torch tensor or a CuPy array, not {type(like).__name__}.")
    if isinstance(like, Buffer):
        return Buffer(like.device, like.shape if shape is None else shape, dtype or like.dtype)
    result = library.empty(like, shape, dtype)
    if result is None:
        raise ArgumentError(f"{name} is a {type(like).__name__}, and jitcache cannot allocate one. Pass out=.")
    if library.needs_placing(like):
        devices.host().platform.on_allocate(result, like)
    return result


@outside_graphs  # the C launcher comes straight here from compiled code
def workspaces(name: str, sizes: Sequence[int], like: Any) -> tuple[Any, ...]:
    """Arrays of so many bytes. The caller never sees them, and so cannot keep them for as long as its graph."""
    made = tuple([empty(like, name, (size,), "uint8") for size in sizes])
    if (library := arrays.library_of(like)) and not library.has_graph_pools:
        stream = library.current_stream(like.device.id)
        if stream and streams.is_capturing(devices.host().driver, stream):
            _captured.append(made)
    return made


def to_ints(source: Any, name: str) -> list[int]:
    """Read a dense int32 vector from its device. This waits for the current stream."""
    host = devices.host()
    (found,) = values = arrays.describe_all([source], host)
    if type(found) is not arrays.Array or found.invalid_reason or (found.dtype, found.strides) != ("int32", (1,)):
        raise ArgumentError(f"{name} must be a contiguous int32 array of one dimension.")
    device = host.device_for(values)
    try:
        arguments.check_placement(found, device)
    except arguments.Mismatch as mismatch:
        raise ArgumentError(f"{name} {mismatch}.") from None
    data, stream = (ctypes.c_int32 * found.size)(), streams.queue_for(values, device).stream
    with device.entered():
        host.platform.on_launch(None, values)
        device.driver.call("cuMemcpyDtoHAsync_v2", data, found.address, ctypes.sizeof(data), stream)
        device.driver.call("cuStreamSynchronize", stream)
    return list(data)


def from_ints(like: Any, name: str, numbers: Sequence[int]) -> Any:
    """As `empty`, for an int32 vector that holds `numbers`."""
    refuse_tracer(f"the copy of {name} to the device")
    host, result = devices.host(), empty(like, name, (len(numbers),), "int32")
    data = array.array("i", numbers).tobytes()
    values = arrays.describe_all([result], host)
    device = host.device_for(values)
    with device.entered():
        host.platform.on_launch(None, values)
        stream = streams.queue_for(values, device).stream
        device.driver.call("cuMemcpyHtoDAsync_v2", values[0].address, data, len(data), stream)
    return result
