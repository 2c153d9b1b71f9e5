"""SGLang's ops of `torch.ops.sgl_kernel`. `enable_pdl` only lets launches overlap, so any value gives the same."""

from typing import Any

from jitcache import ops


def rmsnorm(output: Any, input: Any, weight: Any, eps: float, enable_pdl: bool = False) -> None:
    ops.rmsnorm(input, weight, eps, output)


def gemma_rmsnorm(output: Any, input: Any, weight: Any, eps: float, enable_pdl: bool = False) -> None:
    ops.gemma_rmsnorm(input, weight, eps, output)


def fused_add_rmsnorm(input: Any, residual: Any, weight: Any, eps: float, enable_pdl: bool = False) -> None:
    ops.fused_add_rmsnorm(input, residual, weight, eps)


def gemma_fused_add_rmsnorm(input: Any, residual: Any, weight: Any, eps: float, enable_pdl: bool = False) -> None:
    ops.gemma_fused_add_rmsnorm(input, residual, weight, eps)


def silu_and_mul(out: Any, input: Any) -> None:
    ops.silu_and_mul(input, out)


def gelu_and_mul(out: Any, input: Any) -> None:
    ops.gelu_and_mul(input, out)


def gelu_tanh_and_mul(out: Any, input: Any) -> None:
    ops.gelu_tanh_and_mul(input, out)
