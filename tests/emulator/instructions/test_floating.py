"""Rounded operations against exact fractions."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.asm import run
from support.devices import on

FORMATS = {
    "f16": ("h", torch.float16),
    "bf16": ("h", torch.bfloat16),
    "f32": ("r", torch.float32),
    "f64": ("l", torch.float64),
}
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "rcp": lambda a: 1 / a,
}
ROUND = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def apply(device, name, *operands):
    letter, dtype = FORMATS[name.split(".")[-1]]
    bits = [
        torch.as_tensor(each, dtype=torch.float64).to(dtype).view(INTEGERS[dtype.itemsize]).tolist()
        for each in operands
    ]
    text = f"{name} {', '.join(f'%{index}' for index in range(len(operands) + 1))};"
    result = np.array(run(device, text, letter * (len(operands) + 1), *bits), np.uint64).astype(f"i{dtype.itemsize}")
    return torch.from_numpy(result).view(dtype).double().tolist()


def rounded(value, dtype, mode):
    limits = torch.finfo(dtype)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = max(Fraction(2) ** exponent, Fraction(limits.smallest_normal)) * Fraction(limits.eps)
    return float(ROUND[mode](value / step) * step)


NAMES = [f"{op}.{mode}.{kind}" for op in EXACT for mode in ROUND for kind in ("f32", "f64")]
NAMES += [f"{op}.rn.{kind}" for op in ("add", "sub", "mul", "fma") for kind in ("f16", "bf16")]


@on(90)
@pytest.mark.parametrize("name", NAMES)
def test_an_operation_is_rounded_once_in_its_mode(device, name):
    opcode, mode, kind = name.split(".")
    dtype, count = FORMATS[kind][1], {"fma": 3, "rcp": 1}.get(opcode, 2)
    random = np.random.default_rng(0)
    operands = torch.tensor(random.standard_normal((count, 200)) * 2.0 ** random.integers(-6, 5, (count, 200))).to(
        dtype
    )
    if opcode == "fma":  # cancellation shows whether the product was rounded
        operands[2, :100] = -operands[0, :100] * operands[1, :100]
    rows = operands.double().T.tolist()
    assert apply(device, name, *operands.double()) == [
        rounded(EXACT[opcode](*map(Fraction, row)), dtype, mode) for row in rows
    ]


@on(90)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("sqrt.rn.f32", np.sqrt),
        ("sqrt.rz.f64", np.sqrt),
        ("rsqrt.approx.f32", lambda x: x**-0.5),
        ("rcp.approx.ftz.f32", np.reciprocal),
        ("ex2.approx.ftz.f32", np.exp2),
        ("lg2.approx.f32", np.log2),
        ("sin.approx.f32", np.sin),
        ("cos.approx.f32", np.cos),
        ("tanh.approx.f32", np.tanh),
    ],
)
def test_a_function_is_close(device, name, function):
    x = np.arange(1, 97) / 32
    np.testing.assert_allclose(apply(device, name, x), function(x), rtol=1e-3 if "tanh" in name else 1e-6, atol=1e-6)


@on(90)
@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("min.f32", ([math.nan, 0.0, 2], [1, -0.0, 3]), [1.0, -0.0, 2.0]),
        ("max.f64", ([math.nan, -0.0, 2], [1, 0.0, 3]), [1.0, 0.0, 3.0]),
        ("max.NaN.f32", ([math.nan], [1]), [math.nan]),
        ("neg.f16", ([0.0, -2],), [-0.0, 2.0]),
        ("abs.bf16", ([-0.0, -2],), [0.0, 2.0]),
        ("copysign.f32", ([-1, 1], [5, -5]), [-5.0, 5.0]),
        ("add.sat.f32", ([0.25, 2, -1, math.nan], [0.25, 0, 0, 0]), [0.5, 1.0, 0.0, 0.0]),
        ("mul.ftz.f32", ([2.0**-130, -(2.0**-100)], [2.0**20, 2.0**-30]), [0.0, -0.0]),
        ("mul.f32", ([2.0**-130], [2.0**20]), [2.0**-110]),
        ("mul.rz.f32", ([2.0**100], [2.0**100]), [float(np.finfo("f4").max)]),
        ("add.f16", ([65504], [16]), [math.inf]),
        ("fma.rn.relu.f16", ([1, 1], [-2, 2], [1, 1]), [0.0, 3.0]),
    ],
)
def test_edge_cases(device, name, operands, expected):
    assert repr(apply(device, name, *operands)) == repr(expected)


@on(90)
def test_a_packed_operation_works_on_each_half(device):
    a, b = np.array([1.5, -2], np.float16), np.array([4, 0.25], np.float16)
    assert run(device, "mul.f16x2 %0, %1, %2;", "rrr", a.view("u4"), b.view("u4")) == (a * b).view("u4").tolist()


@on(90)
@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ((0x3F800800, 0x3F800800, 0x17800000), 0x3F801001),  # just above a tie
        ((0x3F800800, 0x3F800800, 0x97800000), 0x3F801000),  # just below it
        ((0x3F800800, 0x3F800800, 0), 0x3F801000),  # on it
        ((0x1A000001, 0x19FFFFFE, 0x00400001), 0x00400001),  # just below a tie between subnormals
    ],
)
def test_a_fused_multiply_add_rounds_once(device, operands, expected):
    assert run(device, "fma.rn.f32 %0, %1, %2, %3;", "rrrr", *[[each, 0] for each in operands]) == [expected, 0]


@pytest.mark.parametrize("device", [100], indirect=True)
def test_pairs_of_float32(device):
    a, b = np.array([1.5, -2, 3, 0.25], "f4"), np.array([4, 8, -1, 2], "f4")
    assert (
        run(device, "fma.rn.f32x2 %0, %1, %2, %1;", "lll", a.view("u8"), b.view("u8"))
        == (a * b + a).view("u8").tolist()
    )


@pytest.mark.parametrize("device", [100], indirect=True)
def test_16_bit_operands_in_float32_arithmetic(device):
    a, c = np.array([1.5, -2], "f2"), np.array([1e-4, 8], "f4")
    assert run(device, "sub.rn.f32.f16 %0, %1, %2;", "rhr", a.view("u2"), c.view("u4")) == (a - c).view("u4").tolist()
    fused = run(device, "fma.rn.f32.f16 %0, %1, %1, %2;", "rhr", a.view("u2"), c.view("u4"))
    assert fused == (a * a + c).view("u4").tolist()
