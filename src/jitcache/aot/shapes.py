"""The sizes of a model's layers, and the layers for which the servers call the operators."""

from typing import NamedTuple

from jitcache.ops.delta_rule import SIZES
from jitcache.ops.linear_layers import FEW_TOKENS as FEW_TOKENS

FIRST_WITH_BFLOAT16 = 80
FIRST_WITH_CUBLAS_ALONE = 75  # from which the servers keep all their 16-bit linear layers

_SLOW_FLOAT16 = 61  # it multiplies in float16 at a sixty-fourth of its float32 rate


class Linear(NamedTuple):
    dtype: str
    k: int
    n: int
    kind: str  # "16-bit", "FP8", "4-bit" or "8-bit"
    group_size: int = -1


class Experts(NamedTuple):
    dtype: str
    experts: int
    top_k: int
    width: int
    middle: int
    kind: str
    group_size: int = -1


class Attention(NamedTuple):
    dtype: str
    heads: int
    kv_heads: int
    head_size: int
    fp8: bool = False


Shape = Linear | Experts | Attention


def cublas_is_slow(sm: int, dtype: str | None) -> bool:
    return sm < FIRST_WITH_BFLOAT16 if dtype == "bfloat16" else sm == _SLOW_FLOAT16


def supports_delta_rule(key_size: int, value_size: int) -> bool:
    return key_size in SIZES and value_size in SIZES
