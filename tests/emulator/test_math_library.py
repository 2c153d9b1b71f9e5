"""NVIDIA's math library is long PTX that we did not write, so it tests many instructions at once."""

import pytest
import torch
from support.devices import on

import jitcache

SPECIAL = torch.special
FUNCTIONS = {
    **{
        name: getattr(torch, name)
        for name in [
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log10",
            "log1p",
            "sqrt",
            "rsqrt",
            "sin",
            "cos",
            "tan",
            "atan",
            "sinh",
            "cosh",
            "tanh",
            "asinh",
            "erf",
            "erfc",
            "lgamma",
            "floor",
            "ceil",
            "trunc",
        ]
    },
    "rint": torch.round,
    "cbrt": lambda x: x ** (1 / 3),
    "asin(x / 9)": lambda x: torch.asin(x / 9),
    "pow(x, T(2.5))": lambda x: x**2.5,
    "atan2(x, T(-2))": lambda x: torch.atan2(x, torch.tensor(-2.0)),
    "fmod(x, T(0.75))": lambda x: torch.fmod(x, 0.75),
    "hypot(x, T(3))": lambda x: (x * x + 9).sqrt(),
    "sin(x * T(1ll << 40))": lambda x: torch.sin(x * 2.0**40),
    "normcdf": SPECIAL.ndtr,
}


@on(61, 120)
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("float", torch.float32, 2e-6), ("double", torch.float64, 4e-15)]
)
def test_the_math_library_agrees_with_torch(device, kind, dtype, tolerance):
    calls = [name if "(" in name else f"{name}(x)" for name in FUNCTIONS]
    statements = "".join(f"out[{row} * 128 + threadIdx.x] = {call};" for row, call in enumerate(calls))
    text = f"using T = {kind}; __global__ void k(T* out, const T* in) {{ T x = in[threadIdx.x]; {statements} }}"
    x = torch.linspace(0.01, 8, 128, dtype=dtype)
    out = device.put(torch.zeros(len(calls), 128, dtype=dtype))
    jitcache.from_source(text)[1, 128](out, device.put(x))
    for row, (name, function) in zip(out.cpu(), FUNCTIONS.items(), strict=True):
        torch.testing.assert_close(row.double(), function(x.double()), rtol=tolerance, atol=tolerance / 4, msg=name)
