"""Time work on a GPU from a cold L2, without the host's share. `autotune`, `warmup --tune` and bench/ all use this."""

import contextlib
import ctypes
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from jitcache.runtime.buffers import Buffer
from jitcache.runtime.devices import Device
from jitcache.runtime.driver import DriverError

_BUDGET_MILLISECONDS = 25
_MIN_RUNS, _MAX_RUNS = 3, 50
_MAX_FLUSHES = 32
_FLUSH_BYTES_PER_SM = 512 << 10  # copying this much reads and writes more than any GPU's L2 holds

K = TypeVar("K", bound=Hashable)


class Timer:
    """Times work on a device with events. Close it afterwards."""

    def __init__(self, device: Device, flush: Callable[[], object] | None = None) -> None:
        """`flush` enqueues work that replaces all that L2 holds. The default is a copy, which needs only the driver."""
        self._device, self._given_flush = device, flush
        self._buffer: Buffer | None = None
        self._flushes = 1  # before each run
        if not flush:
            with contextlib.suppress(DriverError):  # the framework may have taken all the memory
                self._buffer = Buffer(device, (2, device.multiprocessors * _FLUSH_BYTES_PER_SM), "uint8")

    def close(self) -> None:
        if self._buffer:
            self._buffer.close()

    def shortest(self, work: Callable[[], object], reset: Callable[[], None], stream: int) -> float:
        """The shortest time of `work` on the stream, in milliseconds. `reset` follows each run, and is not timed."""
        times: list[float] = []
        while len(times) < _MIN_RUNS or (len(times) < _MAX_RUNS and sum(times) < _BUDGET_MILLISECONDS):
            times.append(self.once(work, stream))
            reset()
            if len(times) == _MIN_RUNS and len(set(times)) == 1:  # more runs would say the same
                break
        return min(times)  # a slow host, and other processes on the GPU, only ever add time

    def once(self, work: Callable[[], object], stream: int) -> float:
        """The time of one run, in milliseconds."""
        driver = self._device.driver
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._device.entered())
            before, start, end = events = [driver.query("cuEventCreate", 0) for _ in range(3)]
            for event in events:
                stack.callback(driver.functions["cuEventDestroy_v2"], event)
            began = time.perf_counter()
            driver.call("cuEventRecord", before, stream)
            for _ in range(self._flushes):
                self._flush(stream)
            driver.call("cuEventRecord", start, stream)
            work()
            driver.call("cuEventRecord", end, stream)
            on_host = 1000 * (time.perf_counter() - began)
            driver.call("cuEventSynchronize", end)
            # The flushes must keep the GPU busy until the host has enqueued the work, or the host is what is timed.
            if 0 < (busy := self._between(before, start)) < on_host:
                self._flushes = min(math.ceil(2 * self._flushes * on_host / busy), _MAX_FLUSHES)
            return self._between(start, end)

    def _flush(self, stream: int) -> None:
        if self._given_flush:
            self._given_flush()
        elif self._buffer:
            address, half = self._buffer.address, self._buffer.nbytes // 2
            self._device.driver.call("cuMemcpyDtoDAsync_v2", address, address + half, half, stream)

    def _between(self, first: int, second: int) -> float:
        self._device.driver.call("cuEventElapsedTime", ctypes.byref(elapsed := ctypes.c_float()), first, second)
        return elapsed.value


def interleaved(contestants: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, float]:
    """The median of each contestant's measurements. They take turns, so that drift hits all alike."""
    names = list(contestants)
    samples: dict[K, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(contestants[name]())
    return {name: statistics.median(values) for name, values in samples.items()}
