import itertools
import math
import operator

import numpy as np
import pytest
from support.asm import as_predicate, check, run
from support.devices import on

TESTS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
VALUES = np.array([-math.inf, -1, -0.0, 0, 1e-40, 1, math.nan], np.float32)


@on(90)
@pytest.mark.parametrize("kind", ["s32", "u32"])
@pytest.mark.parametrize("name", TESTS)
def test_integers_compare_by_their_sign(device, name, kind):
    check(device, as_predicate(f"setp.{name}.{kind} p, %1, %2;"), "rrr", TESTS[name], signed=kind == "s32")


@on(90)
@pytest.mark.parametrize("name", [*TESTS, *(name + "u" for name in TESTS), "num", "nan"])
def test_a_nan_satisfies_only_the_unordered_tests(device, name):
    a, b = np.array(list(itertools.product(VALUES, VALUES))).T.copy()
    unordered = np.isnan(a) | np.isnan(b)
    ordered = TESTS[name[:2]](a, b) if name[:2] in TESTS else name == "num"
    expected = np.where(unordered, name.endswith(("u", "nan")), ordered)
    assert (
        run(device, as_predicate(f"setp.{name}.f32 p, %1, %2;"), "rrr", a.view("u4"), b.view("u4")) == expected.tolist()
    )


@on(90)
@pytest.mark.parametrize(
    ("text", "reference"),
    [
        (as_predicate(".reg .pred q; setp.lo.u32 q|p, %1, %2;"), lambda a, b: a >= b),
        (
            as_predicate(".reg .pred q; setp.eq.u32 q, %1, 0; setp.hi.or.u32 p, %1, %2, !q;"),
            lambda a, b: a > b or a != 0,
        ),
        (
            as_predicate(".reg .pred q; setp.eq.u32 q, %1, 0; setp.eq.u32 p, %2, 0; xor.pred p, p, q;"),
            lambda a, b: (a == 0) ^ (b == 0),
        ),
        ("set.lt.u32.u32 %0, %1, %2;", lambda a, b: -(a < b)),
        ("set.lt.f32.u32 %0, %1, %2;", lambda a, b: 0x3F800000 * (a < b)),
    ],
)
def test_results_can_be_negated_combined_and_made_into_values(device, text, reference):
    check(device, text, "rrr", reference)


@on(90)
def test_packed_halves_compare_apart(device):
    a, b = np.array([1, 3], np.float16).view("u4"), np.array([2, 2], np.float16).view("u4")
    assert run(device, "set.lt.f16x2.f16x2 %0, %1, %2;", "rrr", a, b) == [0x3C00]
    assert run(device, "set.gt.u32.f16x2 %0, %1, %2;", "rrr", a, b) == [0xFFFF0000]


@on(90)
@pytest.mark.parametrize(
    ("name", "expected"), [("finite", "0111110"), ("notanumber", "0000001"), ("subnormal", "0000100")]
)
def test_testp_classifies(device, name, expected):
    assert run(device, as_predicate(f"testp.{name}.f32 p, %1;"), "rr", VALUES.view("u4")) == list(map(int, expected))
