"""The fragment layouts, proven on Triton's matmuls and on CuTe's atoms."""

import importlib.util

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import ROOT, foreign
from support.devices import Emulated, on
from support.kernels import per_thread
from support.numerics import normal

import jitcache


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
    tolerance = 0.02 if dtype.itemsize == 1 else 1e-4  # Ada truncates its sums of FP8 products
    np.testing.assert_allclose(tensors["c"], a.double().numpy() @ b.double().numpy(), atol=tolerance)
    assert all(launch.opcodes[name] for name in ("mma", "ldmatrix", "cp"))


CUTE_ATOMS = {  # tests/kernels/cute_gemm.cu has Ampere's
    70: ["SM70_8x8x4_F16F16F16F16_TN", *(f"SM70_8x8x4_F32F16F16F32_{layouts}" for layouts in ("TN", "TT", "NT"))],
    75: [f"SM75_16x8x8_F32F16F16F32_TN, {load}" for load in ("SM75_U32x4_LDSM_N", "SM75_U16x8_LDSM_T, LayoutLeft")],
}


@pytest.mark.downloads
@pytest.mark.parametrize("sm", CUTE_ATOMS)
def test_each_of_cutes_atoms_is_exact_on_small_integers(sm, lasting_cache):
    if not importlib.util.find_spec("cutlass_library"):
        pytest.skip("CuTe's headers come from the nvidia-cutlass wheel")
    device, entries = Emulated(sm), [f"warp_gemm<{atom}>" for atom in CUTE_ATOMS[sm]]
    module = jitcache.module(ROOT / "tests/kernels/cute_atoms.cu", entries=entries)
    a, b, c = torch.randint(-8, 9, (3, 16, 16), generator=torch.Generator().manual_seed(0))
    for entry in entries:
        total = device.put(c.to(torch.float32 if "F32" in entry else torch.float16))
        module[entry][1, 32](total, device.put(a.half()), device.put(b.half()))
        assert total.tolist() == (a @ b.T + c).tolist(), entry


@pytest.mark.parametrize(("sm", "kept"), [(89, 2**14 + 32), (120, 2**14 + 33)])
@pytest.mark.parametrize("sign", [1, -1])
def test_only_ada_truncates_a_sum_of_fp8_products_to_13_fraction_bits(lasting_cache, sm, kept, sign):
    """Each result is 32 products of 1 and ±1, plus ±(2^14 + 1.5). Rounding to nearest would give 2^14 + 34."""
    body = f"""
        const unsigned ones = 0x38383838, signed_ones = {"ones" if sign > 0 else "ones | 0x80808080"};
        float d[4];
        asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {{%0, %1, %2, %3}}, {{%4, %4, %4, %4}}, {{%5, %5}}, {{%6, %6, %6, %6}};"
            : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]) : "r"(ones), "r"(signed_ones), "f"({sign} * 16385.5f));
        out[t] = d[t % 4];
    """
    assert per_thread(Emulated(sm), body) == [sign * kept] * 64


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
