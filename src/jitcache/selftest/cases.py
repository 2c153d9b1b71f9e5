"""For each operator, small problems that reach each of its variants, and their float64 answers."""

from collections.abc import Callable

import numpy as np

from jitcache.ops.operator import Operator
from jitcache.selftest.lab import Lab

_WIDTHS = (64, 111, 4096)


def _rmsnorm(operator: Operator, lab: Lab) -> None:
    for width in _WIDTHS:
        (input, x), (weight, w) = lab.normal(5, width), lab.normal(width)
        lab.expect(operator(input, weight), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w)


CASES: dict[str, Callable[[Operator, Lab], None]] = {"rmsnorm": _rmsnorm}
