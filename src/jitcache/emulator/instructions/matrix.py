"""Tensor-core instructions, and the loads that feed them."""

import re

import numpy as np

from jitcache.emulator import formats
from jitcache.emulator.access import Access
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.instructions.warp import collective
from jitcache.emulator.values import WARP, Values, columns

_WHOLE_WARP = np.array([0xFFFFFFFF], np.uint32)
_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1}


@instruction("ldmatrix")
def load_matrices(op: Decoder) -> Step:
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        op.require(modifier)
    count, transposed = int(op.require("x1", "x2", "x4")[1]), op.flag("trans")
    space = "shared" if op.option("shared", "shared::cta") else "generic"
    writers, address = [op.writer(item) for item in op.items(op.operands[0])], op.address(op.operands[1], space)

    def execute(batch: Batch, present: Values) -> None:
        lanes = batch.active.lanes[batch.active.lanes % WARP < 8 * count]  # each names one row of one matrix
        rows = batch.load(Access("read", space, lanes, batch.everywhere(address(batch))[lanes], 16))
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
        words = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices).view(np.uint32)
        by_lane = words.reshape(-1, count, WARP).swapaxes(1, 2).reshape(-1, count)
        for write, column in zip(writers, columns(batch.active.spread(by_lane)), strict=True):
            write(batch, column)

    return collective(lambda _: _WHOLE_WARP, execute)


@instruction("mma")
def multiply_accumulate(op: Decoder) -> Step:
    """In every fragment, lane 4g + t holds part t of row g of some 8-row tiles, a register for each tile."""
    for modifier in ("sync", "aligned", "row", "col"):
        op.require(modifier)
    if not re.fullmatch(r"m16n8k\d+", op.modifiers[0]):
        raise UnsupportedError(f"mma.{op.modifiers[0]}")
    op.modifiers.pop(0)  # the depth follows from the number of registers
    op.require("f32"), op.require("f32")
    kinds = op.require(*_BYTES), op.require(*_BYTES)
    writers = [op.writer(item) for item in op.items(op.operands[0])]
    readers = [[op.reader(item, "b32") for item in op.items(operand)] for operand in op.operands[1:]]

    def execute(batch: Batch, present: Values) -> None:
        a, b, c = (np.stack([batch.active.take(read(batch)) for read in each], axis=1) for each in readers)
        left, right = _matrix(a, kinds[0], halves=2), _matrix(b, kinds[1], halves=1)
        product = (left @ right.swapaxes(1, 2)).reshape(-1, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(-1, 4)
        result = (product + c.view(np.float32)).astype(np.float32)
        for write, column in zip(writers, columns(batch.active.spread(result)), strict=True):
            write(batch, column)

    return collective(lambda _: _WHOLE_WARP, execute)


def _matrix(registers: Values, kind: str, halves: int) -> Values:
    """Each warp's operand, with the depth along its last axis."""
    bits = registers & np.uint32(0xFFFFE000) if kind == "tf32" else registers.view(f"u{_BYTES[kind]}")
    values = formats.FORMATS[kind].decode(bits)
    tiles = values.reshape(len(values) // WARP, 8, 4, registers.shape[1] // halves, halves, -1)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(len(tiles), 8 * halves, -1)
