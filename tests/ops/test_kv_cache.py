"""Writing an FP8 cache. A plain copy is tested with the other elementwise operators."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import SMS, on
from support.numerics import HALVES, normal
from support.views import Views

from jitcache import ArgumentError, ops

FP8 = torch.float8_e4m3fn


def rounded(values, scale):
    """The bytes that vLLM's kernel writes: a float32 quotient, saturated, and rounded as torch rounds."""
    return (values.float() / scale).clamp(-448, 448).to(FP8).view(torch.uint8)


@on(61, 89)
@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_is_rounded_as_torch_rounds_it(device, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(16, 8, 512)
    scale, caches = torch.tensor(0.37), [device.put(torch.zeros(1, 16, 8, 512, dtype=FP8)) for _ in "kv"]
    given = device.put(every)
    ops.reshape_and_cache_flash(given, given, *caches, device.put(torch.arange(16)), None, device.put(scale))
    for cache, divisor in zip(caches, (1, scale), strict=True):
        written, is_number = cache[0].cpu(), ~every.isnan()
        assert torch.equal(written.view(torch.uint8)[is_number], rounded(every, divisor)[is_number])
        assert torch.equal(written.float().isnan(), every.isnan())


@on(*SMS)
@settings(max_examples=8)
@given(
    st.data(), st.integers(1, 3), st.sampled_from([6, 72, 512]), st.lists(st.integers(-3, 50), max_size=9, unique=True)
)
def test_any_shapes_strides_and_scales(device, data, heads, head_size, slots):
    view = Views(device, data, torch.bfloat16)
    sources = [view(10, heads, head_size) for _ in "kv"]
    caches = [view(3, 16, heads, head_size, dtype=FP8) for _ in "kv"]
    scales = [normal(*data.draw(st.sampled_from([(), (1,), (heads,)])), seed=seed).abs() / 100 for seed in (1, 2)]
    expected = [cache.cpu().view(torch.uint8).clone() for cache in caches]
    for source, cache, scale in zip(sources, expected, scales, strict=True):
        for token, slot in enumerate(slots):
            if 0 <= slot < 48:
                cache[slot // 16, slot % 16] = rounded(source[token].cpu(), scale.reshape(-1, 1))
    ops.reshape_and_cache_flash(
        *sources, *caches, device.put(torch.tensor(slots, dtype=torch.int64)), *map(device.put, scales)
    )
    assert all(map(torch.equal, (cache.cpu().view(torch.uint8) for cache in caches), expected))
    view.assert_only_written(*caches)


@on(80)
@pytest.mark.parametrize(
    ("dtypes", "scale", "message"),
    [
        ((FP8, torch.float16), None, "value_cache must be float8_e4m3fn"),
        ((torch.float16,) * 2, torch.ones(1), "k_scale is only for a float8_e4m3fn cache"),
        ((FP8, FP8), torch.ones(1).half(), "k_scale must be float32"),
        ((FP8, FP8), torch.ones(1, 2), r"k_scale has the shape \(1, 2\), which does not broadcast to \(2,\)"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(device, dtypes, scale, message):
    key = device.put(torch.zeros(1, 2, 8, dtype=torch.float16))
    caches = [device.put(torch.zeros(1, 16, 2, 8, dtype=each)) for each in dtypes]
    with pytest.raises(ArgumentError, match=message):
        ops.reshape_and_cache_flash(
            key, key, *caches, device.put(torch.arange(1)), scale if scale is None else device.put(scale)
        )
