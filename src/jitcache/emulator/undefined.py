"""Follow the undefined values that a shuffle takes from lanes outside its mask, until they are used or dropped.

Reductions over part of a warp make such values as a matter of course, in lanes whose results nobody wants. So the
fault is to store one. A register's marks hold, for each lane, the PTX line of the shuffle to blame, or 0.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import undefined_value
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Reader
from jitcache.emulator.faults import Fault
from jitcache.emulator.ptx import Register
from jitcache.emulator.values import BITS, INTEGERS, Values

_DEFINED = np.zeros(1, np.int32)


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


def follow(op: Decoder) -> Callable[[Batch], None]:
    """What to do before the instruction runs, while any register holds an undefined value."""
    if op.opcode == "shfl":  # it moves marks between lanes, as it does values
        return lambda batch: None
    if op.opcode in ("st", "atom", "red"):
        # A store's value is for the memory to judge, since shared memory may hold one that is never read.
        used = marks_of(op, *{"st": op.operands[:1], "atom": op.operands[1:], "red": op.operands}[op.opcode])
    else:
        used = None
    touched, writes, result = {*op.reads, *op.writes}, list(op.writes), _result_marks(op)

    def step(batch: Batch) -> None:
        if batch.frame.undefined.keys().isdisjoint(touched):
            return
        if used and (marks := used(batch) * batch.active.mask).any():
            lane = int(np.flatnonzero(marks)[0])
            raise Fault(Error.LAUNCH_FAILED, f"a memory access depends on {undefined_value(marks[lane])}", lane)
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
