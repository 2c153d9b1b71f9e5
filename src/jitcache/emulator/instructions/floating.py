"""Floating-point arithmetic, in every width and packed in pairs.

The `.approx` forms give the correctly rounded result, where hardware may be an ulp or two away.
"""

from collections.abc import Callable

import numpy as np

from jitcache.emulator import exact, formats
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.values import FLOATS, Values, join, split

# Each as NumPy computes it, and with the error of that.
_ROUNDED: dict[str, tuple[Callable[..., Values], Callable[..., exact.Inexact]]] = {
    "add": (np.add, exact.add),
    "sub": (np.subtract, lambda a, b: exact.add(a, -b)),
    "mul": (np.multiply, exact.multiply),
    "fma": (lambda a, b, c: a * b + c, exact.fused_multiply_add),
    "mad": (lambda a, b, c: a * b + c, exact.fused_multiply_add),
    "div": (np.divide, exact.divide),
    "rcp": (np.reciprocal, lambda a: exact.divide(np.ones(1), a)),
    "sqrt": (np.sqrt, exact.square_root),
}
_APPROXIMATE: dict[str, Callable[[Values], Values]] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def per_element(function: Callable[..., Values], kind: str) -> Callable[..., Values]:
    """Apply a function of bits to both halves of a packed type."""
    if not kind.endswith("x2"):
        return function
    return lambda *packed: join([function(*half) for half in zip(*(split(p, 2) for p in packed), strict=True)])


def saturate(values: Values) -> Values:
    return np.where(values > 0, np.minimum(values, 1.0), 0.0)


def relu(values: Values) -> Values:
    return np.where(values <= 0, 0.0, values)


def _on_values(op: Decoder, kind: str, function: Callable[..., Values], rounding: str = "rn") -> Step:
    form, flush = formats.of(kind), op.flag("ftz")
    clamp = {"sat": saturate, "relu": relu, None: np.asarray}[op.option("sat", "relu")]

    def on_bits(*operands: Values) -> Values:
        return form.encode(clamp(function(*[form.decode(each, flush) for each in operands])), rounding, flush)  # type: ignore[operator]

    return op.compute(per_element(on_bits, kind), *[kind] * (len(op.operands) - 1))


@instruction(*_ROUNDED, types=FLOATS)
def arithmetic(op: Decoder) -> Step:
    kind, rounding = op.require(*FLOATS), op.option("rn", "rz", "rm", "rp") or "rn"
    op.option("approx", "full")
    plain, with_error = _ROUNDED[op.opcode]
    fused = op.opcode in ("fma", "mad")
    quick = _fma_f32 if fused else plain
    if kind == "f32" and rounding == "rn" and (narrow := op.option("f16", "bf16")):
        return _mixed_precision(op, narrow, quick)
    if kind == "f32" and rounding == "rn" and not op.modifiers:  # by far the commonest, so kept quick
        kinds = [kind] * (len(op.operands) - 1)
        return op.compute(lambda *operands: quick(*[each.view(np.float32) for each in operands]), *kinds)
    if rounding == "rn" and not fused:
        return _on_values(op, kind, plain)
    if kind == "f64":
        return _on_values(op, kind, lambda *operands: exact.directed(*with_error(*operands), rounding))
    return _on_values(op, kind, lambda *operands: exact.to_odd(*with_error(*operands)), rounding)


def _mixed_precision(op: Decoder, narrow: str, function: Callable[..., Values]) -> Step:
    """From sm_100, all operands but the last may have 16 bits."""

    def widened(*operands: Values) -> Values:
        *first, last = operands
        return function(*[formats.of(narrow).decode(each).astype(np.float32) for each in first], last.view(np.float32))

    return op.compute(widened, *[narrow] * (len(op.operands) - 2), "f32")


def _fma_f32(a: Values, b: Values, c: Values) -> Values:
    """In float64 the product is exact. Rounding the sum twice is wrong only if it first lands on a float's tie."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    result = total.astype(np.float32)
    short = total.view(np.uint64).astype(np.uint32) << 4 == 0  # it has at most one bit more than a float
    if short.any() and len(lanes := np.flatnonzero(short & (total != result))):
        terms = [np.broadcast_to(each, total.shape)[lanes].astype(np.float64) for each in (product, c)]
        result[lanes] = exact.to_odd(*exact.add(*terms))
    return result


@instruction(*_APPROXIMATE, types=FLOATS)
def approximate(op: Decoder) -> Step:
    op.require("approx")
    return _on_values(op, op.require(*FLOATS), _APPROXIMATE[op.opcode])


@instruction("neg", "abs", "copysign", types=FLOATS)
def sign(op: Decoder) -> Step:
    functions: dict[str, Callable[..., Values]] = {
        "neg": np.negative,
        "abs": np.abs,
        "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    }
    return _on_values(op, op.require(*FLOATS), functions[op.opcode])


@instruction("min", "max", types=FLOATS)
def extreme(op: Decoder) -> Step:
    keeps_nan, is_min = op.flag("NaN"), op.opcode == "min"
    choose = (np.minimum if is_min else np.maximum) if keeps_nan else (np.fmin if is_min else np.fmax)

    def function(best: Values, *others: Values) -> Values:
        for other in others:  # -0 is less than +0
            best = np.where(best == other, np.where(np.signbit(best) == is_min, best, other), choose(best, other))
        return best

    return _on_values(op, op.require(*FLOATS), function)
