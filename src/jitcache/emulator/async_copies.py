"""The `cp.async` copies that a batch has started, and that no thread has yet waited for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitcache.emulator.access import Access
from jitcache.emulator.shared_memory import SharedMemory
from jitcache.emulator.values import Values


class _Copy(NamedTuple):
    write: Access
    groups: Values  # how many groups each of its lanes had committed
    serial: int  # how many copies were started before it


class AsyncCopies:
    def __init__(self, shared: SharedMemory, lanes: int) -> None:
        self._shared = shared
        self._in_flight: list[_Copy] = []
        self._groups = np.zeros(lanes, np.int64)  # committed by each lane
        self.started = 0

    def start(self, write: Access) -> None:
        self._shared.reserve(write)
        self._in_flight.append(_Copy(write, self._groups[write.lanes], self.started))
        self.started += 1

    def commit(self, mask: Values) -> None:
        self._groups += mask

    def land_groups(self, mask: Values, still_pending: int) -> None:
        limits = np.where(mask, self._groups - still_pending, 0)
        self._land(lambda copy: copy.groups < limits[copy.write.lanes])

    def land_started(self, tracked: list[tuple[Values, int]]) -> None:
        """Each item is some lanes, and a value of `started`: their copies from before then land."""
        limits = np.zeros_like(self._groups)
        for lanes, started in tracked:
            limits[lanes] = np.maximum(limits[lanes], started)
        self._land(lambda copy: copy.serial < limits[copy.write.lanes])

    def _land(self, is_due: Callable[[_Copy], Values]) -> None:
        copies, self._in_flight = self._in_flight, []
        for copy in copies:
            due = is_due(copy)
            if due.any():
                self._shared.touch(copy.write.subset(due))
            if not due.all():
                self._in_flight.append(_Copy(copy.write.subset(~due), copy.groups[~due], copy.serial))
