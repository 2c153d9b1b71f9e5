"""`mma.sync`, and the loads and stores of its fragments."""

import re
from collections.abc import Callable

import numpy as np

from jitcache.emulator.access import Access, cells_of
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.fragments import BYTES, Fragment
from jitcache.emulator.instructions.warp import whole_warp
from jitcache.emulator.values import WARP, Values, columns

Shape = tuple[int, int, int]  # M, N and K


def rows_reader(op: Decoder, items: tuple[str, ...], kind: str) -> Callable[[Batch], Values]:
    """Read these registers, as a row for each active lane."""
    readers = [op.reader(item, kind) for item in items]
    return lambda batch: np.stack([batch.active.take(read(batch)) for read in readers], axis=1)


def rows_writer(op: Decoder, items: tuple[str, ...]) -> Callable[[Batch, Values], None]:
    writers = [op.writer(item) for item in items]

    def write_rows(batch: Batch, rows: Values) -> None:
        for write, column in zip(writers, columns(batch.active.spread(rows)), strict=True):
            write(batch, column)

    return write_rows


def shape_of(op: Decoder) -> Shape:
    name = op.require(*filter(re.compile(r"m\d+n\d+k\d+").fullmatch, op.modifiers))
    m, n, k = map(int, re.findall(r"\d+", name))
    return m, n, k


def multiply_accumulate(op: Decoder, shape: Shape, kinds: list[str]) -> Step:
    """D = A B + C, where `kinds` are the types of D, A, B and C. Registers beyond a fragment's size are repeats."""
    m, n, k = shape
    result = Fragment.accumulator(kinds[0], m, n)
    sources = Fragment.operand(kinds[1], m, k), Fragment.operand(kinds[2], n, k), Fragment.accumulator(kinds[3], m, n)
    saturate = result.kind == "s32" and op.flag("satfinite")
    op.flag("rn")
    write = rows_writer(op, op.items(op.operands[0]))
    readers = [
        rows_reader(op, op.items(operand)[: fragment.register_count], fragment.register_type)
        for fragment, operand in zip(sources, op.operands[1:], strict=True)
    ]

    def execute(batch: Batch) -> None:
        a, b, c = (fragment.matrices(read(batch)) for fragment, read in zip(sources, readers, strict=True))
        write(batch, result.registers(a @ b.swapaxes(1, 2) + c, saturate))

    return whole_warp(execute)


@instruction("mma")
def mma(op: Decoder) -> Step:
    shape, kinds = shape_of(op), [kind for kind in op.modifiers if kind in BYTES]
    is_quad_pair = shape == (8, 8, 4) and "f64" not in kinds  # Volta's form, with a layout of its own
    if len(kinds) != 4 or len(op.operands) != 4 or is_quad_pair or any("::" in each for each in op.modifiers):
        raise UnsupportedError(f"the instruction mma.{'.'.join(op.source.modifiers)}")
    for modifier in ("sync", "aligned", "row", "col", *kinds):
        op.require(modifier)
    return multiply_accumulate(op, shape, kinds)


@instruction("ldmatrix", "stmatrix")
def move_matrices(op: Decoder) -> Step:
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        op.require(modifier)
    count, transposed = int(op.require("x1", "x2", "x4")[1]), op.flag("trans")
    space = "shared" if op.option("shared", "shared::cta") else "generic"
    registers, place = op.operands if op.opcode == "ldmatrix" else op.operands[::-1]
    address = op.address(place, space)

    def rows_at(batch: Batch, kind: str) -> Access:
        lanes = batch.active.lanes[batch.active.lanes % WARP < 8 * count]  # each names one row of one matrix
        return Access(kind, space, lanes, batch.everywhere(address(batch))[lanes], 16)

    def oriented(elements: Values) -> Values:
        matrices = elements.view(np.uint16).reshape(-1, count, 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices)

    if op.opcode == "ldmatrix":
        write = rows_writer(op, op.items(registers))

        def load(batch: Batch) -> None:
            words = oriented(batch.load(rows_at(batch, "read"))).view(np.uint32)
            write(batch, words.reshape(-1, count, WARP).swapaxes(1, 2).reshape(-1, count))

        return whole_warp(load)
    read = rows_reader(op, op.items(registers), "b32")

    def store(batch: Batch) -> None:
        words = np.ascontiguousarray(read(batch).reshape(-1, WARP, count).swapaxes(1, 2))
        batch.touch(rows_at(batch, "write")._replace(data=cells_of(oriented(words), 16).ravel()))

    return whole_warp(store)
