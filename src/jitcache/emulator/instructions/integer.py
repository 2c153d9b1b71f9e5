"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.ptx import Register, type_bits
from jitcache.emulator.values import INTEGERS, Values, cast, dtype, split

_CARRY = Register("carry", 1)


def _divide(a: Values, b: Values) -> Values:
    """Toward zero, where NumPy floors."""
    return (a - np.fmod(a, b)) // b


_SIMPLE: dict[str, Callable[..., Values]] = {
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
}


@instruction(*_SIMPLE, types=INTEGERS)
def simple(op: Decoder) -> Step:
    return op.compute(_SIMPLE[op.opcode], *[op.require(*INTEGERS)] * (len(op.operands) - 1))


@instruction("add", "sub", "addc", "subc", types=INTEGERS)
def add(op: Decoder) -> Step:
    kind = op.require(*INTEGERS)
    function = np.subtract if op.opcode.startswith("sub") else np.add
    if kind == "s32" and op.flag("sat"):
        limits = np.iinfo(np.int32)
        return op.compute(
            lambda a, b: function(a, b, dtype=np.int64).clip(limits.min, limits.max).astype(np.int32),
            kind,
            kind,
        )
    if "cc" in op.modifiers or op.opcode.endswith("c"):
        return _with_carry(op, kind, lambda a, b: (a, b), function is np.subtract)
    return op.compute(function, kind, kind)


@instruction("mul", "mad", "madc", types=INTEGERS)
def multiply(op: Decoder) -> Step:
    kind, part = op.require(*INTEGERS), op.require("lo", "hi", "wide")
    result = f"{kind[0]}{2 * type_bits(kind)}" if part == "wide" else kind

    def product(a: Values, b: Values) -> Values:
        return _high_half(a, b) if part == "hi" else np.multiply(a, b, dtype=dtype(result))

    if op.opcode == "mul":
        return op.compute(product, kind, kind)
    if "cc" in op.modifiers or op.opcode == "madc":
        return _with_carry(op, kind, lambda a, b, c: (product(a, b), c), subtract=False)
    return op.compute(lambda a, b, c: product(a, b) + c, kind, kind, result)


@instruction("mul24", "mad24", types=("u32", "s32"))
def multiply_24_bits(op: Decoder) -> Step:
    kind, shift = op.require("u32", "s32"), 16 * (op.require("lo", "hi") == "hi")

    def function(a: Values, b: Values, c: Values | int = 0) -> Values:
        product: Values = np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64)
        return (product >> shift).astype(a.dtype) + c

    return op.compute(function, *[kind] * (len(op.operands) - 1))


@instruction("dp4a", "dp2a")
def dot_product(op: Decoder) -> Step:
    """`dp2a` multiplies two halves by the lower or the upper two bytes."""
    count = 4 if op.opcode == "dp4a" else 2
    first = 2 * (count == 2 and op.require("lo", "hi") == "hi")
    kinds = [f"{op.require('u32', 's32')[0]}{bits}" for bits in (32 // count, 8)]

    def function(a: Values, b: Values, c: Values) -> Values:
        for x, y in zip(split(a, count), split(b, 4)[first : first + count], strict=True):
            c = c + np.multiply(cast(x, dtype(kinds[0])), cast(y, dtype(kinds[1])), dtype=np.int32)
        return c

    return op.compute(function, "b32", "b32", "s32")


def _high_half(a: Values, b: Values) -> Values:
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> 8 * a.itemsize).astype(a.dtype)
    (a_low, a_high), (b_low, b_high) = ([half.astype(np.uint64) for half in split(x, 2)] for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high: Values = (a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - np.where(a < 0, b, 0) - np.where(b < 0, a, 0) if a.dtype.kind == "i" else high


def _with_carry(op: Decoder, kind: str, terms: Callable[..., tuple[Values, Values]], subtract: bool) -> Step:
    """The extended-precision forms: `.cc` sets the carry, and an opcode that ends in `c` takes it in.

    The flag is the adder's carry-out, and a - b is a + ~b + 1. So after a subtraction it is set if there was no
    borrow, which shows when a chain mixes additions with subtractions.
    """
    if type_bits(kind) < 32:
        raise UnsupportedError(f"a carry on .{kind}")
    sets, takes = op.flag("cc"), op.opcode.endswith("c")
    write, readers = op.writer(op.operands[0]), [op.reader(operand, kind) for operand in op.operands[1:]]
    unsigned, neutral = dtype(f"u{type_bits(kind)}"), np.array([subtract])

    def step(batch: Batch) -> None:
        a, b = (cast(term, unsigned) for term in terms(*[read(batch) for read in readers]))
        carry = batch.frame.registers.get(_CARRY, neutral) if takes else neutral
        partial = a + (~b if subtract else b)
        result = partial + carry
        write(batch, result)
        if sets:
            batch.assign(_CARRY, (partial < a) | (result < partial))

    return step
