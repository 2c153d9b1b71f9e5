"""Random inputs, and comparisons against float64."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def exact(tensor):
    return tensor.cpu().double()


def assert_within_an_ulp(actual, expected):
    """For float32, within 1e-5 of the reference instead."""
    assert actual.shape == expected.shape
    limits = torch.finfo(actual.dtype)
    magnitude = expected.abs().clamp(min=limits.smallest_normal)
    bound = 1e-5 * magnitude if actual.dtype == torch.float32 else limits.eps * magnitude.log2().floor().exp2()
    error = (exact(actual) - expected).abs() / bound
    assert bool((error <= 1).all()), f"the worst error is {error.max():.3g} times the bound"


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), **tolerances)
