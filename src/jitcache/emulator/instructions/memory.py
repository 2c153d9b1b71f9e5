"""Loads, stores and fences."""

from collections.abc import Callable

import numpy as np

from jitcache.emulator import undefined
from jitcache.emulator.access import Access, cells_of
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.ptx import Variable
from jitcache.emulator.values import SCALARS, columns, dtype

CACHE_HINTS = r"ca|cg|cs|cv|lu|wb|wt|nc|weak|L[12]::\w+"
SCOPES = r"cta|cluster|gpu|sys"


def space_of(op: Decoder) -> str:
    space = op.option("global", "shared", "shared::cta", "shared::cluster", "local", "const", "param")
    return (space or "generic").split("::")[0]


def accessor(op: Decoder, kind: str, operand: str, size: int) -> Callable[[Batch], Access]:
    """Take an instruction's space and memory order, and give the access of its active lanes."""
    reaches_cluster, space = "shared::cluster" in op.modifiers, space_of(op)
    order = op.option("volatile", "relaxed", "acquire", "release", "acq_rel")
    op.ignore(f"{CACHE_HINTS}|{SCOPES}")
    named = op.lookup(operand.strip("[]").partition("+")[0].strip())
    address = op.address(operand, space)

    def access(batch: Batch) -> Access:
        active, where = batch.active, space
        if space == "param":  # only a kernel's own parameters are the same for every thread
            is_local = named.space == "local" if isinstance(named, Variable) else len(batch.position) > 1
            where = "local" if is_local else space
        if order in ("release", "acq_rel"):
            batch.launch.memory.fence(active.lanes)
        addresses = address(batch)
        if where in ("param", "const") and len(addresses) == 1:
            return Access(kind, where, active.lanes[:1], addresses, size)
        ordered = order is not None and (order != "volatile" or where != "shared")
        if order in ("acquire", "acq_rel") and space in ("shared", "generic"):
            batch.shared.acquire(active.lanes)  # as a barrier that is built from atomics does
        return Access(kind, where, active.lanes, active.take(addresses), size, None, ordered, reaches_cluster)

    return access


@instruction("ld", "ldu")
def load(op: Decoder) -> Step:
    op.option("v2", "v4", "v8")
    element = dtype(op.require(*SCALARS))
    writers = [op.writer(item) for item in op.items(op.operands[0])]
    access = accessor(op, "read", op.operands[1], element.itemsize * len(writers))

    def step(batch: Batch) -> None:
        cells, unwritten = batch.load_with_gaps(access(batch)._replace(may_be_dropped=True))
        if unwritten is not None:
            undefined.mark_unwritten(op, batch, unwritten.view(f"u{element.itemsize}") != 0)
        rows = cells.view(element).reshape(-1, len(writers))
        for write, column in zip(writers, columns(rows if len(rows) == 1 else batch.active.spread(rows)), strict=True):
            write(batch, column)

    return step


@instruction("st")
def store(op: Decoder) -> Step:
    op.option("v2", "v4", "v8")
    kind = op.require(*SCALARS)
    readers = [op.reader(item, kind) for item in op.items(op.operands[1])]
    size = dtype(kind).itemsize * len(readers)
    access = accessor(op, "write", op.operands[0], size)
    read_marks = undefined.marks_of(op, op.operands[1])

    def step(batch: Batch) -> None:
        rows = np.stack([batch.active.take(read(batch)) for read in readers], axis=1)
        marks = batch.active.take(read_marks(batch)) if batch.frame.undefined else None
        batch.touch(access(batch)._replace(data=cells_of(rows, size)[:, 0], undefined=marks))

    return step


@instruction("membar", "fence")
def fence(op: Decoder) -> Step:
    if op.flag("proxy"):  # the emulator has one view of memory, whichever unit accesses it
        op.require("async", "alias")
        op.option("global", "shared::cta", "shared::cluster")
        return lambda batch: None
    op.option("sc", "acq_rel", "acquire", "release")
    if op.require("cta", "cluster", "gl", "gpu", "sys") == "cta" or op.flag("mbarrier_init"):
        return lambda batch: None
    return lambda batch: batch.launch.memory.fence(batch.active.lanes)


@instruction("prefetch", "nanosleep")
def hint(op: Decoder) -> Step:
    op.ignore(rf"global|local|L[12]|u32|{CACHE_HINTS}")
    return lambda batch: None


@instruction("griddepcontrol")
def grid_dependency(op: Decoder) -> Step:
    """Kernels never overlap here: the one before has finished, and the one after has not started."""
    op.require("wait", "launch_dependents")
    return lambda batch: None


@instruction("createpolicy")
def cache_policy(op: Decoder) -> Step:
    """The policy is opaque, and only ever a hint to a load or a store."""
    op.ignore(rf"fractional|range|global|b64|{CACHE_HINTS}")
    write = op.writer(op.operands[0])
    return lambda batch: write(batch, np.zeros(1, np.uint64))
