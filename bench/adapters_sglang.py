"""A decode step as SGLang makes it without CUDA graphs. See adapters.py."""

import types

import adapters
import torch
from adapters import HEAD_SIZE, HEADS, HIDDEN, KV_HEADS, MIDDLE, PAGE_SIZE, PAGES, TOKENS, empty

import jitcache
from jitcache import ops
from jitcache.aot.quantization import Integer
from jitcache.compat.catalog.sglang import SGLANG, SGLANG_ELEMENTWISE
from jitcache.compat.layers.attention import Batch
from jitcache.compat.layers.experts import Experts
from jitcache.compat.takeover import Gpu, Takeover

EXPERTS, TOP_K, EXPERT_WIDTH, GROUP_SIZE = 8, 2, 768, 128


def elementwise() -> adapters.Pair:
    from sgl_kernel import fused_add_rmsnorm
    from sglang.kernels.ops.activation.activation import silu_and_mul
    from sglang.kernels.ops.attention.rope import apply_rope_with_cos_sin_cache_inplace as apply_rope

    x, residual, weight = empty(TOKENS, HIDDEN), empty(TOKENS, HIDDEN), empty(HIDDEN)
    gate_up, gated = empty(TOKENS, 2 * MIDDLE), empty(TOKENS, MIDDLE)
    q, k = empty(TOKENS, HEADS, HEAD_SIZE), empty(TOKENS, KV_HEADS, HEAD_SIZE)
    positions, angles = empty(TOKENS, dtype=torch.int64), empty(64, HEAD_SIZE, dtype=torch.float32)

    def adapted():
        fused_add_rmsnorm(x, residual, weight, 1e-6)
        apply_rope(positions=positions, q=q, k=k, cos_sin_cache=angles, is_neox=True, fused_args=None)
        fused_add_rmsnorm(x, residual, weight, 1e-6)
        silu_and_mul(gate_up, gated)

    def bare():
        ops.fused_add_rmsnorm(x, residual, weight, 1e-6)
        ops.rotary_embedding(positions, q, k, HEAD_SIZE, angles, True)
        ops.fused_add_rmsnorm(x, residual, weight, 1e-6)
        ops.silu_and_mul(gate_up, gated)

    return adapted, bare


def attention() -> adapters.Pair:
    """The metadata is left out, since it is made once for all the layers of a step."""
    from sglang.srt.layers.radix_attention import RadixAttention

    from jitcache.compat.sglang.attention import Backend

    q, key, value = empty(TOKENS, HIDDEN), empty(TOKENS, KV_HEADS, HEAD_SIZE), empty(TOKENS, KV_HEADS, HEAD_SIZE)
    pool = empty(PAGES * PAGE_SIZE, KV_HEADS, HEAD_SIZE), empty(PAGES * PAGE_SIZE, KV_HEADS, HEAD_SIZE)
    query, keys, values = q.unflatten(1, (HEADS, -1)), *(each.unflatten(0, (PAGES, -1)) for each in pool)
    starts, lengths = empty(TOKENS + 1, dtype=torch.int32), empty(TOKENS, dtype=torch.int32)
    table, slots = empty(TOKENS, PAGES, dtype=torch.int32), empty(TOKENS, dtype=torch.int64)
    layer, step = (
        RadixAttention(HEADS, HEAD_SIZE, HEAD_SIZE**-0.5, KV_HEADS, 0),
        types.SimpleNamespace(out_cache_loc=slots),
    )
    backend = Backend(
        types.SimpleNamespace(get_kv_buffer=lambda index: pool, dtype=q.dtype), None, PAGE_SIZE, PAGES * PAGE_SIZE
    )
    backend.forward_metadata = Batch(TOKENS, 1, starts, PAGES * PAGE_SIZE, lengths, table, None, True)

    def bare():
        ops.reshape_and_cache_flash(key, value, keys, values, slots)
        ops.flash_attn_varlen_func(
            query, keys, values, 1, starts, PAGES * PAGE_SIZE, None, lengths, causal=True, block_table=table
        )

    return lambda: backend.forward_decode(q, key, value, layer, step, save_kv_cache=True), bare


def linear() -> adapters.Pair:
    from jitcache.compat.sglang.quantization import JitcacheLinearMethod

    groups, x = HIDDEN // GROUP_SIZE, empty(TOKENS, HIDDEN)
    packed, zeros = empty(HIDDEN, HIDDEN // 8, dtype=torch.int32), empty(groups, HIDDEN // 8, dtype=torch.int32)
    weight = jitcache.quantized_weight("awq", qweight=packed, qzeros=zeros, scales=empty(groups, HIDDEN))
    method, layer = JitcacheLinearMethod(Integer("awq", GROUP_SIZE)), torch.nn.Module()
    layer.jitcache_weight = weight
    return lambda: method.apply(layer, x), lambda: ops.quantized_linear(x, weight)


def experts() -> adapters.Pair:
    """SGLang's own router is left out of both."""
    from sglang.srt.layers.moe import MoeRunnerConfig
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    from jitcache.compat.sglang.experts import JitcacheMoEMethod

    w13, w2 = empty(EXPERTS, 2 * EXPERT_WIDTH, HIDDEN), empty(EXPERTS, HIDDEN, EXPERT_WIDTH)
    weights, ids = empty(TOKENS, TOP_K, dtype=torch.float32), empty(TOKENS, TOP_K, dtype=torch.int32)
    method, layer, x = JitcacheMoEMethod(), torch.nn.Module(), empty(TOKENS, HIDDEN)
    method.ours = Experts(None)
    layer.w13_weight, layer.w2_weight = (torch.nn.Parameter(each, requires_grad=False) for each in (w13, w2))
    method.moe_runner_config = MoeRunnerConfig()
    dispatched = StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids, None))
    return lambda: method.apply(layer, dispatched), lambda: ops.fused_experts(x, w13, w2, weights, ids)


def prepare() -> dict[str, adapters.Pair]:
    from jitcache.compat.sglang.elementwise import install

    install(SGLANG_ELEMENTWISE, Takeover(SGLANG, [], [Gpu("", 70)]))
    return {each.__name__: each() for each in (elementwise, attention, linear, experts)}


if __name__ == "__main__":
    adapters.main("SGLang", prepare)
