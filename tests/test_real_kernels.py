"""Kernels of the kinds that libraries ship, through the public interface, against NumPy."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from support.devices import Emulated, on
from support.numerics import normal

import jitcache

KERNELS = Path(__file__).parent / "kernels"


def needs(device, sm):
    if device.sm < sm:
        pytest.skip(f"this kernel needs sm_{sm}")


def cute_gemm(device, atom, inputs, output, a, b, dtype):
    if not importlib.util.find_spec("cutlass_library"):
        pytest.skip("CuTe's headers come from the nvidia-cutlass wheel")
    needs(device, 80)
    (m, k), n = a.shape, len(b)
    c = device.put(torch.zeros(m, n, dtype=dtype))
    kernel = jitcache.get(KERNELS / "cute_gemm.cu", entry=f"cute_gemm<{atom}, {inputs}, {output}>")
    kernel[(m // 64, n // 32), 128](c, device.put(a), device.put(b), m, n, k)
    return c.cpu().double().numpy()


@pytest.mark.downloads
@on(80)
def test_a_cute_gemm_on_tensor_cores(device):
    a, b = normal(128, 96, dtype=torch.float16, seed=1), normal(96, 96, dtype=torch.float16, seed=2)
    c = cute_gemm(device, "SM80_16x8x16_F32F16F16F32_TN", "half_t", "float", a, b, torch.float32)
    np.testing.assert_allclose(c, a.double().numpy() @ b.double().numpy().T, atol=1e-3)


@pytest.mark.downloads
@on(80)
@pytest.mark.parametrize(
    ("atom", "inputs", "output", "dtypes", "bound"),
    [
        ("SM80_16x8x16_F16F16F16F16_TN", "half_t", "half_t", (torch.float16, torch.float16), 4),
        ("SM80_16x8x32_S32S8S8S32_TN", "int8_t", "int", (torch.int8, torch.int32), 127),
    ],
    ids=["f16", "int8"],
)
def test_a_cute_gemm_with_other_accumulators_is_exact_on_small_integers(device, atom, inputs, output, dtypes, bound):
    a, b = torch.randint(-bound, bound + 1, (2, 64, 64), generator=torch.Generator().manual_seed(0))
    c = cute_gemm(device, atom, inputs, output, a.to(dtypes[0]), b.to(dtypes[0]), dtypes[1])
    np.testing.assert_array_equal(c, a.numpy() @ b.numpy().T)


@on(70, 120)
def test_a_wmma_gemm(device):
    needs(device, 70)
    a, b = normal(64, 128, dtype=torch.float16, seed=1), normal(128, 96, dtype=torch.float16, seed=2)
    c = device.put(torch.zeros(64, 96))
    jitcache.get(KERNELS / "wmma_gemm.cu")[(2, 3), 128](c, device.put(a), device.put(b), 96, 128)
    np.testing.assert_allclose(c.cpu(), a.double().numpy() @ b.double().numpy(), atol=1e-3)


@on(61, 90)
def test_a_convolution_with_constant_taps(device):
    module, image = jitcache.module(KERNELS / "separable_convolution.cu"), normal(37, 50, dtype=torch.float32)
    source, between, result = (device.put(image) for _ in range(3))
    for taps in np.random.default_rng(0).normal(size=(2, 7)).astype(np.float32):
        module.write("fir::taps", taps)
        module["rows"][15, 128](between, source, *image.shape)
        module["columns"][15, 128](result, between, *image.shape)
        expected = image.double().numpy()
        for axis in (1, 0):
            expected = np.apply_along_axis(np.convolve, axis, expected, taps, "same")
        np.testing.assert_allclose(result.cpu(), expected, atol=1e-4)


def standardize(device, kernel):
    values = 3 * normal(20_001, dtype=torch.float32) + 5
    blocks = jitcache.device().multiprocessors * kernel.occupancy(256)
    x, partials = device.put(values), device.put(torch.zeros(blocks))
    kernel[blocks, 256](x, partials, len(x))
    exact = values.double().numpy()
    np.testing.assert_allclose(x.cpu(), (exact - exact.mean()) / exact.std(), atol=1e-4)


@on(61, 90)
def test_a_grid_wide_reduction(device):
    standardize(device, jitcache.get(KERNELS / "standardize.cu"))


@pytest.mark.parametrize("missing", ["the partial sums are written", "they are read"])
def test_a_missing_grid_sync_is_a_race(missing):
    text = (KERNELS / "standardize.cu").read_text().replace(f"grid.sync();  // {missing}", "//")
    with pytest.raises(jitcache.LaunchError, match="race between blocks"):
        standardize(Emulated(90), jitcache.from_source(text))
