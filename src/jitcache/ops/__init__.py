"""The built-in operators. Each module is imported when one of its operators is first asked for."""

import importlib
from typing import TYPE_CHECKING

from jitcache.ops.registry import BUILTINS

if TYPE_CHECKING:
    from jitcache.ops.activation import gelu_and_mul as gelu_and_mul
    from jitcache.ops.activation import gelu_tanh_and_mul as gelu_tanh_and_mul
    from jitcache.ops.activation import silu_and_mul as silu_and_mul
    from jitcache.ops.attention import flash_attn_varlen_func as flash_attn_varlen_func
    from jitcache.ops.delta_rule import gated_delta_rule as gated_delta_rule
    from jitcache.ops.experts import fused_experts as fused_experts
    from jitcache.ops.kv_cache import reshape_and_cache_flash as reshape_and_cache_flash
    from jitcache.ops.linear_layers import linear as linear
    from jitcache.ops.linear_layers import quantized_linear as quantized_linear
    from jitcache.ops.norm import fused_add_rmsnorm as fused_add_rmsnorm
    from jitcache.ops.norm import gemma_fused_add_rmsnorm as gemma_fused_add_rmsnorm
    from jitcache.ops.norm import gemma_rmsnorm as gemma_rmsnorm
    from jitcache.ops.norm import layernorm as layernorm
    from jitcache.ops.norm import residual_norm as residual_norm
    from jitcache.ops.norm import rmsnorm as rmsnorm
    from jitcache.ops.rotary import rotary_embedding as rotary_embedding
    from jitcache.ops.router import topk_sigmoid as topk_sigmoid
    from jitcache.ops.router import topk_softmax as topk_softmax

__all__ = list(BUILTINS)

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in BUILTINS:
            from jitcache.wording import suggest

            raise AttributeError(f"there is no built-in operator {name!r}.{suggest(name, BUILTINS)}")
        module = importlib.import_module(f"{__name__}.{BUILTINS[name].module}")
        return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return __all__
