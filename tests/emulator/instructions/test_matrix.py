"""The fragment layouts, proven on Triton's matmuls."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import foreign
from support.devices import on
from support.kernels import per_thread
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


@on(90)
@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_stored_matrices_land_in_the_rows_that_the_lanes_name(device, transposed):
    body = f"""
        __shared__ alignas(16) short s[16][8];
        const unsigned row = __cvta_generic_to_shared(s[t % 16]), pair = 2 * t | 2 * t + 1 << 16;
        asm volatile("stmatrix.sync.aligned.m8n8.x2{transposed}.shared.b16 [%0], {{%1, %2}};"
                     :: "r"(row), "r"(pair), "r"(pair + 0x400040) : "memory");
        __syncwarp();
        out[t] = s[t / 2][t % 8];
    """
    matrices = np.arange(128).reshape(2, 8, 8)
    rows = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(16, 8)
    assert per_thread(device, body, threads=32) == [rows[t // 2, t % 8] for t in range(32)]
