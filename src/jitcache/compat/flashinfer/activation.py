"""`flashinfer.activation`"""

from typing import Any

from jitcache import ops

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    return ops.silu_and_mul(input, out)


def gelu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    return ops.gelu_and_mul(input, out)


def gelu_tanh_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    return ops.gelu_tanh_and_mul(input, out)
