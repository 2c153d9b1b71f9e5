"""Replace the small kernels that SGLang and FlashInfer build with nvcc, and lift SGLang's refusal of older GPUs."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from jitcache import ops
from jitcache.aot.decoders import OVERFLOW_FLOAT16
from jitcache.aot.shapes import FIRST_WITH_BFLOAT16
from jitcache.compat.flashinfer import norm
from jitcache.compat.sglang.hooks import Hooks, refuse_options
from jitcache.compat.signatures import refuse
from jitcache.compat.stack import ACTIVATIONS, PASCAL, RMS_NORMS, Part
from jitcache.compat.takeover import Takeover
from jitcache.compat.triton.pascal import turn_off_torch_compile
from jitcache.errors import UnsupportedDeviceError

_OPS, _SRT = "sglang.kernels.ops", "sglang.srt"
_GATE = f"{_SRT}.model_executor.model_runner_components.load_model_utils.maybe_downgrade_dtype_for_legacy_gpu"

# Each of these asks whether a fused kernel can be used. SGLang falls back to the ones that are replaced, or to torch.
# No release has them all. A kernel whose question has been renamed is refused, like any other that is left.
_FUSIONS = (
    f"{_OPS}.kvcache.kvcache.can_use_store_cache",
    f"{_OPS}.layernorm.norm.can_use_fused_inplace_qknorm",
    f"{_OPS}.layernorm.norm.is_supported_jit_fused_add_rmsnorm_hidden_size",
    f"{_OPS}.layernorm.rmsnorm_hf.is_supported_rmsnorm_hf_hidden_size",
    f"{_OPS}.attention.fused_qknorm_rope.can_use_fused_qk_norm_rope",
    f"{_OPS}.layernorm.norm.is_supported_rmsnorm_hidden_size",
    f"{_OPS}.sampling.argmax_jit.can_argmax",
    f"{_SRT}.models.utils.enable_fused_set_kv_buffer",
    f"{_SRT}.layers.attention.fused_set_kv_buffer.enable_fused_set_kv_buffer",
)


def install(part: Part, takeover: Takeover) -> None:
    hooks = Hooks(part, takeover)
    replacements = {
        **{f"sgl_kernel.elementwise.{name}": getattr(norm, name) for name in RMS_NORMS},
        **{f"{_OPS}.activation.activation.{name}": _gated(getattr(ops, name)) for name in ACTIVATIONS},
        f"{_OPS}.activation.activation.relu2": relu2,
        f"{_OPS}.attention.rope.apply_rope_with_cos_sin_cache_inplace": apply_rope,
        f"{_OPS}.attention.rope.rotary_embedding": rotary_embedding,
        f"{_OPS}.attention.clamp_position.clamp_position_cuda": clamp_position,
        **dict.fromkeys(filter(_exists, _FUSIONS), _no),
    }
    if _exists(f"{_SRT}.sampling.penalties._is_cuda"):  # from 1.0. Without it, tokens are counted in torch
        pkgutil.resolve_name(f"{_SRT}.sampling.penalties")._is_cuda = False
    for target, ours in replacements.items():
        hooks.replace(target, ours)
    hooks.around(_GATE, functools.partial(_accept_gpu, takeover))
    hooks.configure(_choose)


def _exists(target: str) -> bool:
    try:
        pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return False
    return True


def _no(*arguments: object, **keywords: object) -> bool:
    return False


def _choose(options: Any) -> dict[str, object]:
    refuse_options(options, sampling_backend=("pytorch",))
    return {"sampling_backend": "pytorch"}


def _accept_gpu(takeover: Takeover, theirs: Callable[..., None], *, model_config: Any) -> None:
    """Let SGLang choose float16 below sm_80, which it has done by the time that it refuses the GPU.

    A model that overflows in float16 stays in bfloat16.
    """
    family = model_config.hf_config.model_type
    keeps_dtype = family in OVERFLOW_FLOAT16 and takeover.sm() < FIRST_WITH_BFLOAT16
    if keeps_dtype and model_config.dtype == torch.float16:
        raise UnsupportedDeviceError(f"{family} overflows in float16. Pass --dtype bfloat16.")
    # Inductor has bfloat16 only from sm_80. Among mixed GPUs, a worker did not yet know its own as the plugin started.
    if keeps_dtype or takeover.replaces(PASCAL):
        turn_off_torch_compile()
    try:
        if not keeps_dtype:
            theirs(model_config=model_config)
    except RuntimeError as error:
        if "sm75" not in str(error):
            raise


def _gated(operator: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def activation(
        input: Any,
        out: Any = None,
        expert_ids: Any = None,
        expert_step: int = 1,
        *,
        sorted_token_ids: Any = None,
        num_tokens_post_padded: Any = None,
        num_valid_tokens: int = 0,
    ) -> Any:
        """The arguments after `expert_ids` have no effect without it."""
        if expert_ids is not None:
            refuse("activation", expert_ids=True)
        return operator(input, out)

    return activation


def relu2(input: Any, out: Any = None) -> Any:
    return torch.square(input.relu(), out=out)


def apply_rope(
    q: Any, k: Any, cos_sin_cache: Any, positions: Any, *, is_neox: bool, rope_dim: int = 0, fused_args: Any = None
) -> None:
    """Rotate (tokens, heads, head_size) in place."""
    if rope_dim or fused_args is not None:
        refuse("rotary", rope_dim=rope_dim not in (0, cos_sin_cache.shape[-1]), fused_args=fused_args is not None)
    ops.rotary_embedding(positions.long(), q, k, q.shape[-1], cos_sin_cache, is_neox)


def rotary_embedding(
    positions: Any, query: Any, key: Any, head_size: int, cos_sin_cache: Any, is_neox: bool = True
) -> tuple[Any, Any]:
    ops.rotary_embedding(positions.long(), query, key, head_size, cos_sin_cache, is_neox)
    return query, key


def clamp_position(seq_lens: Any) -> Any:
    return (seq_lens - 1).clamp_(min=0)
