"""The built-in operators. Each module is imported when one of its operators is first asked for."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jitcache.ops.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
    from jitcache.ops.attention import flash_attn_varlen_func
    from jitcache.ops.experts import fused_experts
    from jitcache.ops.kv_cache import reshape_and_cache_flash
    from jitcache.ops.linear import quantized_linear
    from jitcache.ops.norm import (
        fused_add_rmsnorm,
        gemma_fused_add_rmsnorm,
        gemma_rmsnorm,
        layernorm,
        residual_norm,
        rmsnorm,
    )
    from jitcache.ops.rotary import rotary_embedding
    from jitcache.ops.router import topk_softmax

__all__ = [  # noqa: RUF022  # in the order that commands list them
    "rmsnorm",
    "gemma_rmsnorm",
    "fused_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "layernorm",
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "residual_norm",
    "rotary_embedding",
    "reshape_and_cache_flash",
    "flash_attn_varlen_func",
    "topk_softmax",
    "fused_experts",
    "quantized_linear",
]
_MODULES = {
    **{name: "norm" for name in __all__ if name.endswith("norm")},
    **{name: "activation" for name in __all__ if name.endswith("_and_mul")},
    "rotary_embedding": "rotary",
    "reshape_and_cache_flash": "kv_cache",
    "flash_attn_varlen_func": "attention",
    "topk_softmax": "router",
    "fused_experts": "experts",
    "quantized_linear": "linear",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            from jitcache.wording import suggest

            raise AttributeError(f"there is no built-in operator {name!r}.{suggest(name, _MODULES)}")
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return __all__
