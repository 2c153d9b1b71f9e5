import math

import numpy as np
import pytest
import torch
from support.asm import check, run, to_signed
from support.devices import on

# Every bfloat16, and the floats at and beside the ties between them and between halves.
BITS = (np.arange(0, 65536, 7, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 0x1000, 0x3000, 0x8000, 0x8001])).ravel()
FLOATS = BITS.view(np.float32)[~np.isnan(BITS.view(np.float32))]


def bits_of(tensor):
    return tensor.view({1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[tensor.itemsize]).numpy()


@on(90)
@pytest.mark.parametrize(("kind", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_halves_round_and_widen_as_torch_does(device, kind, dtype):
    halves = torch.from_numpy(FLOATS).to(dtype)
    assert run(device, f"cvt.rn.{kind}.f32 %0, %1;", "hr", FLOATS.view("u4")) == bits_of(halves).tolist()
    assert run(device, f"cvt.f32.{kind} %0, %1;", "rh", bits_of(halves)) == bits_of(halves.float()).tolist()
    packed = run(device, f"cvt.rn.{kind}x2.f32 %0, %1, %2;", "rrr", FLOATS.view("u4"), [0] * len(FLOATS))
    assert packed == (bits_of(halves).astype(np.uint32) << 16).tolist()


@on(90)
@pytest.mark.parametrize(("kind", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_fp8_rounds_and_widens_as_torch_does(device, kind, dtype):
    largest = torch.finfo(dtype).max
    small = torch.from_numpy(FLOATS).clamp(-largest, largest).to(dtype)
    packed = run(device, f"cvt.rn.satfinite.{kind}x2.f32 %0, %1, %2;", "hrr", [0] * len(FLOATS), FLOATS.view("u4"))
    assert packed == bits_of(small).tolist()
    assert run(device, f"cvt.rn.f16x2.{kind}x2 %0, %1;", "rh", packed) == bits_of(small.half()).tolist()


@on(90)
@pytest.mark.parametrize(
    ("mode", "function"), [("rni", round), ("rzi", math.trunc), ("rmi", math.floor), ("rpi", math.ceil)]
)
def test_floats_become_integers_in_each_mode_and_saturate(device, mode, function):
    values = np.float32([-1e30, -2.5, -1.5, -0.2, 0.5, 1.5, 2.7, 3e9, 1e30])
    for kind, letter, low, high in (("s32", "r", -(2**31), 2**31 - 1), ("u64", "l", 0, 2**64 - 1)):
        expected = [min(max(function(float(value)), low), high) % (high - low + 1) for value in values]
        assert run(device, f"cvt.{mode}.{kind}.f32 %0, %1;", letter + "r", values.view("u4")) == expected
    whole = np.uint32(run(device, f"cvt.{mode}.f32.f32 %0, %1;", "rr", values.view("u4"))).view("f4")
    assert whole.tolist() == [function(float(value)) for value in values]


@on(90)
@pytest.mark.parametrize(
    ("name", "registers", "reference"),
    [
        ("s64.s32", "lr", lambda a: to_signed(a, 32)),
        ("u64.u32", "lr", lambda a: a),
        ("u16.u64", "hl", lambda a: a),
        ("s32.s8", "rr", lambda a: to_signed(a, 8)),
        ("sat.u8.s32", "rr", lambda a: min(max(to_signed(a, 32), 0), 255)),
        ("sat.s32.u64", "rl", lambda a: min(a, 2**31 - 1)),
        ("rn.f32.s32", "rr", lambda a: int(np.float32(to_signed(a, 32)).view("u4"))),
        ("rn.f64.u64", "ll", lambda a: int(np.float64(float(a)).view("u8"))),
        ("rz.f32.u64", "rl", lambda a: int(np.float32(a >> (n := max(a.bit_length() - 24, 0)) << n).view("u4"))),
    ],
)
def test_integers_convert_as_in_python(device, name, registers, reference):
    check(device, f"cvt.{name} %0, %1;", registers, reference)


@on(90)
def test_tf32_rounds_ties_away_from_zero(device):
    assert run(device, "cvt.rna.tf32.f32 %0, %1;", "rr", [0x3F801000, 0xBF800FFF]) == [0x3F802000, 0xBF800000]
