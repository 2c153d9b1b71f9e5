"""Moves between registers, and between the forms of an address."""

import numpy as np

from jitcache.emulator.batch import WINDOWS, Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.ptx import type_bits
from jitcache.emulator.values import SCALARS, join, split


@instruction("mov")
def move(op: Decoder) -> Step:
    kind = op.require("pred", *SCALARS)
    destinations, sources = (op.items(operand) for operand in op.operands)
    writers = [op.writer(destination) for destination in destinations]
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


@instruction("cvta")
def convert_address(op: Decoder) -> Step:
    window = np.uint64(WINDOWS[op.require(*WINDOWS, "shared::cta").removesuffix("::cta")])
    inward = op.flag("to")
    return op.compute(lambda address: address - window if inward else address + window, op.require("u64"))


@instruction("isspacep")
def is_in_space(op: Decoder) -> Step:
    window = WINDOWS[op.require("global", "shared", "local")]
    return op.compute(lambda address: address >> 56 == window >> 56, "u64")
