"""The attention backend, given each mask that vLLM's batches can ask for."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from support.devices import emulate
from support.numerics import normal

from jitcache import UnsupportedDeviceError

TOKENS, HEAD_SIZE = 16, 64


def metadata(**fields):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    from jitcache.compat.vllm.attention import Builder

    ends = torch.tensor([0, TOKENS], dtype=torch.int32)
    table, slots = torch.zeros(1, 1, dtype=torch.int32), torch.arange(TOKENS)
    batch = CommonAttentionMetadata(ends, ends, ends[1:], 1, TOKENS, TOKENS, TOKENS, table, slots)
    return Builder(None, [], None, "cpu").build(0, dataclasses.replace(batch, **fields))


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("causal", [True, False])
def test_a_window_reaches_forward_too_where_attention_is_not_causal(causal, window):
    from jitcache.compat.vllm.attention import Impl

    emulate(70)
    q, k, v = (normal(TOKENS, HEAD_SIZE, dtype=torch.float16, seed=seed) for seed in range(3))
    cache, out = torch.cat([k, v], 1)[None, None], torch.empty_like(q[:, None])
    impl = Impl(1, HEAD_SIZE, HEAD_SIZE**-0.5, 1, None, window, "auto")
    impl.forward(None, q[:, None], None, None, cache, metadata(causal=causal), out)
    distance = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    mask = (distance.abs() < (window or TOKENS)) & (distance >= (0 if causal else -TOKENS))
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
    assert (out[:, 0] - expected).abs().max() < 0.005


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"causal": torch.ones(1)}, "only some requests"), ({"mm_req_doc_ranges": {0: [(2, 5)]}}, "an image's tokens")],
)
def test_a_mask_that_it_lacks_is_refused(fields, message):
    with pytest.raises(UnsupportedDeviceError, match=message):
        metadata(**fields)


def test_an_fp8_cache_is_written_and_read_with_the_layers_scales():
    from jitcache.compat.vllm.attention import Impl

    emulate(70)
    q, k, v = (normal(TOKENS, 1, HEAD_SIZE, dtype=torch.float16, seed=seed) for seed in range(3))
    layer = SimpleNamespace(_k_scale=torch.tensor(0.037), _v_scale=torch.tensor([0.021]))
    cache, out = torch.zeros(1, 1, TOKENS, 2 * HEAD_SIZE, dtype=torch.uint8), torch.empty_like(q)
    impl = Impl(1, HEAD_SIZE, HEAD_SIZE**-0.5, 1, None, None, "fp8")
    impl.do_kv_cache_update(layer, k, v, cache, torch.arange(TOKENS))
    impl.forward(layer, q, None, None, cache, metadata(), out)
    keys, values = (
        (each[:, 0].float() / scale).to(torch.float8_e4m3fn).float() * scale
        for each, scale in ((k, layer._k_scale), (v, layer._v_scale))
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, 0].float(), keys, values, is_causal=True)
    assert (out[:, 0] - expected).abs().max() < 0.005
