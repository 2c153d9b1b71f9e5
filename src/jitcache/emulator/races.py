"""Remember who touched each piece of a memory, to find accesses that nothing orders."""

import mmap
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jitcache.emulator.values import Values

_CONFLICTS = {"read": ("write", "atomic"), "write": ("read", "atomic"), "atomic": ("read", "write")}
_TOP = 2**31 - 1


class Race(NamedTuple):
    position: int  # among the accesses that were asked about
    kind: str  # of the earlier access
    other: int  # who made it


class History:
    """For each granule and kind of access, the highest and the lowest owner seen.

    If anyone outside an owner's party was there, one of those two is such a one. Owners whose
    numbers agree above `party_shift` bits are one party, as the threads of a warp are.
    """

    def __init__(self, size: int, party_shift: int) -> None:
        self._size = size
        self._party_shift = party_shift
        self._granule = 32  # shrinks to the narrowest access seen
        self._tables: dict[str, Values] = {}  # two rows: 1 + highest, and _TOP - lowest; 0 for nobody

    def granules(self, offsets: Values, size: int) -> Values:
        """One row for each access."""
        if size < self._granule:
            parts, self._granule = self._granule // size, size
            for kind, coarse in self._tables.items():
                touched = np.flatnonzero(coarse[0])
                self._tables[kind] = fine = self._new_table()
                fine.reshape(2, -1, parts)[:, touched] = coarse[:, touched, None]
        return (offsets // self._granule)[:, None] + np.arange(size // self._granule)

    def record(self, kind: str, granules: Values, owners: Values) -> None:
        if kind not in self._tables:
            self._tables[kind] = self._new_table()
        each = np.repeat(owners.astype(np.int32), granules.shape[1])
        np.maximum.at(self._tables[kind][0], granules.ravel(), each + 1)
        np.maximum.at(self._tables[kind][1], granules.ravel(), _TOP - each)

    def conflict(self, kind: str, granules: Values, owners: Values, excused: Values | None = None) -> Race | None:
        return self.find(_CONFLICTS[kind], granules, owners, excused)

    def find(self, kinds: Iterable[str], granules: Values, owners: Values, excused: Values | None) -> Race | None:
        """An earlier access of one of these kinds by another party, unless its owner is `excused`."""
        for kind in filter(self._tables.__contains__, kinds):
            highest = self._tables[kind][0][granules]
            if not highest.any():
                continue
            for others in (highest - 1, _TOP - self._tables[kind][1][granules]):
                racing = (highest > 0) & (others >> self._party_shift != (owners >> self._party_shift)[:, None])
                if excused is not None and racing.any():
                    racing &= ~np.isin(others, excused)
                if racing.any():
                    row, column = np.argwhere(racing)[0]
                    return Race(int(row), kind, int(others[row, column]))
        return None

    def forget(self, parts: Values) -> None:
        """Think of the memory as `len(parts)` equal parts, and forget those that are marked."""
        for table in self._tables.values():
            table.reshape(2, len(parts), -1)[:, parts] = 0

    def _new_table(self) -> Values:
        # Pages that are never touched cost nothing, so a sparse view of a huge array stays cheap.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        return np.frombuffer(mmap.mmap(-1, 8 * (self._size // self._granule), flags), np.int32).reshape(2, -1)
