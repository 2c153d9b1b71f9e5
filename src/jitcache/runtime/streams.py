"""Which stream a launch goes on. It is asked anew each time: a remembered one would empty a graph."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jitcache.driver_api import Error, EventFlag
from jitcache.errors import ArgumentError
from jitcache.runtime.arrays import Array
from jitcache.runtime.devices import Device
from jitcache.runtime.driver import Driver

_LEGACY = 1  # how an array interface spells the default stream, which the driver also knows as 0
_PER_THREAD = 2  # the other default stream


class Queue(NamedTuple):
    stream: int
    producers: set[int]  # the other streams that may have work on a launch's arrays


def handle_of(stream: Any) -> int:
    """From torch's or CuPy's stream, an object with `__cuda_stream__`, or a handle."""
    handle = stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "cuda_stream") or hasattr(stream, "ptr"):
        handle = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
    elif isinstance(stream, ctypes.c_void_p):
        handle = stream.value or 0
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        raise ArgumentError(f"stream must be torch's or CuPy's, a handle, or have __cuda_stream__; not {stream!r}.")
    return handle


def current(arrays: Sequence[Array], device: Device) -> int:
    """The current stream of the first array's library. With no arrays, that of the library in use."""
    for array in arrays:
        if (stream := _of_array(array, device)) is not None:
            return stream
    torch, cupy, machine = sys.modules.get("torch"), sys.modules.get("cupy"), device.driver.machine
    if machine:
        return machine.thread.stream
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(device.ordinal).cuda_stream)
    return int(cupy.cuda.get_current_stream(device.ordinal).ptr) if cupy else 0


def queue_for(arrays: Sequence[Array], device: Device, stream: object = None) -> Queue:
    """`stream` is the caller's choice, if any. In torch, whoever names a stream also orders it."""
    # One array of each library will do, since asking torch takes microseconds.
    distinct = {(array.library, array.stream): array for array in arrays}.values()
    found = (_of_array(array, device) for array in distinct if stream is None or array.library != "torch")
    handle = current(arrays, device) if stream is None else handle_of(stream)
    return Queue(handle, {each or _LEGACY for each in found if each is not None} - {handle or _LEGACY})


def _of_array(array: Array, device: Device) -> int | None:
    if array.library == "torch" and array.owner.is_cuda:
        return int(sys.modules["torch"].cuda.current_stream(device.ordinal).cuda_stream)
    if array.library == "cupy":
        return int(sys.modules["cupy"].cuda.get_current_stream(device.ordinal).ptr)
    return array.stream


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
