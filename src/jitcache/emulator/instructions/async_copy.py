"""`cp.async`. A copy lands only when it is waited for, so reading it early is always caught."""

import numpy as np

from jitcache.emulator.access import Access, cells_of
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.instructions.memory import CACHE_HINTS


@instruction("cp")
def copy(op: Decoder) -> Step:
    op.require("async")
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
        batch.shared.start_copy(write)

    return step


def _group(op: Decoder, action: str) -> Step:
    allowed = int(op.operands[0], 0) if action == "wait_group" else 0

    def step(batch: Batch) -> None:
        if action != "wait_group":
            batch.shared.commit_copies(batch.active.mask)
        if action != "commit_group":
            batch.shared.land_copies(batch.active.mask, allowed)

    return step
