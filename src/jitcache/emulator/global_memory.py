"""Global memory: the host's own bytes, within the extents that a launch was given."""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import Access, Piece, cells_of, locate, touch_watched
from jitcache.emulator.geometry import Geometry
from jitcache.emulator.profile import Profile
from jitcache.emulator.ptx import round_up
from jitcache.emulator.races import History
from jitcache.emulator.values import Values

_WIDEST_ACCESS = 32


class Extent(NamedTuple):
    start: int
    end: int
    label: str
    writable: bool = True
    owner: object = None  # kept alive for as long as the extent is


class _Region:
    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.base = extent.start - extent.start % _WIDEST_ACCESS
        size = round_up(extent.end - self.base, _WIDEST_ACCESS)
        self.memory = np.frombuffer(memoryview((ctypes.c_char * size).from_address(self.base)), np.uint8)
        self.forget()

    def forget(self) -> None:
        self.history = History(len(self.memory), party_shift=0)


class GlobalMemory:
    """Global memory, and also constant memory and the kernel's parameters, as extents that cannot be written."""

    def __init__(
        self, extents: Iterable[Extent], geometry: Geometry, profile: Profile | None, workspace: Extent | None
    ) -> None:
        self.workspace = workspace  # of a cooperative launch: its size, then the word of the grid's barrier
        self._grid_phase = 0
        self._regions = [_Region(extent) for extent in _merged([*extents, *filter(None, [workspace])])]
        self._starts = np.array([region.extent.start for region in self._regions], np.int64)
        self._ends = np.array([region.extent.end for region in self._regions], np.int64)
        self._geometry = geometry
        self._profile = profile
        self._fenced: Values | None = None
        self.blocks: Values = np.zeros(0, np.int64)  # each lane's block; set for each batch

    def fence(self, lanes: Values) -> None:
        """A block that fences is taken to hand its earlier accesses over properly."""
        blocks = self.blocks[lanes]
        self._fenced = np.unique(blocks) if self._fenced is None else np.union1d(self._fenced, blocks)

    def touch(self, access: Access) -> list[Piece]:
        which = locate(access, self._starts, self._ends, lambda index: self._regions[index].extent.label)
        if which.min() == which.max():
            return [self._touch(self._regions[which[0]], access, slice(None))]
        return [self._touch(self._regions[index], access, which == index) for index in np.unique(which)]

    def _touch(self, region: _Region, access: Access, chosen: Values | slice) -> Piece:
        access, extent = access.subset(chosen), region.extent
        piece = Piece(chosen, cells_of(region.memory, access.size), (access.addresses - region.base) // access.size)
        if not extent.writable and access.kind != "read":
            raise access.fault(Error.ILLEGAL_ADDRESS, 0, "forbidden", f"{extent.label} is read-only")
        access.refuse_undefined()
        if extent is self.workspace:
            self._watch_grid_barrier(extent)
        if self._profile is not None and access.space == "global":
            self._profile.count_global(access, extent.start, extent.end)
        if extent.writable:
            race = touch_watched(access, piece, region.history, self.blocks[access.lanes], self._fenced)
            if race:
                other = self._geometry.block_index(race.other)
                detail = f"block {other} makes a {race.kind} of {extent.label} there, and blocks run in any order"
                raise access.fault(Error.LAUNCH_FAILED, race.position, "race between blocks in a", detail)
        return piece

    def _watch_grid_barrier(self, workspace: Extent) -> None:
        """Watch for the top bit, which flips when the last block arrives. That orders only what came before."""
        phase = ctypes.c_uint32.from_address(workspace.start + 4).value >> 31
        if phase != self._grid_phase:
            self._grid_phase, self._fenced = phase, None
            for region in self._regions:
                region.forget()


def _merged(extents: Iterable[Extent]) -> list[Extent]:
    """Merge extents that overlap, so that races between views of one buffer are seen."""
    merged: list[Extent] = []
    for extent in sorted((each for each in extents if each.end > each.start), key=lambda each: each.start):
        if merged and extent.start < merged[-1].end:
            last = merged[-1]
            merged[-1] = last._replace(end=max(last.end, extent.end), writable=last.writable or extent.writable)
        else:
            merged.append(extent)
    return merged
