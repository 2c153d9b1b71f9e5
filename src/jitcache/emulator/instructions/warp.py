"""Shuffles, votes and reductions across a warp."""

from collections.abc import Callable

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator import undefined
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Reader, Step, instruction
from jitcache.emulator.faults import Fault
from jitcache.emulator.values import WARP, Values, dtype

_LANES = np.arange(WARP, dtype=np.uint32)
_EVERYONE = np.array([0xFFFFFFFF], np.uint32)


def ballot(mask: Values) -> Values:
    """For each lane, a word with a bit for each lane of its warp that is in `mask`."""
    return np.repeat(np.packbits(mask, bitorder="little").view(np.uint32), WARP)


def complete(batch: Batch, arrived: Values, members: Values) -> Values:
    """The lanes whose members have all arrived or exited."""
    return ballot(batch.live & ~arrived) & members == 0


def collective(read_members: Reader, execute: Callable[[Batch, Values], None]) -> Step:
    """A step that waits until each lane's members are all at this instruction."""

    def step(batch: Batch) -> bool:
        members, mask = read_members(batch), batch.active.mask
        if (outsiders := mask & (members >> batch.threads % WARP & 1 == 0)).any():
            message = "a thread takes part in a warp operation whose mask leaves it out"
            raise Fault(Error.ILLEGAL_INSTRUCTION, message, int(np.flatnonzero(outsiders)[0]))
        if not batch.active.whole and not complete(batch, mask, members)[mask].all():
            batch.wait(batch.position, lambda arrived: complete(batch, arrived, members), mask, again=True)
            return True
        execute(batch, members & ballot(mask))
        return False

    return step


def whole_warp(execute: Callable[[Batch], None]) -> Step:
    """A step that all 32 lanes of a warp must take together, as every matrix instruction is."""

    def checked(batch: Batch, present: Values) -> None:
        if (short := batch.active.mask & (present != _EVERYONE)).any():
            lane = int(np.flatnonzero(short)[0])
            raise Fault(Error.ILLEGAL_INSTRUCTION, "this instruction needs all 32 threads of the warp", lane)
        execute(batch)

    return collective(lambda _: _EVERYONE, checked)


def _members(op: Decoder) -> Reader:
    op.require("sync")
    return op.reader(op.operands[-1], "b32")


@instruction("shfl")
def shuffle(op: Decoder) -> Step:
    mode, kind = op.require("up", "down", "bfly", "idx"), op.require("b32")
    write, write_valid = op.pair(op.operands[0])
    read_value, read_step, read_bounds = (op.reader(operand, kind) for operand in op.operands[1:4])
    value_marks, choice_marks = undefined.marks_of(op, op.operands[1]), undefined.marks_of(op, *op.operands[2:4])

    def execute(batch: Batch, present: Values) -> None:
        lane, step, bounds = batch.threads % WARP, read_step(batch) & 31, read_bounds(batch)
        segment = (bounds >> 8 & 31).astype(np.int64)
        limit = lane & segment | bounds & 31 & ~segment
        if mode == "idx":
            source = lane & segment | step & ~segment
        else:
            source = lane - step if mode == "up" else lane + step if mode == "down" else lane ^ step
        valid = source >= limit if mode == "up" else source <= limit
        source = np.where(valid, source, lane)
        sources, absent = np.arange(len(lane)) - lane + source, present >> source & 1 == 0
        if batch.frame.undefined or (absent & batch.active.mask).any():
            inherited = np.maximum(batch.everywhere(value_marks(batch))[sources], choice_marks(batch))
            undefined.mark(batch, op.writes[0], np.where(absent, op.source.line, inherited))
        # Where the marks lose track of an undefined value, NaN may still show it.
        write(batch, np.where(absent, np.uint32(0xFFFFFFFF), batch.everywhere(read_value(batch))[sources]))
        write_valid(batch, valid)

    return collective(_members(op), execute)


@instruction("vote")
def vote(op: Decoder) -> Step:
    mode = op.require("ballot", "all", "any", "uni")
    op.require("b32", "pred")
    write, read = op.writer(op.operands[0]), op.reader(op.operands[1], "pred")

    def execute(batch: Batch, present: Values) -> None:
        ayes = ballot(batch.everywhere(read(batch))) & present
        everyone, anyone = ayes == present, ayes != 0
        write(batch, {"ballot": ayes, "all": everyone, "any": anyone, "uni": everyone | ~anyone}[mode])

    return collective(_members(op), execute)


@instruction("elect")
def elect(op: Decoder) -> Step:
    write_leader, write_elected = op.pair(op.operands[0])

    def execute(batch: Batch, present: Values) -> None:
        leader = (present[:, None] >> _LANES & 1).argmax(axis=1)
        write_leader(batch, leader)
        write_elected(batch, leader == batch.threads % WARP)

    return collective(_members(op), execute)


@instruction("activemask")
def active_mask(op: Decoder) -> Step:
    op.require("b32")
    write = op.writer(op.operands[0])
    return lambda batch: write(batch, ballot(batch.active.mask))


def _warp_rows(batch: Batch, values: Values) -> Values:
    """For each lane, the values of its whole warp."""
    return np.repeat(batch.everywhere(values).reshape(-1, WARP), WARP, axis=0)


@instruction("match")
def match(op: Decoder) -> Step:
    mode, read = op.require("any", "all"), op.reader(op.operands[1], op.require("b32", "b64"))
    write, write_same = op.pair(op.operands[0])

    def execute(batch: Batch, present: Values) -> None:
        equal = _warp_rows(batch, read(batch)) == read(batch)[:, None]
        peers = np.packbits(equal, axis=1, bitorder="little").view(np.uint32)[:, 0] & present
        write(batch, peers if mode == "any" else peers * (peers == present))
        write_same(batch, peers == present)

    return collective(_members(op), execute)


@instruction("redux")
def reduce(op: Decoder) -> Step:
    kind = op.require("u32", "s32", "b32")
    limits = np.iinfo(dtype(kind))
    functions: dict[str, tuple[np.ufunc, int]] = {
        "add": (np.add, 0),
        "min": (np.minimum, limits.max),
        "max": (np.maximum, limits.min),
        "and": (np.bitwise_and, limits.max),
        "or": (np.bitwise_or, 0),
        "xor": (np.bitwise_xor, 0),
    }
    function, neutral = functions[op.require(*functions)]
    write, read = op.writer(op.operands[0]), op.reader(op.operands[1], kind)

    def execute(batch: Batch, present: Values) -> None:
        rows, taking_part = _warp_rows(batch, read(batch)), present[:, None] >> _LANES & 1 == 1
        write(batch, function.reduce(rows, axis=1, dtype=rows.dtype, where=taking_part, initial=neutral))

    return collective(_members(op), execute)
