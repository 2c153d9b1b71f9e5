"""A linear layer in 16 bits: on our kernel where cuBLAS is slow, and otherwise on torch's."""

from typing import Any

import torch

from jitcache import dtypes, ops
from jitcache.aot.shapes import FEW_TOKENS, cublas_is_slow


def is_ours(sm: int, x: Any, weight: Any, is_head: bool) -> bool:
    """Whether `ops.linear` should multiply these. Only for an output head does the number of tokens matter."""
    if x.dtype != weight.dtype or weight.dtype not in (torch.float16, torch.bfloat16) or weight.stride(-1) != 1:
        return False
    return cublas_is_slow(sm, dtypes.name_of(weight.dtype)) or (is_head and x.numel() <= FEW_TOKENS * x.shape[-1])


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return ops.linear(x if x.stride(-1) == 1 else x.contiguous(), weight.data, None if bias is None else bias.data)
