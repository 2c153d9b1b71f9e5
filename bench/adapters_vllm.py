"""A decode step as vLLM makes it without CUDA graphs. See adapters.py."""

import types

import adapters
import torch
from adapters import HEAD_SIZE, HEADS, HIDDEN, KV_HEADS, MIDDLE, PAGE_SIZE, PAGES, TOKENS, empty

import jitcache
from jitcache import ops
from jitcache.aot.quantization import Integer
from jitcache.compat.catalog.vllm import VLLM, VLLM_ELEMENTWISE, VLLM_ROUTING
from jitcache.compat.layers.attention import Batch
from jitcache.compat.takeover import Gpu, Takeover

EXPERTS, TOP_K, EXPERT_WIDTH, GROUP_SIZE = 8, 2, 768, 128


def elementwise() -> adapters.Pair:
    x, residual, weight = empty(TOKENS, HIDDEN), empty(TOKENS, HIDDEN), empty(HIDDEN)
    gate_up, gated = empty(TOKENS, 2 * MIDDLE), empty(TOKENS, MIDDLE)
    key, positions, angles = empty(TOKENS, KV_HEADS * HEAD_SIZE), empty(TOKENS, dtype=torch.int64), empty(64, HEAD_SIZE)

    def adapted():
        torch.ops._C.fused_add_rms_norm(x, residual, weight, 1e-6)
        torch.ops._C.rotary_embedding(positions, x, key, HEAD_SIZE, angles, True)
        torch.ops._C.fused_add_rms_norm(x, residual, weight, 1e-6)
        torch.ops._C.silu_and_mul(gated, gate_up)

    def bare():
        ops.fused_add_rmsnorm(x, residual, weight, 1e-6)
        ops.rotary_embedding(positions, x, key, HEAD_SIZE, angles, True)
        ops.fused_add_rmsnorm(x, residual, weight, 1e-6)
        ops.silu_and_mul(gate_up, gated)

    return adapted, bare


def attention() -> adapters.Pair:
    from jitcache.compat.vllm.attention import Impl

    query, out = empty(TOKENS, HEADS, HEAD_SIZE), empty(TOKENS, HEADS, HEAD_SIZE)
    key, value = empty(TOKENS, KV_HEADS, HEAD_SIZE), empty(TOKENS, KV_HEADS, HEAD_SIZE)
    cache = empty(PAGES, KV_HEADS, PAGE_SIZE, 2 * HEAD_SIZE)
    keys, values = cache.transpose(1, 2).split(HEAD_SIZE, -1)
    starts, lengths = empty(TOKENS + 1, dtype=torch.int32), empty(TOKENS, dtype=torch.int32)
    table, slots = empty(TOKENS, PAGES, dtype=torch.int32), empty(TOKENS, dtype=torch.int64)
    batch = Batch(TOKENS, 1, starts, PAGES * PAGE_SIZE, lengths, table, slots, True)
    impl = Impl(HEADS, HEAD_SIZE, HEAD_SIZE**-0.5, KV_HEADS, None, None, "auto")
    layer = types.SimpleNamespace(_k_scale=empty(1), _v_scale=empty(1))

    def adapted():
        impl.do_kv_cache_update(layer, key, value, cache, slots)
        impl.forward(layer, query, key, value, cache, batch, out)

    def bare():
        ops.reshape_and_cache_flash(key, value, keys, values, slots)
        ops.flash_attn_varlen_func(
            query, keys, values, 1, starts, PAGES * PAGE_SIZE, None, lengths, causal=True, block_table=table, out=out
        )

    return adapted, bare


def linear() -> adapters.Pair:
    from jitcache.compat.vllm.quantization import JitcacheLinearMethod

    groups, x = HIDDEN // GROUP_SIZE, empty(TOKENS, HIDDEN)
    packed, zeros = empty(HIDDEN, HIDDEN // 8, dtype=torch.int32), empty(groups, HIDDEN // 8, dtype=torch.int32)
    weight = jitcache.quantized_weight("awq", qweight=packed, qzeros=zeros, scales=empty(groups, HIDDEN))
    method, layer = JitcacheLinearMethod(Integer("awq", GROUP_SIZE)), torch.nn.Module()
    layer.jitcache_weight = weight
    return lambda: method.apply(layer, x), lambda: ops.quantized_linear(x, weight)


def experts() -> adapters.Pair:
    from jitcache.compat.vllm.experts import JitcacheMoEMethod

    x, logits = empty(TOKENS, HIDDEN), empty(TOKENS, EXPERTS)
    w13, w2 = empty(EXPERTS, 2 * EXPERT_WIDTH, HIDDEN), empty(EXPERTS, HIDDEN, EXPERT_WIDTH)
    weights, ids = empty(TOKENS, TOP_K, dtype=torch.float32), empty(TOKENS, TOP_K, dtype=torch.int32)
    method, layer = JitcacheMoEMethod(types.SimpleNamespace(tp_size=1)), torch.nn.Module()
    layer.w13_weight, layer.w2_weight = (torch.nn.Parameter(each, requires_grad=False) for each in (w13, w2))
    layer.expert_map = None

    def adapted():
        torch.ops._moe_C.topk_softmax(weights, ids, ids, logits, True, None, None)
        method.apply(layer, x, weights, ids, None, None)

    return adapted, lambda: ops.fused_experts(x, w13, w2, *ops.topk_softmax(logits, TOP_K, True))


def prepare() -> dict[str, adapters.Pair]:
    import vllm._C_stable_libtorch
    import vllm._moe_C_stable_libtorch

    from jitcache.compat.vllm import dispatcher

    takeover = Takeover(VLLM, [vllm._C_stable_libtorch.__file__, vllm._moe_C_stable_libtorch.__file__], [Gpu("", 70)])
    for part in (VLLM_ELEMENTWISE, VLLM_ROUTING):
        dispatcher.install(part, takeover)
    return {each.__name__: each() for each in (elementwise, attention, linear, experts)}


if __name__ == "__main__":
    adapters.main("vLLM", prepare)
