"""A template of your own as a torch custom op, beside a built-in operator, under torch.compile.

Without a GPU, run it with JITCACHE_EMULATE=sm_89.
"""

import functools
from pathlib import Path

import torch

import jitcache


@functools.cache
def kernel(dtype: torch.dtype):
    return jitcache.get(Path(__file__).with_name("scale.cu"), T=dtype)


@jitcache.custom_op("example::scale", mutates=["out"])
def scale(out: torch.Tensor, x: torch.Tensor, factor: float) -> None:
    kernel(x.dtype)[(x.numel() + 255) // 256, 256](out, x, factor, x.numel())


@torch.compile(fullgraph=True)
def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    scale(out, jitcache.ops.rmsnorm(x, weight), 3.0)
    return out


x = torch.full((4, 64), 5, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
print(f"each element: {layer(x, x[0]).unique().tolist()}")
