"""`cvt`: between integers and floating-point formats."""

from collections.abc import Callable

import numpy as np

from jitcache.emulator import exact, formats
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.instructions.floating import per_element, relu, saturate
from jitcache.emulator.values import FLOATS, INTEGERS, Values, dtype, join

_FP8_PAIRS = ("e4m3x2", "e5m2x2")
_KINDS = (*INTEGERS, *FLOATS, "tf32", *_FP8_PAIRS)

Conversion = Callable[[Values], Values]


@instruction("cvt")
def convert(op: Decoder) -> Step:
    to, kind = op.require(*_KINDS), op.require(*_KINDS)
    if to in INTEGERS:
        return op.compute(_between_integers(op, to) if kind in INTEGERS else _to_integer(op, to, kind), kind)
    one = _to_float(op, to, kind)
    if to.endswith("x2") and not kind.endswith("x2"):
        return op.compute(lambda high, low: join([one(low), one(high)]), kind, kind)
    return op.compute(per_element(one, kind), "b16" if kind in _FP8_PAIRS else kind)


def _between_integers(op: Decoder, to: str) -> Conversion:
    limits, saturating = np.iinfo(dtype(to)), op.flag("sat")

    def function(a: Values) -> Values:
        if saturating:
            own = np.iinfo(a.dtype)
            a = a.clip(a.dtype.type(max(limits.min, own.min)), a.dtype.type(min(limits.max, own.max)))
        return a.astype(dtype(to))

    return function


def _to_integer(op: Decoder, to: str, kind: str) -> Conversion:
    whole, flush = formats.ROUNDINGS[op.require("rni", "rzi", "rmi", "rpi")[:2]], op.flag("ftz")
    op.flag("sat")  # it always saturates
    target, limits = dtype(to), np.iinfo(dtype(to))
    for_nan = 1 << limits.bits - 1 if kind == "f64" or limits.bits == 64 else 0

    def function(a: Values) -> Values:
        values = whole(formats.of(kind).decode(a, flush))
        result = np.where(values >= limits.max, target.type(limits.max), np.maximum(values, limits.min).astype(target))
        return np.where(np.isnan(values), np.array([for_nan], np.uint64).astype(target), result)

    return function


def _to_float(op: Decoder, to: str, kind: str) -> Conversion:
    form, flush = formats.of(to), op.flag("ftz")
    rounding, to_whole = op.option(*formats.ROUNDINGS) or "rn", op.option("rni", "rzi", "rmi", "rpi")
    stages: list[Conversion] = []
    if kind in INTEGERS:
        stages.append(lambda a: exact.directed(*_widen(a), rounding) if to == "f64" else exact.to_odd(*_widen(a)))
    else:
        stages.append(lambda a: formats.of(kind).decode(a, flush and kind == "f32"))
    if to_whole:
        stages.append(formats.ROUNDINGS[to_whole[:2]])
    if clamp := op.option("sat", "relu"):
        stages.append(saturate if clamp == "sat" else relu)
    if op.flag("satfinite"):
        stages.append(lambda values: values.clip(-form.largest, form.largest))

    def function(values: Values) -> Values:
        for stage in stages:
            values = stage(values)
        return form.encode(values, rounding, flush and to == "f32")

    return function


def _widen(integers: Values) -> exact.Inexact:
    low = integers & 0xFFFFFFFF if integers.itemsize == 8 else integers
    return exact.add((integers - low).astype(np.float64), low.astype(np.float64))
