"""Which stream a launch goes on. It is asked anew each time: a remembered one would empty a graph."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jitcache.driver_api import Error, EventFlag
from jitcache.errors import ArgumentError
from jitcache.runtime.arrays import Array
from jitcache.runtime.devices import Device
from jitcache.runtime.driver import Driver

_LEGACY = 1  # how an array interface spells the default stream, which the driver also knows as 0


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
    torch, cupy, machine = sys.modules.get("torch"), sys.modules.get("cupy"), device.driver.machine
    for array in arrays:
        if array.library == "torch" and torch and array.owner.is_cuda:
            return int(torch.cuda.current_stream(device.ordinal).cuda_stream)
        if array.library == "cupy" and cupy:
            return int(cupy.cuda.get_current_stream(device.ordinal).ptr)
        if array.stream is not None:
            return array.stream
    if machine:
        return machine.thread.stream
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(device.ordinal).cuda_stream)
    return int(cupy.cuda.get_current_stream(device.ordinal).ptr) if cupy else 0


@contextlib.contextmanager
def ordered_with_producers(arrays: Sequence[Array], stream: int, driver: Driver) -> Iterator[None]:
    """Work on `stream` after, and before, what is on the streams that the arrays' interfaces name."""
    others = {array.stream for array in arrays if array.stream} - {stream or _LEGACY}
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
