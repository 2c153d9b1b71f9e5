"""vLLM's gated delta rule on ours. Its convolution and its gated norm stay in Triton."""

import functools
import importlib
import sys
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention

from jitcache import log
from jitcache.compat import signatures
from jitcache.compat.layers import delta_rule
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover

_LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_FIRST_SLOT = 1  # vLLM pads a batch with slot 0


def install(part: Part, takeover: Takeover) -> None:
    """Replace the kernels only once a model makes such a layer, since its module is slow to import."""
    initialise, configure = GatedDeltaNetAttention.__init__, VllmConfig.try_verify_and_update_config

    @functools.wraps(initialise)
    def with_our_kernels(layer: Any, config: Any, *rest: Any, **keywords: Any) -> None:
        initialise(layer, config, *rest, **keywords)
        is_qwens = _LAYER in sys.modules and isinstance(layer, sys.modules[_LAYER].QwenGatedDeltaNetAttention)
        if is_qwens and takeover.replaces(part):
            sizes = config.linear_key_head_dim, config.linear_value_head_dim
            if delta_rule.can_serve(*sizes, layer.get_state_dtype()[1]):
                _replace_kernels()

    @functools.wraps(configure)
    def with_float32_states(config: Any) -> None:
        """Qwen3.5's checkpoints ask for them. Qwen3-Next's say nothing, and would get the model's dtype."""
        model, cache = config.model_config and config.model_config.hf_text_config, config.cache_config
        is_left_open = cache.mamba_cache_dtype == cache.mamba_ssm_cache_dtype == "auto"
        if is_left_open and hasattr(model, "linear_key_head_dim") and takeover.replaces(part):
            cache.mamba_ssm_cache_dtype = getattr(model, "mamba_ssm_dtype", None) or "float32"
        configure(config)

    GatedDeltaNetAttention.__init__ = with_our_kernels
    VllmConfig.try_verify_and_update_config = with_float32_states


@functools.cache
def _replace_kernels() -> None:
    module = sys.modules[_LAYER]
    try:
        fitted = {
            ours.__name__: signatures.fit(ours, signatures.of_function(getattr(module, ours.__name__)))
            for ours in (
                fla_chunk_gated_delta_rule,
                fused_sigmoid_gating_delta_rule_update,
                fused_recurrent_gated_delta_rule_packed_decode,
            )
        }
    except (AttributeError, signatures.DriftError) as drift:
        log.warning(f"this vLLM's gated delta rule differs ({drift}), so it keeps its own.")
        return
    vars(module).update(fitted)
    warmup: Any = importlib.import_module("vllm.model_executor.warmup.qwen_triton_warmup")
    warmup._warm_fused_sigmoid_gating_delta_rule_update_kernel = lambda *arguments: None  # nothing calls it now


def fla_chunk_gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
    chunk_indices: Any = None,
    chunk_offsets: Any = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: Any = None,
    checkpoint_state: Any = None,
    checkpoint_offsets: Any = None,
) -> tuple[Any, Any]:
    """The layer has gathered one state for each sequence. Only Triton's kernels work in chunks."""
    state, slots = initial_state.clone(), torch.arange(len(initial_state), dtype=torch.int32, device=q.device)
    options = {"scale": scale, "use_qk_l2norm": use_qk_l2norm_in_kernel}
    out = delta_rule.prefill(
        (q, k, v, g, beta), state, cu_seqlens, slots, checkpoint_state, checkpoint_offsets, **options
    )
    if core_attn_out is not None:
        core_attn_out.view(-1)[: out.numel()] = out.flatten()
    return out, state


def fused_sigmoid_gating_delta_rule_update(
    A_log: Any,
    a: Any,
    b: Any,
    dt_bias: Any,
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    ssm_state_indices: Any = None,
    num_accepted_tokens: Any = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Any, Any]:
    """With speculative decoding, each token has a slot of its own, so that the engine can go back to any of them."""
    options = {"scale": scale, "use_qk_l2norm": use_qk_l2norm_in_kernel, "first_slot": _FIRST_SLOT}
    options |= {"A_log": A_log.data, "dt_bias": dt_bias.data, "num_accepted_tokens": num_accepted_tokens}
    return delta_rule.decode(q, k, v, a, b, initial_state, cu_seqlens, ssm_state_indices, **options), initial_state


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Any,
    a: Any,
    b: Any,
    A_log: Any,
    dt_bias: Any,
    scale: float,
    initial_state: Any,
    out: Any,
    ssm_state_indices: Any,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Any, Any]:
    options = {"scale": scale, "use_qk_l2norm": use_qk_l2norm_in_kernel, "first_slot": _FIRST_SLOT}
    options |= {"A_log": A_log.data, "dt_bias": dt_bias.data}
    delta_rule.decode_packed(mixed_qkv, a, b, initial_state, ssm_state_indices, out.transpose(0, 1), **options)
    return out, initial_state
