"""One memory instruction's accesses, and the checks that every state space makes of them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.faults import Fault
from jitcache.emulator.races import History, Race
from jitcache.emulator.values import Values

POISON = 0xFF  # as a float of any width, NaN
UNWRITTEN = 1 << 30  # in a mark of `undefined.py`: its line is that of a load, and not of a shuffle


class Access(NamedTuple):
    kind: str  # "read", "write" or "atomic"
    space: str
    lanes: Values
    addresses: Values  # int64, one for each of the lanes
    size: int
    data: Values | None = None  # for a write: one `size`-byte cell for each lane
    ordered: bool = False  # volatile, or with a memory order: meant to be seen by other threads
    reaches_cluster: bool = False  # a shared address may be another block's
    undefined: Values | None = None  # for a write: each lane's mark, as `undefined.py` keeps them
    may_be_dropped: bool = False  # for a read: the caller follows what it gets from unwritten shared memory

    def subset(self, chosen: Values | slice) -> "Access":
        data = None if self.data is None else self.data[chosen]
        marks = None if self.undefined is None else self.undefined[chosen]
        return self._replace(lanes=self.lanes[chosen], addresses=self.addresses[chosen], data=data, undefined=marks)

    def fault(self, code: Error, position: int, adjective: str, detail: str) -> Fault:
        address = int(self.addresses[position]) % 2**64
        message = f"{adjective} {self.space} {self.kind} of {self.size} bytes at {address:#x}: {detail}"
        return Fault(code, message, int(self.lanes[position]))

    def refuse_undefined(self) -> None:
        if self.undefined is not None and self.undefined.any():
            position = int(np.flatnonzero(self.undefined)[0])
            detail = f"it stores {undefined_value(self.undefined[position])}"
            raise self.fault(Error.LAUNCH_FAILED, position, "undefined", detail)

    def check_alignment(self) -> None:
        if (off := self.addresses & (self.size - 1)).any():
            position = int(np.flatnonzero(off)[0])
            detail = f"it is {off[position]} bytes past a multiple of {self.size}"
            raise self.fault(Error.MISALIGNED_ADDRESS, position, "misaligned", detail)


class Piece(NamedTuple):
    """Where some of an access's lanes land, once it has passed the checks."""

    chosen: Values | slice  # which of the access's lanes
    cells: Values
    slots: Values  # each chosen lane's index among the cells
    unwritten: Values | None = (
        None  # for each chosen lane, which of its bytes nothing has written; None if there are none
    )


class Space(Protocol):
    def touch(self, access: Access) -> list[Piece]:
        """Check an access and find its cells. A write is carried out too."""


def undefined_value(mark: int = 0) -> str:
    if mark >= UNWRITTEN:
        load = f"the load at PTX line {mark - UNWRITTEN}"
        return f"a value that {load} took from uninitialised shared memory. Is a write or a __syncthreads() missing?"
    shuffle = f"the shuffle at PTX line {mark}" if mark else "a shuffle"
    return f"a value that {shuffle} took from a lane that is outside its mask, or has exited"


def cells_of(memory: Values, size: int) -> Values:
    return memory.view(f"u{size}" if size <= 8 else f"V{size}")


def locate(access: Access, starts: Values, ends: Values, describe: Callable[[int], str]) -> Values:
    """Which of the sorted extents holds each access."""
    which = np.searchsorted(starts, access.addresses, "right") - 1
    outside = (which < 0) | (access.addresses > ends[which] - access.size) if len(starts) else which < 0
    if outside.any():
        position = int(np.flatnonzero(outside)[0])
        address = int(access.addresses[position])
        detail = "it is near no memory that this launch was given"
        if len(starts):
            nearest = int(np.argmin(np.minimum(np.abs(starts - address), np.abs(ends - address))))
            start, size = int(starts[nearest]), int(ends[nearest] - starts[nearest])
            if abs(address - start) < size + (1 << 20):
                detail = f"offset {address - start} in {describe(nearest)}, which has {size} bytes"
        raise access.fault(Error.ILLEGAL_ADDRESS, position, "out-of-bounds", detail)
    return which


def touch_watched(
    access: Access, piece: Piece, history: History, owners: Values, excused: Values | None = None
) -> Race | None:
    """Record an access, carry it out if it is a write, and return a race that it is part of."""
    kind = "atomic" if access.ordered else access.kind
    granules = history.granules(piece.slots * access.size, access.size)
    race = history.conflict(kind, granules, owners, excused)

    def against_writes(suspects: Values) -> Race | None:
        positions = np.flatnonzero(suspects)
        found = history.find(["write"], granules[positions], owners[positions], excused)
        return found and found._replace(position=int(positions[found.position]))

    # Threads that all write the same value, as to a flag, do not race.
    if kind == "write":
        race = race or against_writes(piece.cells[piece.slots] != access.data)
    history.record(kind, granules, owners)
    if access.data is not None:
        piece.cells[piece.slots] = access.data
    if kind == "write":
        race = race or against_writes(piece.cells[piece.slots] != access.data)
    return race
