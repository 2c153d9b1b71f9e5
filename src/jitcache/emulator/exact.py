"""Error-free float64 arithmetic, for the fused and directed roundings that NumPy does not have."""

import numpy as np

from jitcache.emulator.values import Values

Inexact = tuple[Values, Values]  # the nearest float64, and what it leaves out


def add(a: Values, b: Values) -> Inexact:
    total = a + b
    part = total - a
    return total, _finite((a - (total - part)) + (b - part))


def multiply(a: Values, b: Values) -> Inexact:
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    return product, _finite((a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low)


def fused_multiply_add(a: Values, b: Values, c: Values) -> Inexact:
    product, product_error = multiply(a, b)
    total, total_error = add(product, c)
    tail, tail_error = add(total_error, product_error)
    result, error = add(total, to_odd(tail, tail_error))
    return np.where(tail == 0, total, result), error


def divide(a: Values, b: Values) -> Inexact:
    quotient = a / b
    return quotient, _finite(fused_multiply_add(-quotient, b, a)[0] * np.sign(b))


def square_root(a: Values) -> Inexact:
    root = np.sqrt(a)
    return root, _finite(fused_multiply_add(-root, root, a)[0])


def to_odd(value: Values, error: Values) -> Values:
    """Keep the error as a sticky last bit, so that rounding again to a narrower format is right."""
    return _nudged(value, error, (value.view(np.uint64) & np.uint64(1)) == 0)


def directed(value: Values, error: Values, rounding: str) -> Values:
    toward = {"rn": 0, "rp": 1, "rm": -1, "rz": -np.sign(value)}[rounding]
    return _nudged(value, error, np.sign(error) == toward)


def _nudged(value: Values, error: Values, wanted: Values) -> Values:
    return np.where((error != 0) & wanted, np.nextafter(value, np.copysign(np.inf, error)), value)


def _halves(values: Values) -> tuple[Values, Values]:
    fraction, exponent = np.frexp(values)
    high = np.ldexp(np.rint(np.ldexp(fraction, 26)), exponent - 26)
    return high, values - high


def _finite(error: Values) -> Values:
    return np.where(np.isfinite(error), error, 0.0)
