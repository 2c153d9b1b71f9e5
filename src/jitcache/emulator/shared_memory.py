"""Shared memory for a batch of blocks, checked for bounds, uninitialised reads and races."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import POISON, UNWRITTEN, Access, Piece, cells_of, locate, touch_watched, undefined_value
from jitcache.emulator.geometry import Geometry
from jitcache.emulator.profile import Profile
from jitcache.emulator.ptx import Variable, lay_out, round_up
from jitcache.emulator.races import History
from jitcache.emulator.values import Values

_FIRST_ADDRESS = 1024  # so that a null pointer is out of bounds
_GAP = 128  # between variables, so that an overrun lands in none of them
RANK_SHIFT = 24  # an address in another block of the cluster has 1 + that block's rank above these bits

# The marks of bytes that may not be read.
_UNWRITTEN, _UNDEFINED, _IN_FLIGHT = 1, 2, 3
_REASONS = {
    _UNWRITTEN: "no thread has written there yet. Is a __syncthreads() missing?",
    _UNDEFINED: f"it holds {undefined_value()}",
    _IN_FLIGHT: "a cp.async to there has not been waited for",
}


class SharedLayout:
    def __init__(self, variables: list[Variable], dynamic_bytes: int, is_watched: bool = True) -> None:
        self.is_watched = is_watched  # for races and uninitialised reads; bounds are always checked
        static = [variable for variable in variables if variable.space == "shared" and variable.size]
        self.addresses, end = lay_out(static, _FIRST_ADDRESS, _GAP)
        extents = [(start, start + each.size, f"the variable {each.name}") for each, start in self.addresses.items()]
        dynamic = round_up(end + _GAP, 1024)
        extents.append((dynamic, dynamic + dynamic_bytes, "dynamic shared memory"))
        self.addresses |= {each: dynamic for each in variables if each.space == "shared" and not each.size}
        self.starts = np.array([start for start, _, _ in extents])
        self.ends = np.array([end for _, end, _ in extents])
        self.labels = [label for _, _, label in extents]
        self.size = round_up(dynamic + dynamic_bytes, 128)


class SharedMemory:
    """The blocks of a cluster are neighbours in the batch, in the order of their ranks."""

    def __init__(self, layout: SharedLayout, blocks: int, geometry: Geometry, profile: Profile | None) -> None:
        self._layout = layout
        self._geometry = geometry
        self._profile = profile
        self._blocks = blocks
        self._cluster_blocks = geometry.cluster_blocks
        self._memory = np.full(blocks * layout.size, POISON, np.uint8)
        self._marks = np.full(blocks * layout.size, _UNWRITTEN, np.uint8)
        self._between_warps = History(blocks * layout.size, party_shift=5)
        self._between_blocks = History(blocks * layout.size, party_shift=0)
        self.visited = np.zeros(blocks, bool)  # by another block, since the cluster last synchronised

    def reserve(self, write: Access) -> None:
        """For an asynchronous copy: from now until it lands, its destination may change at any moment."""
        (piece,) = self.touch(write, counted=False)
        self._marks.reshape(-1, write.size)[piece.slots] = _IN_FLIGHT

    def barrier(self, blocks: Values) -> None:
        """Note that these blocks, given as a mask, have each synchronised their warps."""
        self._between_warps.forget(blocks)

    def cluster_barrier(self, blocks: Values) -> None:
        """The clusters of these blocks have each synchronised all their threads."""
        blocks = np.repeat(blocks.reshape(-1, self._cluster_blocks).any(axis=1), self._cluster_blocks)
        self._between_warps.forget(blocks)
        self._between_blocks.forget(blocks)
        self.visited &= ~blocks

    def acquire(self, lanes: Values) -> None:
        """Note that these lanes have seen a signal. Its sender is not tracked, so all earlier accesses are trusted."""
        self.cluster_barrier(np.bincount(lanes // self._geometry.lanes_per_block, minlength=self._blocks) > 0)

    def touch(self, access: Access, counted: bool = True) -> list[Piece]:
        layout = self._layout
        own, threads = np.divmod(access.lanes, self._geometry.lanes_per_block)
        blocks = own
        if self._cluster_blocks > 1 and access.reaches_cluster:
            access, blocks = self._in_cluster(access, own)
        locate(access, layout.starts, layout.ends, layout.labels.__getitem__)
        index = (blocks * layout.size + access.addresses) // access.size
        piece = Piece(slice(None), cells_of(self._memory, access.size), index)
        if layout.is_watched:
            if self._cluster_blocks > 1:
                self._watch_cluster(access, piece, own, blocks, threads)
            else:
                self._watch_block(access, piece, threads)
            piece = piece._replace(unwritten=self._check_marks(access, index))
        elif access.data is not None:
            piece.cells[piece.slots] = access.data
        if self._profile is not None and counted:
            self._profile.count_shared(access)
        return [piece]

    def _in_cluster(self, access: Access, own: Values) -> tuple[Access, Values]:
        """The access with the ranks taken off its addresses, and the block that each one names."""
        ranks = (access.addresses >> RANK_SHIFT) - 1
        remote = (ranks >= 0) & (ranks < self._cluster_blocks)
        addresses = np.where(remote, access.addresses % (1 << RANK_SHIFT), access.addresses)
        return access._replace(addresses=addresses), np.where(remote, own - own % self._cluster_blocks + ranks, own)

    def _watch_block(self, access: Access, piece: Piece, threads: Values) -> None:
        if race := touch_watched(access, piece, self._between_warps, threads):
            other = self._geometry.thread_index(race.other)
            detail = f"thread {other} makes a {race.kind} there, with no barrier between. Is a __syncthreads() missing?"
            raise access.fault(Error.LAUNCH_FAILED, race.position, "race in a", detail)

    def _watch_cluster(self, access: Access, piece: Piece, own: Values, blocks: Values, threads: Values) -> None:
        local, before = own == blocks, piece.cells[piece.slots]
        if local.any():
            self._watch_block(access.subset(local), piece._replace(slots=piece.slots[local]), threads[local])
            piece.cells[piece.slots] = before  # the next check, too, must see what a write replaces
        if race := touch_watched(access, piece, self._between_blocks, own % self._cluster_blocks):
            detail = f"the block of rank {race.other} makes a {race.kind} there. Is a cluster.sync() missing?"
            raise access.fault(Error.LAUNCH_FAILED, race.position, "race between blocks in a", detail)
        if not access.ordered:
            self.visited[blocks[~local]] = True

    def _check_marks(self, access: Access, index: Values) -> Values | None:
        """Returns the bytes that nothing has written, for a read that may have some."""
        cells = cells_of(self._marks, access.size)
        if access.kind == "write":
            cells[index] = np.zeros(1, cells.dtype)
            if access.undefined is not None:
                stored = np.select([access.undefined >= UNWRITTEN, access.undefined > 0], [_UNWRITTEN, _UNDEFINED])
                self._marks.reshape(-1, access.size)[index] = stored[:, None]
        elif (marks := cells[index].view(np.uint8)).any():
            if access.may_be_dropped and marks.max() == _UNWRITTEN:
                return marks.reshape(-1, access.size).astype(bool)
            worst = int(marks.argmax())
            raise access.fault(Error.LAUNCH_FAILED, worst // access.size, "uninitialised", _REASONS[marks[worst]])
        return None


class _Copy(NamedTuple):
    write: Access
    groups: Values  # how many groups each of its lanes had committed
    serial: int  # how many copies were started before it


class AsyncCopies:
    """The `cp.async` copies that a batch has started, and that no thread has yet waited for."""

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
