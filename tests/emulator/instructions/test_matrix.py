"""The fragment layouts, proven on Triton's matmuls."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import foreign
from support.numerics import normal


@triton.jit
def matmul(a, b, c, K: tl.constexpr, B_TRANSPOSED: tl.constexpr):
    rows, columns, depth = tl.arange(0, 64), tl.arange(0, 32), tl.arange(0, 32)
    total = tl.zeros((64, 32), tl.float32)
    for start in range(0, K, 32):
        k = start + depth
        right = columns[None, :] * K + k[:, None] if B_TRANSPOSED else k[:, None] * 32 + columns[None, :]
        total = tl.dot(tl.load(a + rows[:, None] * K + k[None, :]), tl.load(b + right), total)
    tl.store(c + rows[:, None] * 32 + columns[None, :], total)


@pytest.mark.parametrize(
    ("sm", "dtype", "transposed"),
    [
        (80, torch.float16, False),
        (80, torch.bfloat16, True),
        (86, torch.float32, True),
        (89, torch.float8_e4m3fn, True),
    ],
)
def test_a_matmul_compiled_by_triton_gives_numpys_answer(cache, monkeypatch, sm, dtype, transposed):
    a, b = (
        normal(*shape, dtype=torch.bfloat16, seed=seed).to(dtype) for seed, shape in enumerate([(64, 160), (160, 32)])
    )
    tensors = {"a": a, "b": b.T.contiguous() if transposed else b, "c": torch.zeros(64, 32)}
    launch = foreign.run(matmul, sm, tensors, {"K": 160, "B_TRANSPOSED": transposed}, cache, monkeypatch)
    np.testing.assert_allclose(tensors["c"], a.double().numpy() @ b.double().numpy(), atol=1e-4)
    assert all(launch.opcodes[name] for name in ("mma", "ldmatrix", "cp"))
