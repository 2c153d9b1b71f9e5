"""Comparisons and selections."""

from collections.abc import Callable

import numpy as np

from jitcache.emulator import formats
from jitcache.emulator.batch import Batch
from jitcache.emulator.decoder import Decoder, Step, instruction
from jitcache.emulator.values import FLOATS, SCALARS, Values, dtype, join, split

Test = Callable[[Values, Values], Values]

_ORDERED: dict[str, Test] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
# Each of these is also true of a NaN, which makes it the negation of an ordered test.
_UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_COMBINE: dict[str, Test] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(op: Decoder, kind: str) -> Callable[[Batch], list[Values]]:
    """Two predicates: a packed type's two halves, or else the test and its negation."""
    name = op.require(*_ORDERED, *_UNSIGNED, *_UNORDERED)
    ordered = _ORDERED[_UNSIGNED.get(name) or _UNORDERED.get(name) or name]
    flush, combine = op.flag("ftz"), op.option(*_COMBINE)
    read_a, read_b = (op.reader(operand, kind) for operand in op.operands[1:3])
    read_c = op.reader(op.operands[3], "pred") if combine else None

    def test(a: Values, b: Values) -> Values:
        if kind in FLOATS:
            a, b = (formats.of(kind).decode(each, flush) for each in (a, b))
        return ~ordered(a, b) if name in _UNORDERED else ordered(a, b)

    def results(batch: Batch) -> list[Values]:
        a, b = read_a(batch), read_b(batch)
        both = list(map(test, split(a, 2), split(b, 2))) if kind.endswith("x2") else [held := test(a, b), ~held]
        return [_COMBINE[combine](each, read_c(batch)) for each in both] if combine and read_c else both

    return results


@instruction("setp")
def set_predicate(op: Decoder) -> Step:
    results, writers = _comparison(op, op.require(*SCALARS)), op.pair(op.operands[0])

    def step(batch: Batch) -> None:
        for write, result in zip(writers, results(batch), strict=True):
            write(batch, result)

    return step


@instruction("set")
def set_value(op: Decoder) -> Step:
    to, kind = op.require(*SCALARS), op.require(*SCALARS)
    results, write, packed = _comparison(op, kind), op.writer(op.operands[0]), kind.endswith("x2")
    true = formats.of(to).encode(np.ones(1)) if to in FLOATS else ~np.zeros(1, dtype("u16" if packed else to))

    def step(batch: Batch) -> None:
        values = [result * true for result in results(batch)]
        write(batch, join(values) if packed else values[0])

    return step


@instruction("selp")
def select(op: Decoder) -> Step:
    kind = op.require(*SCALARS)
    return op.compute(lambda a, b, condition: np.asarray(np.where(condition, a, b)), kind, kind, "pred")


@instruction("testp")
def classify(op: Decoder) -> Step:
    form = formats.of(op.require("f32", "f64"))
    smallest = 2.0**form.min_exponent
    tests: dict[str, Callable[[Values], Values]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= smallest) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < smallest) & (a != 0),
    }
    test = tests[op.require(*tests)]
    return op.compute(lambda a: test(form.decode(a)), form.name)
