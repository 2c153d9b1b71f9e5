"""Time work on a device with events."""

import contextlib
import ctypes
import statistics
from collections.abc import Callable

from jitcache.runtime.buffers import Buffer
from jitcache.runtime.devices import Device
from jitcache.runtime.driver import DriverError

_BUDGET_MILLISECONDS = 25
_MIN_RUNS, _MAX_RUNS = 3, 50
_FLUSH_BYTES_PER_SM = 512 << 10  # copying this much reads and writes more than any GPU's L2 holds


class Timer:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._flush: Buffer | None = None
        with contextlib.suppress(DriverError):  # the framework may have taken all the memory
            self._flush = Buffer(device, (2, device.multiprocessors * _FLUSH_BYTES_PER_SM), "uint8")

    def close(self) -> None:
        if self._flush:
            self._flush.close()

    def measure(self, work: Callable[[], object], reset: Callable[[], None], stream: int) -> float:
        """The median time of `work` on the stream, in milliseconds. `reset` runs after each time, and is not timed."""
        times: list[float] = []
        while len(times) < _MIN_RUNS or (len(times) < _MAX_RUNS and sum(times) < _BUDGET_MILLISECONDS):
            times.append(self._once(work, stream))
            reset()
            if len(times) == _MIN_RUNS and len(set(times)) == 1:  # more runs would say the same
                break
        return statistics.median(times)

    def _once(self, work: Callable[[], object], stream: int) -> float:
        driver = self._device.driver
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._device.entered())
            start, end = (driver.query("cuEventCreate", 0) for _ in range(2))
            for event in (start, end):
                stack.callback(driver.functions["cuEventDestroy_v2"], event)
            if self._flush:  # it also keeps the GPU busy while the host enqueues the work
                half = self._flush.nbytes // 2
                driver.call("cuMemcpyDtoDAsync_v2", self._flush.address, self._flush.address + half, half, stream)
            driver.call("cuEventRecord", start, stream)
            work()
            driver.call("cuEventRecord", end, stream)
            driver.call("cuEventSynchronize", end)
            elapsed = ctypes.c_float()
            driver.call("cuEventElapsedTime", ctypes.byref(elapsed), start, end)
            return elapsed.value
