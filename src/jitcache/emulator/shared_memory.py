"""Shared memory for a batch of blocks, checked for bounds, uninitialised reads and races between warps."""

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import POISON, Access, Piece, cells_of, locate, touch_watched
from jitcache.emulator.geometry import Geometry
from jitcache.emulator.profile import Profile
from jitcache.emulator.ptx import Variable, lay_out, round_up
from jitcache.emulator.races import History
from jitcache.emulator.values import Values

_FIRST_ADDRESS = 1024  # so that a null pointer is out of bounds
_IN_FLIGHT = 2  # among the marks of unwritten bytes
_GAP = 128  # between variables, so that an overrun lands in none of them


class SharedLayout:
    def __init__(self, variables: list[Variable], dynamic_bytes: int) -> None:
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
    def __init__(self, layout: SharedLayout, blocks: int, geometry: Geometry, profile: Profile | None) -> None:
        self._layout = layout
        self._geometry = geometry
        self._profile = profile
        self._memory = np.full(blocks * layout.size, POISON, np.uint8)
        self._unwritten = np.ones(blocks * layout.size, np.uint8)
        self._history = History(blocks * layout.size, party_shift=5)
        self._copies: list[tuple[Access, Values]] = []  # in flight, each with its lanes' group numbers
        self._groups = np.zeros(blocks * geometry.lanes_per_block, np.int64)  # committed by each lane

    def start_copy(self, write: Access) -> None:
        """From now until it lands, its destination may change at any moment."""
        (piece,) = self.touch(write, counted=False)
        self._unwritten.reshape(-1, write.size)[piece.slots] = _IN_FLIGHT
        self._copies.append((write, self._groups[write.lanes]))

    def commit_copies(self, lanes: Values) -> None:
        self._groups += lanes

    def land_copies(self, lanes: Values, still_pending: int) -> None:
        copies, self._copies = self._copies, []
        for write, groups in copies:
            due = lanes[write.lanes] & (groups < self._groups[write.lanes] - still_pending)
            if due.any():
                self.touch(write.subset(due))
            if not due.all():
                self._copies.append((write.subset(~due), groups[~due]))

    def barrier(self, blocks: Values) -> None:
        self._history.forget(blocks)

    def touch(self, access: Access, counted: bool = True) -> list[Piece]:
        layout = self._layout
        locate(access, layout.starts, layout.ends, layout.labels.__getitem__)
        blocks, threads = np.divmod(access.lanes, self._geometry.lanes_per_block)
        index = (blocks * layout.size + access.addresses) // access.size
        piece = Piece(slice(None), cells_of(self._memory, access.size), index)
        if race := touch_watched(access, piece, self._history, threads):
            other = self._geometry.thread_index(race.other)
            detail = f"thread {other} makes a {race.kind} there, with no barrier between. Is a __syncthreads() missing?"
            raise access.fault(Error.LAUNCH_FAILED, race.position, "race in a", detail)
        unwritten = cells_of(self._unwritten, access.size)
        if access.kind == "write":
            unwritten[index] = np.zeros(1, unwritten.dtype)
        elif (marks := unwritten[index].view(np.uint8)).any():
            position = int(np.flatnonzero(marks)[0]) // access.size
            detail = "no thread has written there yet. Is a __syncthreads() missing?"
            if marks.max() == _IN_FLIGHT:
                detail = "a cp.async to there has not been waited for"
            raise access.fault(Error.LAUNCH_FAILED, position, "uninitialised", detail)
        if self._profile is not None and counted:
            self._profile.count_shared(access)
        return [piece]
