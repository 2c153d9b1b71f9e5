"""The built-in operators. Each module is imported when one of its operators is first asked for."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jitcache.ops.operator import Operator

_MODULES = {
    **dict.fromkeys(("rmsnorm", "gemma_rmsnorm", "fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "layernorm"), "norm"),
    **dict.fromkeys(("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"), "activation"),
    "residual_norm": "norm",
    "rotary_embedding": "rotary",
    "reshape_and_cache_flash": "kv_cache",
    "flash_attn_varlen_func": "attention",
    "fused_experts": "experts",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> "Operator":
    if name not in _MODULES:
        from jitcache.wording import suggest

        raise AttributeError(f"there is no built-in operator {name!r}.{suggest(name, _MODULES)}")
    operator: Operator = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    globals()[name] = operator
    return operator


def __dir__() -> list[str]:
    return __all__
