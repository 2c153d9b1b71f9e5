"""Follow undefined values until they are used or dropped.

A shuffle takes one from a lane outside its mask, and a load from shared memory that nothing has written. Reductions
over part of a warp and products of part of a tile do so as a matter of course, for results that nobody wants. So the
fault is to store such a value. A register's marks hold, for each lane, the PTX line to blame, or 0.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import UNWRITTEN, undefined_value
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Reader
from jitcache.emulator.faults import Fault
from jitcache.emulator.ptx import Instruction, Register
from jitcache.emulator.values import BITS, INTEGERS, Values

_DEFINED = np.zeros(1, np.int32)
# These act beyond a lane's own registers. For a value from unwritten memory, to reach one is a use.
_EFFECTS = frozenset(
    [
        "st",
        "stmatrix",
        "atom",
        "red",
        "ld",
        "ldu",
        "ldmatrix",
        "cp",
        "wmma",
        "bar",
        "barrier",
        "mbarrier",
        "vote",
        "match",
        "redux",
        "brx",
        "call",
        "ret",
        "exit",
        "trap",
    ]
)


def marks_of(op: Decoder, *operands: str) -> Reader:
    """Read the marks of whichever registers these operands name."""
    names = [item.strip("[]!").partition("+")[0].strip() for operand in operands for item in op.items(operand)]
    registers = [found for found in map(op.lookup, names) if isinstance(found, Register)]
    return lambda batch: _combined(batch, registers)


def mark(batch: Batch, register: Register, marks: Values) -> None:
    """Set a register's marks in the active lanes."""
    table = batch.frame.undefined
    marks = np.where(batch.active.mask, marks, table.get(register, _DEFINED))
    if marks.any():
        table[register] = marks
    else:
        table.pop(register, None)


def rows_of_marks(op: Decoder, batch: Batch, items: Iterable[str]) -> Values:
    """The marks of these registers, as a row for each active lane."""
    return np.stack([batch.active.take(marks_of(op, item)(batch)) for item in items], axis=1)


def mark_rows(op: Decoder, batch: Batch, rows: Values) -> None:
    """Set the marks of the registers in the first operand, from a row for each active lane."""
    for item, column in zip(op.items(op.operands[0]), batch.active.spread(rows).T, strict=True):
        if isinstance(register := op.lookup(item), Register):
            mark(batch, register, column)


def mark_unwritten(op: Decoder, batch: Batch, is_unwritten: Values) -> None:
    mark_rows(op, batch, is_unwritten * np.int32(UNWRITTEN + op.source.line))


def follow_guard(op: Decoder, body: list[Instruction], index: int) -> Callable[[Batch], None]:
    """What to check of an instruction's predicate. Unwritten memory may decide only a branch around arithmetic."""
    if op.opcode == "bra" and _skips_only_arithmetic(body, index):
        return lambda batch: None
    marks = marks_of(op, op.source.guard or "")
    return lambda batch: _refuse(batch, marks(batch), UNWRITTEN, "a branch")


def _skips_only_arithmetic(body: list[Instruction], index: int) -> bool:
    """Whether the paths from a branch go forward, and meet again before any has an effect."""
    meeting = index + 1
    while index < meeting:
        if (each := body[index]).opcode == "bra":
            target = each.scope.get(each.operands[0])
            if not isinstance(target, int) or target <= index:
                return False
            meeting = max(meeting, target)
        elif each.opcode in _EFFECTS and not (each.opcode == "ld" and "param" in each.modifiers):
            return False
        index += 1
    return True


def _refuse(batch: Batch, marks: Values, least: int, what: str) -> None:
    if (is_used := (marks >= least) & batch.active.mask).any():
        lane = int(np.flatnonzero(is_used)[0])
        raise Fault(Error.LAUNCH_FAILED, f"{what} depends on {undefined_value(batch.everywhere(marks)[lane])}", lane)


def follow(op: Decoder) -> Callable[[Batch], None]:
    """What to do before the instruction runs, while any register holds an undefined value."""
    if op.opcode in ("shfl", "mma") or "mma" in op.source.modifiers:  # they move marks between lanes, as they do values
        return lambda batch: None
    # A store's value is for the memory to judge, since shared memory may hold one that is never read.
    operands = {"st": op.operands[:1], "stmatrix": op.operands[:1], "atom": op.operands[1:], "red": op.operands}
    used = marks_of(op, *operands.get(op.opcode, ()))
    is_effect = op.opcode in _EFFECTS and op.opcode not in operands
    touched, writes, result = {*op.reads, *op.writes}, list(op.writes), _result_marks(op)

    def step(batch: Batch) -> None:
        if batch.frame.undefined.keys().isdisjoint(touched):
            return
        _refuse(batch, used(batch), 1, "a memory access")
        if is_effect:
            _refuse(batch, _combined(batch, op.reads), UNWRITTEN, "this instruction")
        marks = result(batch)
        for register in writes:
            mark(batch, register, marks)

    return step


def _result_marks(op: Decoder) -> Reader:
    """A result is undefined if any operand is, unless the others decide it alone."""
    kind = op.source.modifiers[-1] if op.source.modifiers else ""
    if op.opcode == "selp":
        first, second, condition = (marks_of(op, operand) for operand in op.operands[1:])
        holds = op.reader(op.operands[3], "pred")
        return lambda batch: np.maximum(condition(batch), np.where(holds(batch), first(batch), second(batch)))
    if op.opcode in ("and", "or", "mul", "mad") and kind in ("pred", *BITS, *INTEGERS):
        factors = [(marks_of(op, operand), op.reader(operand, kind)) for operand in op.operands[1:3]]
        addend = marks_of(op, *op.operands[3:])

        def absorbing(batch: Batch) -> Values:
            marks = np.maximum(factors[0][0](batch), factors[1][0](batch))
            for own, read in factors:
                decides = (~read(batch) if op.opcode == "or" else read(batch)) == 0
                marks = np.where(decides & (own(batch) == 0), 0, marks)
            return np.maximum(marks, addend(batch))

        return absorbing
    return lambda batch: _combined(batch, op.reads)


def _combined(batch: Batch, registers: Iterable[Register]) -> Values:
    table = batch.frame.undefined
    return functools.reduce(np.maximum, [table[each] for each in registers if each in table], _DEFINED)
