"""`cp.async`. A copy lands only when it is waited for, so reading it early is always caught."""

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import Access, cells_of
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import Fault, UnsupportedError
from jitcache.emulator.instructions import mbarrier
from jitcache.emulator.instructions.memory import CACHE_HINTS

_BULK_UNIT = 16  # bytes


@instruction("cp")
def copy(op: Decoder) -> Step:
    if op.flag("reduce"):
        raise UnsupportedError("cp.reduce.async.bulk")
    op.require("async")
    if op.flag("bulk"):
        return _bulk(op)
    if op.flag("mbarrier"):
        return _arrive(op)
    if action := op.option("commit_group", "wait_group", "wait_all"):
        return _group(op, action)
    op.require("shared", "shared::cta"), op.require("global")
    op.ignore(CACHE_HINTS)
    to, source, size = (
        op.address(op.operands[0], "shared"),
        op.address(op.operands[1], "global"),
        int(op.operands[2], 0),
    )
    rest = op.operands[3] if len(op.operands) > 3 else str(size)
    is_predicate = getattr(op.lookup(rest), "bits", 0) == 1
    read_wanted = op.reader(rest, "pred" if is_predicate else "u32")

    def step(batch: Batch) -> None:
        active = batch.active
        wanted = active.take(~read_wanted(batch) * size if is_predicate else read_wanted(batch))
        data = np.zeros((active.count, size), np.uint8)  # what is not read is zero
        read = Access("read", "global", active.lanes, active.take(source(batch)), size)
        if (whole := wanted >= size).any():
            data[whole] = batch.load(read.subset(whole)).view(np.uint8).reshape(-1, size)
        for byte in range(int(wanted[~whole].max(initial=0))):
            part = read.subset(chosen := ~whole & (wanted > byte))
            data[chosen, byte] = batch.load(part._replace(addresses=part.addresses + byte, size=1))
        write = Access("write", "shared", active.lanes, active.take(to(batch)), size, cells_of(data, size)[:, 0])
        write.check_alignment()
        batch.copies.start(write)

    return step


def _group(op: Decoder, action: str) -> Step:
    allowed = int(op.operands[0], 0) if action == "wait_group" else 0

    def step(batch: Batch) -> None:
        if action != "wait_group":
            batch.copies.commit(batch.active.mask)
        if action != "commit_group":
            batch.copies.land_groups(batch.active.mask, allowed)

    return step


def _arrive(op: Decoder) -> Step:
    """Make an mbarrier's phase stand for the lane's earlier copies. With `.noinc` that counts as an arrival."""
    op.require("arrive"), op.require("b64")
    counts, locate = op.flag("noinc"), mbarrier.locator(op, op.operands[0], op.option("shared", "shared::cta"))

    def step(batch: Batch) -> None:
        barriers, which = mbarrier.find(batch, locate(batch))
        for index, barrier in enumerate(barriers):
            lanes = batch.active.lanes[which == index]
            barrier.tracked.copies.append((lanes, batch.copies.started))
            if counts:
                barrier.arrive(len(lanes), int(lanes[0]))
                batch.timeouts = 0

    return step


def _bulk(op: Decoder) -> Step:
    """The form that `cuda::memcpy_async` takes from sm_90: contiguous bytes, from global to shared memory."""
    if op.modifiers[1:3] != ["global", "mbarrier::complete_tx::bytes"]:
        raise UnsupportedError(f"the instruction cp.async.bulk.{'.'.join(op.modifiers)}")
    space = op.require("shared::cluster", "shared::cta")
    op.ignore(f"global|mbarrier::complete_tx::bytes|{CACHE_HINTS}")
    readers = op.address(op.operands[0], space), op.address(op.operands[1], "global"), op.reader(op.operands[2], "u32")
    locate = mbarrier.locator(op, op.operands[3], space)

    def step(batch: Batch) -> None:
        barriers, which = mbarrier.find(batch, locate(batch))
        columns = which, batch.active.lanes, *(batch.active.take(read(batch)) for read in readers)
        for index, lane, to, source, size in zip(*(column.tolist() for column in columns), strict=True):
            if size % _BULK_UNIT:
                raise Fault(Error.ILLEGAL_INSTRUCTION, f"a bulk copy of {size} bytes, not a multiple of 16", lane)
            if not size:
                continue
            offsets = np.arange(0, size, _BULK_UNIT)
            lanes = np.full(len(offsets), lane)
            data = batch.load(Access("read", "global", lanes, source + offsets, _BULK_UNIT))
            write = Access("write", "shared", lanes, to + offsets, _BULK_UNIT, data, reaches_cluster=True)
            write.check_alignment()
            batch.shared.reserve(write)
            barriers[index].tracked.bulk.append(write)
            barriers[index].expect(-size)

    return step
