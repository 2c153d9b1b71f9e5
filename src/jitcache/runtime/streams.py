"""Which stream a launch goes on. It is asked anew each time: a remembered one would empty a graph."""

import contextlib
import ctypes
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache.driver_api import Error, EventFlag
from jitcache.errors import ArgumentError
from jitcache.runtime.arrays import LEGACY_STREAM, Array
from jitcache.runtime.driver import Driver

if TYPE_CHECKING:
    from jitcache.runtime.devices import Device

_PER_THREAD = 2  # the per-thread default stream
_MAX_SHARED_BYTES = 256 << 10  # a handle is the address of an allocation, and lies far above this


class Queue(NamedTuple):
    stream: int
    producers: Collection[int]  # the other streams that may have work on a launch's arrays


def handle_of(stream: Any) -> int:
    """The driver's handle for torch's or CuPy's stream, an object with `__cuda_stream__`, or an integer."""
    handle = stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "cuda_stream") or hasattr(stream, "ptr"):
        handle = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
    elif (torch := sys.modules.get("torch")) and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        handle = torch.cuda.Stream(**fields).cuda_stream  # torch.accelerator's streams do not tell their handle
    elif isinstance(stream, ctypes.c_void_p):
        handle = stream.value or 0
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise ArgumentError(f"stream must be torch's or CuPy's, a handle, or have __cuda_stream__; not {stream!r}.")
    if handle is stream and _PER_THREAD < handle <= _MAX_SHARED_BYTES:  # the driver would crash on it
        raise ArgumentError(
            f"stream is {handle}, which is no stream's handle. If it is a size, note that the order is "
            "kernel[grid, block, stream, shared_bytes], unlike that of <<<...>>>: "
            f"write kernel[grid, block, None, {handle}]."
        )
    return handle


def queue_for(arrays: Sequence[Array], device: "Device", stream: object = None) -> Queue:
    """Where a launch on these arrays goes: on `stream`, or else on the first array's current one."""
    by_source: dict[object, int] = {}  # each library is asked once
    for array in arrays:
        source = array.stream or array.library
        if source not in by_source and (found := array.library.stream_of(array, device.ordinal)) is not None:
            by_source[source] = found
    if type(stream) is int and 0 <= stream <= _PER_THREAD:
        # This may be the 0 of `<<<grid, block, 0>>>`. Work that is ordered with both streams suits either reading.
        current = queue_for(arrays, device)
        return Queue(current.stream, {*current.producers, stream or LEGACY_STREAM} - {current.stream or LEGACY_STREAM})
    if stream is not None:
        handle = handle_of(stream)
        for array in arrays:
            if array.library.orders_named_streams:
                by_source.pop(array.library, None)
    elif by_source:
        handle = next(iter(by_source.values()))
        if len(by_source) == 1:
            return Queue(handle, ())
    else:
        handle = device.host.platform.default_stream(device.ordinal)
    return Queue(handle, {each or LEGACY_STREAM for each in by_source.values()} - {handle or LEGACY_STREAM})


@contextlib.contextmanager
def ordered(queue: Queue, driver: Driver) -> Iterator[None]:
    """Work on the queue's stream after what is on its producers now, and before what is put on them later."""
    stream, others = queue
    if others and is_capturing(driver, stream):  # to wait for work outside the graph would spoil the capture
        others = {other for other in others if other > _PER_THREAD and is_capturing(driver, other)}
    for other in others:
        _wait(driver, stream, other)
    yield
    for other in others:
        _wait(driver, other, stream)


def _wait(driver: Driver, waiter: int, awaited: int) -> None:
    event = driver.query("cuEventCreate", EventFlag.DISABLE_TIMING)
    try:
        driver.call("cuEventRecord", event, awaited)
        driver.call("cuStreamWaitEvent", waiter, event, 0)
    finally:
        driver.call("cuEventDestroy_v2", event)


def is_capturing(driver: Driver, stream: int) -> bool:
    status = ctypes.c_int()
    code = driver.functions["cuStreamIsCapturing"](stream, ctypes.byref(status))
    return bool(status.value) or code == Error.STREAM_CAPTURE_IMPLICIT
