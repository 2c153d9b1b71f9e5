"""Barriers across a block, and across a warp."""

import numpy as np

from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.instructions.cluster import cluster_barrier
from jitcache.emulator.instructions.warp import complete
from jitcache.emulator.values import Values


@instruction("bar", "barrier")
def barrier(op: Decoder) -> Step:
    op.ignore("cta|aligned")
    if op.flag("cluster"):
        return cluster_barrier(op)
    if op.flag("warp"):
        return _warp_barrier(op)
    if op.require("sync", "red") == "red":
        return _reducing_barrier(op)
    number, *count = (op.reader(operand, "u32") for operand in op.operands)

    def step(batch: Batch) -> bool:
        expected = int(batch.active.take(count[0](batch))[0]) if count else None
        numbers, active = number(batch), batch.active.mask

        for each in np.unique(batch.active.take(numbers)):
            mask = active & (numbers == each)
            batch.wait(("barrier", int(each)), lambda arrived: _open(batch, arrived, expected), mask)
        return True

    return step


def _per_block(batch: Batch, mask: Values) -> Values:
    return mask.reshape(batch.block_count, -1).sum(axis=1)


def _per_lane(batch: Batch, values: Values) -> Values:
    return np.repeat(values, batch.launch.geometry.lanes_per_block)


def _open(batch: Batch, arrived: Values, expected: int | None = None) -> Values:
    """The lanes of the blocks that are all here. As on hardware, threads that have exited do not count."""
    count = _per_block(batch, arrived)
    opened = (count > 0) & (count >= np.minimum(_per_block(batch, batch.live), expected or len(arrived)))
    batch.shared.barrier(opened)
    return _per_lane(batch, opened)


def _reducing_barrier(op: Decoder) -> Step:
    mode = op.require("popc", "and", "or")
    op.require("u32", "pred")
    write, read = op.writer(op.operands[0]), op.reader(op.operands[-1], "pred")

    def step(batch: Batch) -> bool:
        mask = batch.active.mask
        if (mask & ~_open(batch, mask)).any():
            batch.wait(batch.position, lambda arrived: _open(batch, arrived), mask, again=True)
            return True
        count = _per_block(batch, mask & read(batch))
        result = {"popc": count.astype(np.uint32), "or": count > 0, "and": count == _per_block(batch, mask)}[mode]
        write(batch, _per_lane(batch, result))
        return False

    return step


def _warp_barrier(op: Decoder) -> Step:
    op.require("sync")
    read = op.reader(op.operands[0], "b32")

    def step(batch: Batch) -> bool:
        members, mask = read(batch), batch.active.mask
        if complete(batch, mask, members)[mask].all():
            return False
        batch.wait("warp barrier", lambda arrived: complete(batch, arrived, members), mask)
        return True

    return step
