"""The state of some blocks that run in lock step, one array lane for each thread."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator import local_memory
from jitcache.emulator.access import Access, Piece, Space
from jitcache.emulator.faults import Fault
from jitcache.emulator.geometry import Geometry
from jitcache.emulator.global_memory import GlobalMemory
from jitcache.emulator.local_memory import LocalMemory
from jitcache.emulator.mbarrier import Mbarrier
from jitcache.emulator.profile import Profile
from jitcache.emulator.ptx import Function, Register, Variable, lay_out
from jitcache.emulator.shared_memory import AsyncCopies, SharedLayout, SharedMemory
from jitcache.emulator.values import Values

# A generic address names its space in its top byte. Global addresses are the host's own.
WINDOWS = {"global": 0, "const": 0, "param": 0, "shared": 1 << 56, "local": 2 << 56}
MAX_CALL_DEPTH = 128
_WORKSPACE_HALVES = {"%envreg1": 32, "%envreg2": 0}  # where cooperative groups looks for the grid's barrier

# The call sites that lead to a function, then an instruction's index. Tuples sort in program order.
Position = tuple[int, ...]


@dataclass
class Frame:
    function: Function
    addresses: dict[Variable, int]
    end: int  # of its part of the stack
    on_return: Callable[["Batch"], None] | None = None
    registers: dict[Register, Values] = field(default_factory=dict)
    undefined: dict[Register, Values] = field(default_factory=dict)  # the marks that `undefined.py` keeps


class Active:
    """The lanes that execute an instruction."""

    def __init__(self, mask: Values, live_count: int) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.whole = self.count == live_count  # no thread's registers need to be kept

    @cached_property
    def lanes(self) -> Values:
        return np.flatnonzero(self.mask)

    def take(self, values: Values) -> Values:
        """One value for each active lane."""
        if len(values) == 1:
            return np.repeat(values, self.count, axis=0)
        return values if self.count == len(self.mask) else values[self.lanes]

    def spread(self, values: Values) -> Values:
        """The reverse of `take`."""
        if self.count == len(self.mask):
            return values
        everyone = np.zeros((len(self.mask), *values.shape[1:]), values.dtype)
        everyone[self.lanes] = values
        return everyone


class Waiting(NamedTuple):
    group: Hashable  # lanes that wait in one group count as arrived for one another
    release: Callable[[Values], Values]  # from the lanes that have arrived to those that may go on
    position: Position
    resume: Position
    mask: Values
    timed: bool  # if no lane can run, these give up and go on with the next instruction


@dataclass
class Launch:
    kernel: Function
    sm: int
    geometry: Geometry
    addresses: dict[Variable, int]  # of all but the local variables
    memory: GlobalMemory
    shared_layout: SharedLayout
    profile: Profile | None


class Batch:
    def __init__(self, launch: Launch, blocks: Values) -> None:
        width = launch.geometry.lanes_per_block
        self.launch = launch
        self.block_count = len(blocks)
        self.threads = np.tile(np.arange(width), len(blocks))
        self.blocks = launch.memory.blocks = np.repeat(blocks, width)
        self.live = self.threads < launch.geometry.threads
        self.live_count = int(self.live.sum())
        self.shared = SharedMemory(launch.shared_layout, len(blocks), launch.geometry, launch.profile)
        self.copies = AsyncCopies(self.shared, len(self.live))
        self.mbarriers: dict[int, Mbarrier] = {}  # by their place in the batch's shared memory
        self.timeouts = 0  # of waits, since the last arrival at an mbarrier
        self.cluster_arrivals, self.cluster_waits = np.zeros((2, len(self.live)), np.int64)  # made by each lane
        self.sought_grid_barrier = False
        self.local = LocalMemory(len(self.live))
        self.runnable: dict[Position, Values] = {(0,): self.live}
        self.waiting: list[Waiting] = []
        self.frames: dict[Position, Frame] = {}
        self.frame = self.enter((), launch.kernel, local_memory.FIRST_ADDRESS)
        self.position: Position = (0,)
        self.active = Active(self.live, self.live_count)
        self.executed = 0  # instructions, each counted once for a warp
        self.polled = False  # a thread has made an access of the kind that spin loops make
        self._specials: dict[str, Values] = {}

    def enter(self, path: Position, function: Function, stack_start: int) -> Frame:
        if len(path) > MAX_CALL_DEPTH:
            raise Fault(Error.HARDWARE_STACK_ERROR, f"calls are nested more than {MAX_CALL_DEPTH} deep")
        if path not in self.frames:
            self.frames[path] = Frame(function, *lay_out(function.variables, stack_start))
            self.local.reserve(self.frames[path].end)
        return self.frames[path]

    def assign(self, register: Register, values: Values) -> None:
        """Values are never changed in place, so registers may share them."""
        registers = self.frame.registers
        if not self.active.whole and register in registers:
            values = np.where(self.active.mask, values, registers[register])
        registers[register] = values

    def special(self, name: str) -> Values:
        if name in _WORKSPACE_HALVES:
            self.sought_grid_barrier = True
            workspace = self.launch.memory.workspace
            return np.array([(workspace.start if workspace else 0) >> _WORKSPACE_HALVES[name] & 0xFFFFFFFF], np.uint64)
        if name not in self._specials or "clock" in name or "timer" in name:
            self._specials[name] = self.launch.geometry.special(name, self.threads, self.blocks)
        return self._specials[name]

    def everywhere(self, values: Values) -> Values:
        """One value for each lane, active or not."""
        return np.broadcast_to(values, self.live.shape)

    def send(self, position: Position, mask: Values) -> None:
        there = self.runnable.get(position)
        self.runnable[position] = mask if there is None else there | mask

    @property
    def next_position(self) -> Position:
        return (*self.position[:-1], self.position[-1] + 1)

    def wait(
        self,
        group: Hashable,
        release: Callable[[Values], Values],
        mask: Values,
        again: bool = False,
        timed: bool = False,
    ) -> None:
        """Park some lanes. They go on with the next instruction, or with this one `again`."""
        resume = self.position if again else self.next_position
        self.waiting.append(Waiting(group, release, self.position, resume, mask, timed))

    def exit(self, mask: Values) -> None:
        self.live = self.live & ~mask
        self.live_count = int(self.live.sum())

    def touch(self, access: Access) -> list[Piece]:
        access.check_alignment()
        self.polled |= access.ordered or access.kind == "atomic"
        if access.space != "generic":
            return self._space(access.space).touch(access)
        pieces = []
        windows = access.addresses >> 56
        windows = np.where(np.isin(windows, (1, 2)), windows << 56, 0)
        for space in ("global", "shared", "local"):
            if len(chosen := np.flatnonzero(windows == WINDOWS[space])):
                part = access.subset(chosen)
                part = part._replace(space=space, addresses=part.addresses - WINDOWS[space], reaches_cluster=True)
                pieces += [piece._replace(chosen=chosen[piece.chosen]) for piece in self._space(space).touch(part)]
        return pieces

    def load(self, access: Access) -> Values:
        """One cell for each of the access's lanes."""
        return self.load_with_gaps(access)[0]

    def load_with_gaps(self, access: Access) -> tuple[Values, Values | None]:
        """The cells, and which of their bytes nothing had written. Only an access that `may_be_dropped` has any."""
        pieces = self.touch(access)
        if len(pieces) == 1:
            return pieces[0].cells[pieces[0].slots], pieces[0].unwritten
        cells = np.empty(len(access.lanes), pieces[0].cells.dtype)
        unwritten = np.zeros((len(access.lanes), access.size), bool)
        for piece in pieces:
            cells[piece.chosen] = piece.cells[piece.slots]
            unwritten[piece.chosen] = False if piece.unwritten is None else piece.unwritten
        return cells, unwritten if unwritten.any() else None

    def _space(self, name: str) -> Space:
        return self.shared if name == "shared" else self.local if name == "local" else self.launch.memory
