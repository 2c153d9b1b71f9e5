"""`mma.sync`, and the loads and stores of its fragments."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from jitcache.emulator import undefined
from jitcache.emulator.access import Access, cells_of
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.formats import FORMATS
from jitcache.emulator.fragments import BYTES, Fragment, QuadPairFragment
from jitcache.emulator.instructions.warp import whole_warp
from jitcache.emulator.values import WARP, Values, columns, dtype

Shape = tuple[int, int, int]  # M, N and K

# Ada is reported to keep 13 fraction bits of a sum of FP8 products, and to truncate (thu-ml/SageAttention#287).
_ADA = 89
_ADA_FP8_ACCUMULATOR = FORMATS["f32"]._replace(fraction_bits=13)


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


def warp_fragments(shape: Shape, kinds: list[str]) -> list[Fragment]:
    """The fragments of D, A, B and C, whose types are `kinds`."""
    (m, n, k), (d, a, b, c) = shape, kinds
    return [
        Fragment.accumulator(d, m, n),
        Fragment.operand(a, m, k),
        Fragment.operand(b, n, k),
        Fragment.accumulator(c, m, n),
    ]


def multiply_accumulate(op: Decoder, fragments: Sequence[Fragment | QuadPairFragment]) -> Step:
    """D = A B + C, with `fragments` in that order. Registers beyond a fragment's size are repeats."""
    result, *sources = fragments
    saturate = result.kind == "s32" and op.flag("satfinite")
    sums_fp8 = result.kind == "f32" and sources[0].kind in ("e4m3", "e5m2")
    op.flag("rn")
    write = rows_writer(op, op.items(op.operands[0]))
    readers = [
        rows_reader(op, op.items(operand)[: fragment.register_count], fragment.register_type)
        for fragment, operand in zip(sources, op.operands[1:], strict=True)
    ]

    held = [op.items(operand)[: each.register_count] for each, operand in zip(sources, op.operands[1:], strict=True)]

    def follow_undefined(batch: Batch) -> None:
        """An undefined element spoils its row of A, or its column of B, and no more."""
        marks = [undefined.rows_of_marks(op, batch, items) for items in held]
        a, b, c = (
            each.matrices(-(rows != 0).astype(dtype(each.register_type))) != 0  # all ones is a NaN, or else not zero
            for each, rows in zip(sources, marks, strict=True)
        )
        spoilt = a.any(axis=2)[:, :, None] | b.any(axis=2)[:, None, :] | c
        blamed = max(rows.max() for rows in marks)
        undefined.mark_rows(op, batch, (result.registers(spoilt.astype(np.float64)) != 0) * blamed)

    def execute(batch: Batch) -> None:
        if not batch.frame.undefined.keys().isdisjoint(op.reads + op.writes):
            follow_undefined(batch)
        a, b, c = (fragment.matrices(read(batch)) for fragment, read in zip(sources, readers, strict=True))
        d = a @ b.swapaxes(1, 2) + c
        if saturate:
            d = d.clip(-(2**31), 2**31 - 1)
        if sums_fp8 and batch.launch.sm == _ADA:
            d = _ADA_FP8_ACCUMULATOR.round(d, "rz")
        write(batch, result.registers(d))

    return whole_warp(execute)


@instruction("mma")
def mma(op: Decoder) -> Step:
    shape, kinds = shape_of(op), [kind for kind in op.modifiers if kind in BYTES]
    if len(kinds) != 4 or len(op.operands) != 4 or any("::" in each for each in op.modifiers):
        raise UnsupportedError(f"the instruction mma.{'.'.join(op.source.modifiers)}")
    for modifier in ("sync", "aligned", *kinds):
        op.require(modifier)
    if shape == (8, 8, 4) and kinds[1] == "f16":
        a = QuadPairFragment.operand(k_major=op.require("row", "col") == "row")
        b = QuadPairFragment.operand(k_major=op.require("row", "col") == "col")
        d, c = QuadPairFragment.accumulator(kinds[0]), QuadPairFragment.accumulator(kinds[3])
        return multiply_accumulate(op, [d, a, b, c])
    op.require("row"), op.require("col")
    return multiply_accumulate(op, warp_fragments(shape, kinds))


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

        def by_lane(rows: Values) -> Values:
            return oriented(rows).view(np.uint32).reshape(-1, count, WARP).swapaxes(1, 2).reshape(-1, count)

        def load(batch: Batch) -> None:
            cells, unwritten = batch.load_with_gaps(rows_at(batch, "read")._replace(may_be_dropped=True))
            if unwritten is not None:
                undefined.mark_unwritten(op, batch, by_lane(unwritten) != 0)
            write(batch, by_lane(cells))

        return whole_warp(load)
    read = rows_reader(op, op.items(registers), "b32")

    def store(batch: Batch) -> None:
        words = np.ascontiguousarray(read(batch).reshape(-1, WARP, count).swapaxes(1, 2))
        access = rows_at(batch, "write")._replace(data=cells_of(oriented(words), 16).ravel())
        if batch.frame.undefined:
            marks = undefined.rows_of_marks(op, batch, op.items(registers)).reshape(-1, 8, 4, count)
            by_row = marks.max(axis=1).repeat(2, axis=1) if transposed else marks.max(axis=2)
            access = access._replace(undefined=by_row.swapaxes(1, 2).ravel())
        batch.touch(access)

    return whole_warp(store)
