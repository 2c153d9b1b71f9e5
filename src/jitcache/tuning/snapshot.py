"""Keep a copy of the memory that trial runs overwrite, and put it back."""

import ctypes
from collections.abc import Iterable

from jitcache.driver_api import Error
from jitcache.runtime import arrays, streams
from jitcache.runtime.arrays import Array
from jitcache.runtime.buffers import Buffer
from jitcache.runtime.devices import Host
from jitcache.runtime.driver import DriverError
from jitcache.runtime.launcher import LaunchEvent


class Copy:
    """The bytes from an array's lowest address to its highest. They are kept on its device if there is room."""

    def __init__(self, array: Array, host: Host) -> None:
        self._array, self._host, self._span = array, host, array.span
        self._buffer: Buffer | None = None
        try:
            if array.device is not None:
                self._buffer = Buffer(host.device(array.device), (len(self._span),), "uint8")
        except DriverError as error:
            if error.code != Error.OUT_OF_MEMORY:
                raise
        self._on_host = ctypes.create_string_buffer(0 if self._buffer else len(self._span))
        self._address = self._buffer.address if self._buffer else ctypes.addressof(self._on_host)
        self._move(self._address, self._span.start, "cuMemcpyDtoHAsync_v2")

    def restore(self) -> None:
        if self._array.library.can_resize:
            (now,) = arrays.describe_all([self._array.owner], self._host)
            if now.invalid_reason or now.span != self._span:  # it was resized, and its old memory may be another's
                return
        self._move(self._span.start, self._address, "cuMemcpyHtoDAsync_v2")

    def close(self) -> None:
        if self._buffer:
            self._buffer.close()

    def _move(self, destination: int, source: int, with_host: str) -> None:
        if self._array.device is None:
            if (data := ctypes.string_at(source, len(self._span))) != ctypes.string_at(destination, len(data)):
                ctypes.memmove(destination, data, len(data))  # torch does not know when its memory is read-only
            return
        device, driver = self._host.device(self._array.device), self._host.driver
        with device.entered():
            self._host.platform.on_launch(None, [self._array])
            driver.call("cuCtxSynchronize")  # the function may use any streams
            driver.call("cuMemcpyDtoDAsync_v2" if self._buffer else with_host, destination, source, len(self._span), 0)
            driver.call("cuCtxSynchronize")


class Snapshot:
    """The arrays among a call's arguments, and whatever else its launches write.

    An argument is copied at the start, since any library may write it. Other memory, such as a global array, is copied
    just before a launch writes it. That copy is put back only if the next run repeats the write: a single write went
    to a temporary, or filled a table that later calls rely on.
    """

    def __init__(self, arguments: Iterable[object], host: Host) -> None:
        self._host = host
        self._arguments: dict[range, Copy] = {}
        self._others: dict[object, Copy] = {}  # by the kernels and the span, in the order of their first writes
        self._repeated: set[object] = set()
        self._in_this_run: set[object] = set()
        found = arrays.arrays_in(arrays.describe_all(list(arguments), host))
        for array in sorted(found, key=lambda each: -len(each.span)):
            if self._needs_copy(array):
                self._arguments[array.span] = Copy(array, host)

    def before_launch(self, launch: LaunchEvent, kernels: object) -> None:
        """`kernels` identifies the launch's kernels from one run to the next."""
        for array in filter(self._needs_copy, launch.written):
            write = kernels, array.span
            if write in self._in_this_run or streams.is_capturing(self._host.driver, launch.stream):
                continue
            self._in_this_run.add(write)
            if write in self._others:
                self._others[write].restore()  # so that a counter, say, stays within what one call would reach
                self._repeated.add(write)
            else:
                self._others[write] = Copy(array, self._host)

    def restore(self) -> None:
        """Undo a run."""
        self._in_this_run.clear()
        repeated = [copy for write, copy in self._others.items() if write in self._repeated]
        for copy in (*reversed(repeated), *self._arguments.values()):
            copy.restore()

    def forget_launches(self) -> None:
        """Drop the copies that one candidate's launches called for."""
        while self._others:
            self._others.popitem()[1].close()
        self._repeated.clear()

    def close(self) -> None:
        self.forget_launches()
        while self._arguments:
            self._arguments.popitem()[1].close()

    def _needs_copy(self, array: Array) -> bool:
        if not array.size or array.readonly or array.invalid_reason:
            return False
        span = array.span
        return not any(each.start <= span.start and span.stop <= each.stop for each in self._arguments)
