"""Clusters of blocks: their barrier, and the addresses of one another's shared memory."""

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import Fault
from jitcache.emulator.shared_memory import RANK_SHIFT
from jitcache.emulator.values import Values

_RANK_BITS = 0xFF << RANK_SHIFT


def cluster_barrier(op: Decoder) -> Step:
    action, relaxed = op.require("arrive", "wait"), op.flag("relaxed")
    op.ignore("release|acquire")

    def arrive(batch: Batch) -> None:
        batch.cluster_arrivals += batch.active.mask
        if not relaxed:
            batch.launch.memory.fence(batch.active.lanes)

    def wait(batch: Batch) -> bool:
        batch.cluster_waits += batch.active.mask
        batch.wait("cluster barrier", lambda waiting: _open(batch, waiting), batch.active.mask)
        return True

    return arrive if action == "arrive" else wait


def _open(batch: Batch, waiting: Values) -> Values:
    """The lanes whose whole cluster has arrived as often as they have waited. Threads that have exited do not count."""
    geometry = batch.launch.geometry
    width = geometry.cluster_blocks * geometry.lanes_per_block
    arrivals = np.where(batch.live, batch.cluster_arrivals, np.iinfo(np.int64).max)
    ready = waiting & (np.repeat(arrivals.reshape(-1, width).min(axis=1), width) >= batch.cluster_waits)
    batch.shared.cluster_barrier(ready.reshape(batch.block_count, -1).sum(axis=1) > 0)
    return ready


@instruction("mapa")
def map_address(op: Decoder) -> Step:
    op.flag("shared::cluster")
    write, read = op.writer(op.operands[0]), op.reader(op.operands[1], op.require("u32", "u64"))
    read_rank = op.reader(op.operands[2], "u32")

    def step(batch: Batch) -> None:
        address, rank, size = read(batch), batch.everywhere(read_rank(batch)), batch.launch.geometry.cluster_blocks
        if (outside := batch.active.mask & (rank >= size)).any():
            lane = int(np.flatnonzero(outside)[0])
            raise Fault(Error.ILLEGAL_ADDRESS, f"there is no block of rank {rank[lane]} in a cluster of {size}", lane)
        prefix = np.where(rank == batch.special("%cluster_ctarank"), 0, rank + 1).astype(address.dtype)
        write(batch, address & ~address.dtype.type(_RANK_BITS) | prefix << RANK_SHIFT)

    return step


@instruction("getctarank")
def rank_of_address(op: Decoder) -> Step:
    op.flag("shared::cluster")
    write, read = op.writer(op.operands[0]), op.reader(op.operands[1], op.require("u32", "u64"))

    def step(batch: Batch) -> None:
        prefix = (read(batch) & _RANK_BITS) >> RANK_SHIFT
        write(batch, np.where(prefix == 0, batch.special("%cluster_ctarank"), prefix - 1))

    return step
