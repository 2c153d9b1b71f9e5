"""Run a launch: batch after batch of blocks, and in each the lanes that are furthest behind first."""

import itertools
import math
import weakref

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator import instructions  # noqa: F401  (importing it registers the builders)
from jitcache.emulator.batch import Active, Batch, Launch, Position
from jitcache.emulator.decoder import Decoder, Reader, Step, decode
from jitcache.emulator.faults import Fault
from jitcache.emulator.ptx import Function
from jitcache.emulator.values import Values

_LANES_PER_BATCH = 16384  # enough to hide NumPy's cost per call, few enough to stay in the CPU's cache
_REGISTER_BUDGET = 64 << 20  # lanes times registers
_FAIRNESS = 64  # every so many turns go to someone else, so that a spin loop cannot starve what it awaits

_decoded: weakref.WeakKeyDictionary[Function, dict[int, tuple[Step, Reader | None]]] = weakref.WeakKeyDictionary()


def run(launch: Launch, seed: int) -> int:
    """Returns the number of instructions executed, each counted once for a warp."""
    order = np.random.default_rng(seed).permutation(math.prod(launch.geometry.grid))
    lanes = min(_LANES_PER_BATCH, _REGISTER_BUDGET // max(launch.kernel.register_count, 1))
    count = max(lanes // launch.geometry.lanes_per_block, 1)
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
        if not batch.runnable:
            break
        positions = sorted(batch.runnable)
        position = positions[turn // _FAIRNESS % len(positions) if fair and _spinning(batch) else 0]
        _run_straight(batch, position, batch.runnable.pop(position))
    if batch.waiting:
        batch.position, batch.active = (
            batch.waiting[0].position,
            Active(batch.waiting[0].mask, batch.live_count),
        )
        raise Fault(Error.LAUNCH_TIMEOUT, "deadlock: this thread waits for others that never come here")


def _spinning(batch: Batch) -> bool:
    """Whether threads have polled memory since this was last asked."""
    polled, batch.polled = batch.polled, False
    return polled


def _run_straight(batch: Batch, position: Position, mask: Values) -> None:
    """Run until the lanes part, or come to a label where others may join them."""
    path, first = position[:-1], position[-1]
    batch.frame = batch.frames[path]
    function, profile = batch.frame.function, batch.launch.profile
    steps = _decoded.setdefault(function, {})
    group = Active(mask, batch.live_count)
    warps = int(np.count_nonzero(np.packbits(mask).view(np.uint32)))
    for index in range(first, len(function.body)):
        batch.position, batch.active = (*path, index), group
        if index > first and index in function.joins and batch.runnable:
            batch.send(batch.position, mask)
            return
        batch.executed += warps
        if index not in steps:
            source = function.body[index]
            steps[index] = (
                decode(source),
                Decoder(source).reader(source.guard, "pred") if source.guard else None,
            )
        step, guard = steps[index]
        if guard:
            batch.active = Active(mask & guard(batch), batch.live_count)
            if not batch.active.count:
                continue
        if profile is not None:
            profile.opcodes[function.body[index].opcode] += batch.active.count
        if step(batch):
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
    where = f"in thread {thread} of block {block}, at PTX line {source.line}: {source.text}"
    return Fault(fault.code, f"{fault}\n{where}")
