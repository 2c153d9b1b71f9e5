"""Moves between registers, and between the forms of an address."""

import numpy as np

from jitcache.emulator.batch import WINDOWS, Batch
from jitcache.emulator.decoder import Decoder, Reader, Step, Writer, instruction
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.ptx import type_bits
from jitcache.emulator.shared_memory import RANK_SHIFT
from jitcache.emulator.values import SCALARS, join, split


@instruction("mov")
def move(op: Decoder) -> Step:
    kind = op.require("pred", *SCALARS)
    destinations, sources = (op.items(operand) for operand in op.operands)
    writers = [op.writer(destination) for destination in destinations]
    if vector := op.option("v2", "v4", "v8"):
        if not len(sources) == len(destinations) == int(vector[1]):
            raise UnsupportedError(f"mov.{vector} from {len(sources)} elements to {len(destinations)}")
        return _elementwise(writers, [op.reader(source, kind) for source in sources])
    if len(sources) > 1:
        readers = [op.reader(source, f"b{type_bits(kind) // len(sources)}") for source in sources]
        return lambda batch: writers[0](batch, join([read(batch) for read in readers]))
    read = op.reader(sources[0], kind)
    if len(writers) == 1:
        return lambda batch: writers[0](batch, read(batch))

    def unpack(batch: Batch) -> None:
        for write, part in zip(writers, split(read(batch), len(writers)), strict=True):
            write(batch, part)

    return unpack


def _elementwise(writers: list[Writer], readers: list[Reader]) -> Step:
    def step(batch: Batch) -> None:
        values = [read(batch) for read in readers]  # all first, since the two sides may share registers
        for write, value in zip(writers, values, strict=True):
            write(batch, value)

    return step


@instruction("cvta")
def convert_address(op: Decoder) -> Step:
    window = np.uint64(WINDOWS[op.require(*WINDOWS, "shared::cta", "shared::cluster").partition("::")[0]])
    inward = op.flag("to")
    return op.compute(lambda address: address - window if inward else address + window, op.require("u64"))


@instruction("isspacep")
def is_in_space(op: Decoder) -> Step:
    space = op.require("global", "shared", "shared::cta", "shared::cluster", "local")
    window = WINDOWS[space.partition("::")[0]]
    if space in ("shared", "shared::cta"):  # which leaves out the other blocks of the cluster
        return op.compute(lambda address: address >> RANK_SHIFT == window >> RANK_SHIFT, "u64")
    return op.compute(lambda address: address >> 56 == window >> 56, "u64")
