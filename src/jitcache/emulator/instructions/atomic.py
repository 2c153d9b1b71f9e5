"""Atomic operations. Lanes that meet at one address take their turns in lane order."""

from collections.abc import Callable

import numpy as np

from jitcache.emulator import formats
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.instructions.floating import per_element
from jitcache.emulator.instructions.memory import accessor
from jitcache.emulator.values import FLOATS, SCALARS, Values, dtype

_UPDATES: dict[str, Callable[..., Values]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.asarray(np.where(old == expected, new, old)),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@instruction("atom", "red")
def atomic(op: Decoder) -> Step:
    kind = op.require(*SCALARS)
    update = _float_add(op, kind) if kind in FLOATS else _UPDATES[op.require(*_UPDATES)]
    destination, address, *sources = op.operands if op.opcode == "atom" else ("_", *op.operands)
    write, readers = op.writer(destination), [op.reader(source, kind) for source in sources]
    access = accessor(op, "atomic", address, dtype(kind).itemsize)

    def step(batch: Batch) -> None:
        operands = [batch.active.take(read(batch)) for read in readers]
        before = np.empty(batch.active.count, dtype(kind))
        for piece in batch.touch(access(batch)):
            cells, positions = piece.cells.view(dtype(kind)), np.arange(len(before))[piece.chosen]
            for turn in _turns(piece.slots):
                index, lanes = piece.slots[turn], positions[turn]
                before[lanes] = old = cells[index]
                cells[index] = update(old, *[operand[lanes] for operand in operands])
        write(batch, batch.active.spread(before))

    return step


def _float_add(op: Decoder, kind: str) -> Callable[..., Values]:
    op.require("add")
    op.flag("noftz")
    form = formats.of(kind)
    return per_element(lambda old, value: form.encode(form.decode(old) + form.decode(value)), kind)


def _turns(index: Values) -> list[Values]:
    """Split the positions of `index` into groups in which no cell comes twice."""
    order = np.argsort(index, kind="stable")
    rank = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    return np.split(order[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])
