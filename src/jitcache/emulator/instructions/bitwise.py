"""Logic, shifts and bit fields."""

from collections.abc import Callable

import numpy as np

from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.ptx import type_bits
from jitcache.emulator.values import BITS, INTEGERS, SIGNED, Values, cast, dtype, join

_LOGIC: dict[str, Callable[..., Values]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
}


@instruction(*_LOGIC)
def logic(op: Decoder) -> Step:
    return op.compute(_LOGIC[op.opcode], *[op.require("pred", *BITS)] * (len(op.operands) - 1))


@instruction("lop3")
def truth_table(op: Decoder) -> Step:
    def function(a: Values, b: Values, c: Values, table: Values) -> Values:
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if int(table[0]) >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.compute(function, *[op.require("b32")] * 4)


@instruction("shl", "shr")
def shift(op: Decoder) -> Step:
    kind = op.require(*BITS, *INTEGERS)
    function = np.left_shift if op.opcode == "shl" else np.right_shift
    # NumPy, like PTX, shifts everything out when the amount is the width or more.
    return op.compute(lambda a, amount: function(a, np.minimum(amount, 64).astype(a.dtype)), kind, "u32")


@instruction("shf")
def funnel_shift(op: Decoder) -> Step:
    left, within = op.require("l", "r") == "l", _amounts(op)

    def function(low: Values, high: Values, amount: Values) -> Values:
        both, amount = join([low, high]), within(amount)
        return (both << amount >> 32 if left else both >> amount).astype(np.uint32)

    return op.compute(function, *[op.require("b32")] * 3)


def _bits(values: Values) -> Values:
    """One row for each value, its lowest bit first."""
    octets = np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1)
    return np.unpackbits(octets, axis=1, bitorder="little")


def _leading_zeros(values: Values) -> Values:
    return np.where(values == 0, 8 * values.itemsize, _bits(values)[:, ::-1].argmax(axis=1)).astype(np.uint32)


_COUNTS: dict[str, Callable[[Values], Values]] = {
    "popc": lambda a: _bits(a).sum(axis=1, dtype=np.uint32),
    "clz": _leading_zeros,
    "brev": lambda a: np.packbits(_bits(a)[:, ::-1], axis=1, bitorder="little").view(a.dtype)[:, 0],
}


@instruction(*_COUNTS)
def count(op: Decoder) -> Step:
    return op.compute(_COUNTS[op.opcode], op.require("b32", "b64"))


@instruction("bfind")
def find_top_bit(op: Decoder) -> Step:
    kind, as_shift = op.require(*INTEGERS), op.flag("shiftamt")

    def function(a: Values) -> Values:
        zeros = _leading_zeros(np.where(a < 0, ~a, a))
        found = zeros if as_shift else type_bits(kind) - 1 - zeros
        return np.where(zeros == type_bits(kind), np.uint32(0xFFFFFFFF), found)

    return op.compute(function, kind)


def _low_bits(count: Values, like: Values) -> Values:
    return ~(~np.zeros(1, like.dtype) << np.minimum(count & 0xFF, 64).astype(like.dtype))


@instruction("bfe")
def extract_field(op: Decoder) -> Step:
    kind = op.require(*INTEGERS)

    def function(a: Values, start: Values, length: Values) -> Values:
        shifted, mask = a >> np.minimum(start & 0xFF, 64).astype(a.dtype), _low_bits(length, a)
        if kind not in SIGNED:
            return shifted & mask
        top = np.minimum(length & 0xFF, type_bits(kind)).astype(a.dtype) - 1
        negative = (mask != 0) & (shifted >> top & 1 == 1)
        return np.where(negative, shifted | ~mask, shifted & mask)

    return op.compute(function, kind, "u32", "u32")


@instruction("bfi")
def insert_field(op: Decoder) -> Step:
    kind = op.require("b32", "b64")

    def function(field: Values, base: Values, start: Values, length: Values) -> Values:
        start = cast(start & 0xFF, dtype(kind))
        mask = _low_bits(length, base) << start
        return base & ~mask | field << start & mask

    return op.compute(function, kind, kind, "u32", "u32")


def _amounts(op: Decoder) -> Callable[[Values], Values]:
    """How the instruction brings a position or a width into range."""
    clamp = op.require("clamp", "wrap") == "clamp"
    return lambda amount: np.minimum(amount, 32) if clamp else amount & 31


@instruction("bmsk")
def field_mask(op: Decoder) -> Step:
    within = _amounts(op)
    return op.compute(lambda start, length: _low_bits(within(length), start) << within(start), *[op.require("b32")] * 2)


@instruction("szext")
def extend_field(op: Decoder) -> Step:
    within, kind = _amounts(op), op.require("u32", "s32")

    def function(a: Values, length: Values) -> Values:
        unused = (32 - within(length)).astype(a.dtype)
        return np.where(unused == 32, 0, a << unused >> unused)

    return op.compute(function, kind, "u32")


@instruction("prmt")
def permute_bytes(op: Decoder) -> Step:
    def function(a: Values, b: Values, selectors: Values) -> Values:
        both, picked = join([a, b]), []
        for position in range(4):
            selector = selectors >> 4 * position
            byte = (both >> (selector & 7) * 8).astype(np.uint8)
            picked.append(np.where(selector & 8, (byte >> 7) * np.uint8(0xFF), byte))
        return join(picked)

    return op.compute(function, *[op.require("b32")] * 3)
