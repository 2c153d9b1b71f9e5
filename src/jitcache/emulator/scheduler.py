"""Run a launch: batch after batch of blocks, and in each the lanes that are furthest behind first."""

import itertools
from collections.abc import Callable
from functools import cached_property

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator import instructions, undefined  # noqa: F401  (importing the first registers the builders)
from jitcache.emulator.batch import Active, Batch, Launch, Position
from jitcache.emulator.decoder import Decoder, decode
from jitcache.emulator.faults import Fault
from jitcache.emulator.ptx import Instruction
from jitcache.emulator.values import Values

_LANES_PER_BATCH = 16384  # enough to hide NumPy's cost per call, few enough to stay in the CPU's cache
_REGISTER_BUDGET = 64 << 20  # lanes times registers
_FAIRNESS = 64  # every so many turns go to someone else, so that a spin loop cannot starve what it awaits
_MAX_TIMEOUTS = 1000  # in a row, after which threads that poll an mbarrier are taken to be stuck

_NOT_COOPERATIVE = (
    "This kernel uses cooperative groups' this_grid(), whose sync() traps unless the launch is cooperative. "
    "Launch it with cooperative=True."
)


class _Decoded:
    def __init__(self, body: list[Instruction], index: int) -> None:
        self._body, self._index, source = body, index, body[index]
        self.step, self._decoder = decode(source)
        self.guard = Decoder(source).reader(source.guard, "pred") if source.guard else None

    @cached_property
    def follow_undefined(self) -> Callable[[Batch], None]:
        return undefined.follow(self._decoder)

    @cached_property
    def follow_guard(self) -> Callable[[Batch], None]:
        return undefined.follow_guard(self._decoder, self._body, self._index)


def run(launch: Launch, seed: int) -> int:
    """Returns the number of instructions executed, each counted once for a warp."""
    geometry = launch.geometry
    order = geometry.block_order(seed)
    lanes = min(_LANES_PER_BATCH, _REGISTER_BUDGET // max(launch.kernel.register_count, 1))
    together = len(order) if geometry.cooperative else geometry.cluster_blocks  # blocks that wait for one another
    count = max(lanes // geometry.lanes_per_block // together, 1) * together
    executed = 0
    with np.errstate(all="ignore"):  # lanes that are switched off compute on garbage
        for start in range(0, len(order), count):
            batch = Batch(launch, order[start : start + count])
            try:
                _run_batch(batch)
            except Fault as fault:
                raise _located(fault, batch) from None
            executed += batch.executed
    return executed


def _run_batch(batch: Batch) -> None:
    for turn in itertools.count(1):
        fair = turn % _FAIRNESS == 0
        if fair or not batch.runnable:
            _release(batch)
        if not batch.runnable and not _time_out(batch):
            break
        positions = sorted(batch.runnable)
        position = positions[turn // _FAIRNESS % len(positions) if fair and _spinning(batch) else 0]
        _run_straight(batch, position, batch.runnable.pop(position))
    if batch.waiting:
        stuck = max(batch.waiting, key=lambda each: each.timed)
        batch.position, batch.active = stuck.position, Active(stuck.mask, batch.live_count)
        raise Fault(Error.LAUNCH_TIMEOUT, "deadlock: this thread waits for others that never come here")
    if batch.shared.visited.any():
        lane = int(np.flatnonzero(batch.shared.visited)[0]) * batch.launch.geometry.lanes_per_block
        message = "this block can exit while another accesses its shared memory. Is a last cluster.sync() missing?"
        raise Fault(Error.LAUNCH_FAILED, message, lane)


def _time_out(batch: Batch) -> bool:
    """End the waits that have a time limit. Returns whether any did."""
    batch.timeouts += 1
    if batch.timeouts <= _MAX_TIMEOUTS:
        for each in batch.waiting:
            if each.timed:
                batch.send((*each.position[:-1], each.position[-1] + 1), each.mask)
        batch.waiting = [each for each in batch.waiting if not each.timed]
    return bool(batch.runnable)


def _spinning(batch: Batch) -> bool:
    """Whether threads have polled memory since this was last asked."""
    polled, batch.polled = batch.polled, False
    return polled


def _run_straight(batch: Batch, position: Position, mask: Values) -> None:
    """Run until the lanes part, or come to a label where others may join them."""
    path, first = position[:-1], position[-1]
    batch.frame = batch.frames[path]
    function, profile = batch.frame.function, batch.launch.profile
    steps: dict[int, _Decoded] = function.decoded
    group = Active(mask, batch.live_count)
    warps = int(np.count_nonzero(np.packbits(mask).view(np.uint32)))
    for index in range(first, len(function.body)):
        batch.position, batch.active = (*path, index), group
        if index > first and index in function.joins and batch.runnable:
            batch.send(batch.position, mask)
            return
        batch.executed += warps
        if index not in steps:
            steps[index] = _Decoded(function.body, index)
        decoded = steps[index]
        if decoded.guard:
            if batch.frame.undefined:
                decoded.follow_guard(batch)
            batch.active = Active(mask & decoded.guard(batch), batch.live_count)
            if not batch.active.count:
                continue
        if profile is not None:
            profile.opcodes[function.body[index].opcode] += batch.active.count
        if batch.frame.undefined:
            decoded.follow_undefined(batch)
        if decoded.step(batch):
            if batch.active.count < group.count:
                batch.send((*path, index + 1), mask & ~batch.active.mask)
            return
    batch.exit(mask)


def _release(batch: Batch) -> None:
    waiting, batch.waiting = batch.waiting, []
    for group in dict.fromkeys(each.group for each in waiting):
        members = [each for each in waiting if each.group == group]
        arrived = np.logical_or.reduce([each.mask for each in members])
        for each in members:
            ready = each.release(arrived)
            if (going := each.mask & ready).any():
                batch.send(each.resume, going)
            if (staying := each.mask & ~ready).any():
                batch.waiting.append(each._replace(mask=staying))


def _located(fault: Fault, batch: Batch) -> Fault:
    geometry = batch.launch.geometry
    lane = int(batch.active.lanes[0]) if fault.lane is None else fault.lane
    source = batch.frames[batch.position[:-1]].function.body[batch.position[-1]]
    thread, block = (
        geometry.thread_index(int(batch.threads[lane])),
        geometry.block_index(int(batch.blocks[lane])),
    )
    lines = [str(fault), f"in thread {thread} of block {block}, at PTX line {source.line}: {source.text}"]
    if source.origin:
        lines.append(f"from {source.origin}")
    if source.opcode == "trap" and batch.sought_grid_barrier and not geometry.cooperative:
        lines.append(_NOT_COOPERATIVE)
    return Fault(fault.code, "\n".join(lines))
