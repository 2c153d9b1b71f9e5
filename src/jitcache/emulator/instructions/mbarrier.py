"""`mbarrier`: barriers in shared memory, at which arriving and waiting are separate."""

from collections.abc import Callable

import numpy as np

from jitcache.driver_api import Error
from jitcache.emulator.access import Access
from jitcache.emulator.batch import WINDOWS, Batch
from jitcache.emulator.decoder import Decoder, Reader, Step, instruction
from jitcache.emulator.faults import Fault
from jitcache.emulator.mbarrier import MAX_COUNT, Mbarrier
from jitcache.emulator.values import Values

Locator = Callable[[Batch], Access]

_PHASE_SHIFT = 32  # an arrival's token has the phase above these bits, and the count that was pending in them
_ONE, _ZERO = np.ones(1, np.uint32), np.zeros(1, np.uint32)


def locator(op: Decoder, operand: str, space: str | None) -> Locator:
    """The access that the active lanes make of the mbarriers at an address."""
    read, window = op.address(operand, space or "generic"), 0 if space else WINDOWS["shared"]

    def locate(batch: Batch) -> Access:
        active, anywhere = batch.active, space in (None, "shared::cluster")
        addresses = active.take(read(batch)) - window
        access = Access("atomic", "shared", active.lanes, addresses, 8, ordered=True, reaches_cluster=anywhere)
        access.check_alignment()
        return access

    return locate


def find(batch: Batch, access: Access) -> tuple[list[Mbarrier], Values]:
    """The distinct mbarriers of an access, and each lane's index among them."""
    (piece,) = batch.shared.touch(access, counted=False)
    slots, first, which = np.unique(piece.slots, return_index=True, return_inverse=True)
    for slot, position in zip(slots.tolist(), first, strict=True):
        if slot not in batch.mbarriers:
            raise access.fault(Error.LAUNCH_FAILED, position, "invalid", "no mbarrier is initialised there")
    return [batch.mbarriers[slot] for slot in slots.tolist()], which


@instruction("mbarrier")
def mbarrier(op: Decoder) -> Step:
    action = op.require(*_ACTIONS, "pending_count")
    op.require("b64")
    if action == "pending_count":
        return op.compute(lambda token: token.astype(np.uint32), "b64")
    op.ignore("release|acquire|relaxed|cta|cluster")
    space = op.option("shared", "shared::cta", "shared::cluster")
    address = next(operand for operand in op.operands if operand.startswith("["))
    return _ACTIONS[action](op, action, locator(op, address, space))


def _initialise(op: Decoder, action: str, locate: Locator) -> Step:
    read_count = op.reader(op.operands[1], "u32")

    def step(batch: Batch) -> None:
        counts = batch.active.take(read_count(batch))
        access = locate(batch)._replace(kind="write", ordered=False, data=counts.astype(np.uint64))
        (piece,) = batch.shared.touch(access, counted=False)
        for slot, count, lane in zip(piece.slots.tolist(), counts.tolist(), access.lanes.tolist(), strict=True):
            if not 1 <= count <= MAX_COUNT:
                raise Fault(Error.LAUNCH_FAILED, f"an mbarrier counts 1 to {MAX_COUNT} arrivals, not {count}", lane)
            batch.mbarriers[slot] = Mbarrier(count)

    return step


def _invalidate(op: Decoder, action: str, locate: Locator) -> Step:
    def step(batch: Batch) -> None:
        (piece,) = batch.shared.touch(locate(batch), counted=False)
        for slot in piece.slots.tolist():
            batch.mbarriers.pop(slot, None)

    return step


def _arrive(op: Decoder, action: str, locate: Locator) -> Step:
    expects, must_not_complete = op.flag("expect_tx"), op.flag("noComplete")
    destination, _, *rest = ("_", *op.operands) if op.operands[0].startswith("[") else op.operands
    write = op.writer(destination)
    read_count: Reader = op.reader(rest[0], "u32") if rest and not expects else lambda _: _ONE
    read_size: Reader = op.reader(rest[0], "u32") if expects else lambda _: _ZERO
    leaves_block = "cluster" in op.source.modifiers or "shared::cluster" in op.source.modifiers

    def step(batch: Batch) -> None:
        active, tokens = batch.active, []
        barriers, which = find(batch, locate(batch))
        columns = which, active.take(read_count(batch)), active.take(read_size(batch)), active.lanes
        for index, count, size, lane in zip(*(column.tolist() for column in columns), strict=True):
            barrier = barriers[index]
            phase = barrier.phase
            tokens.append(phase << _PHASE_SHIFT | barrier.pending)
            barrier.expect(size)
            barrier.arrive(count, lane, drop=action == "arrive_drop")
            if must_not_complete and barrier.phase != phase:
                raise Fault(Error.LAUNCH_FAILED, "an arrival with .noComplete completes its mbarrier's phase", lane)
        if leaves_block:
            batch.launch.memory.fence(active.lanes)
        batch.timeouts = 0
        write(batch, active.spread(np.array(tokens, np.uint64)))

    return step


def _count_bytes(op: Decoder, action: str, locate: Locator) -> Step:
    read_size, sign = op.reader(op.operands[1], "u32"), 1 if action == "expect_tx" else -1

    def step(batch: Batch) -> None:
        barriers, which = find(batch, locate(batch))
        for index, size in zip(which.tolist(), batch.active.take(read_size(batch)).tolist(), strict=True):
            barriers[index].expect(sign * size)

    return step


def _wait(op: Decoder, action: str, locate: Locator) -> Step:
    """A lane whose phase is incomplete is suspended, and is told so only when no other lane can run."""
    by_parity = op.flag("parity")
    write, read = op.writer(op.operands[0]), op.reader(op.operands[2], "u32" if by_parity else "u64")

    def step(batch: Batch) -> bool:
        active = batch.active
        barriers, which = find(batch, locate(batch))
        awaited = active.take(read(batch))

        def complete() -> Values:
            phases = np.array([barrier.phase for barrier in barriers], np.uint64)[which]
            return (phases ^ awaited) & 1 == 1 if by_parity else phases > awaited >> _PHASE_SHIFT

        done = complete()
        news = [index for index in np.unique(which[done]).tolist() if barriers[index].unseen]
        if news:
            _observe(batch, [barriers[index] for index in news], active.lanes[np.isin(which, news)])
        write(batch, passed := active.spread(done))
        if done.all():
            return False
        if done.any():
            batch.send(batch.next_position, passed)
        batch.wait("mbarrier", lambda _: active.spread(complete()), active.mask & ~passed, again=True, timed=True)
        return True

    return step


def _observe(batch: Batch, barriers: list[Mbarrier], lanes: Values) -> None:
    """The first threads to see that a phase is complete make its copies land, and order what came before it."""
    phases = [phase for barrier in barriers for phase in barrier.unseen]
    for barrier in barriers:
        barrier.unseen = []
    batch.copies.land_started([each for phase in phases for each in phase.copies])
    for write in (each for phase in phases for each in phase.bulk):
        batch.shared.touch(write)
    batch.shared.acquire(lanes)


# An arrival may carry .expect_tx too, which follows it among the modifiers.
_ACTIONS: dict[str, Callable[[Decoder, str, Locator], Step]] = {
    "init": _initialise,
    "inval": _invalidate,
    "arrive": _arrive,
    "arrive_drop": _arrive,
    "expect_tx": _count_bytes,
    "complete_tx": _count_bytes,
    "test_wait": _wait,
    "try_wait": _wait,
}
