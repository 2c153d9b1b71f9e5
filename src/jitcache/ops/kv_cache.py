"""Writing to a paged KV cache, and the checks of a cache that attention shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitcache import structs
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner
from jitcache.ops.framework.variants import Candidates, by_alignment
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64

FP8 = "float8_e4m3fn"
FP8_CACHE = Axis((False, True), usual=(False,))


class CacheStrides(NamedTuple):
    token: i64
    head: i64
    cache_page: i64
    cache_token: i64
    cache_head: i64
    scale_head: i64


class CacheLayout(NamedTuple):
    """As in kernels_src/reshape_and_cache.cu."""

    key: CacheStrides
    value: CacheStrides
    tokens: i64
    slots: i64
    page_size: i64
    heads: i32
    head_size: i32


def aligned(*caches: Operand) -> bool:
    """Whether the caches can be accessed eight elements at a time, which in FP8 is half a vector."""
    return rows.aligned(*(each._replace(itemsize=2) for each in caches))


def scale_strides(
    planner: Planner, name: str, scale: Operand | None, cache: Operand, shape: Sequence[int]
) -> list[int]:
    """Check a scale of an FP8 cache, and return the strides with which it broadcasts to `shape`."""
    if scale is None:
        return [0] * len(shape)
    planner.require(cache.dtype == FP8, name, f"is only for a {FP8} cache, and this one is {cache.dtype}")
    planner.array(name, scale.view((1,), (1,)) if isinstance(scale, Operand) else scale, ["float32"])
    missing = len(shape) - len(scale.shape)
    sizes, strides = (1,) * missing + scale.shape, (0,) * missing + scale.strides
    fits = missing >= 0 and all(size in (1, wanted) for size, wanted in zip(sizes, shape, strict=True))
    planner.require(fits, name, f"has the shape {scale.shape}, which does not broadcast to {shape}")
    return [stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]


def _candidates(dtype: str, fp8_cache: bool) -> list[Candidates]:
    return [by_alignment("reshape_and_cache", T=dtype if fp8_cache else "float16", Fp8Cache=fp8_cache)]


def _plan(
    planner: Planner,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    slot_mapping: Operand,
    k_scale: Operand | None,
    v_scale: Operand | None,
) -> list[Launch]:
    _, heads, head_size = planner.array("key", key, HALVES, (None, None, None)).shape
    planner.array("value", value, [key.dtype], key.shape)
    pages, page_size, _, _ = planner.output(
        "key_cache", key_cache, [key.dtype, FP8], (None, None, heads, head_size)
    ).shape
    planner.output("value_cache", value_cache, [key_cache.dtype], key_cache.shape)
    (tokens,) = planner.array("slot_mapping", slot_mapping, ["int64"], (None,)).shape
    planner.require(tokens <= key.shape[0], "slot_mapping", f"has {tokens} slots, but key has {key.shape[0]} tokens")
    k_scale_strides = scale_strides(planner, "k_scale", k_scale, key_cache, (heads,))
    v_scale_strides = scale_strides(planner, "v_scale", v_scale, value_cache, (heads,))
    if tokens * key_cache.size == 0:
        return []
    vectorized = rows.aligned(key, value) and aligned(key_cache, value_cache)
    variant = planner.select(
        planner.candidates(dtype=key.dtype, fp8_cache=key_cache.dtype == FP8)[0], aligned=vectorized
    )
    layout = CacheLayout(
        key=CacheStrides(*key.strides[:-1], *key_cache.strides[:-1], *k_scale_strides),
        value=CacheStrides(*value.strides[:-1], *value_cache.strides[:-1], *v_scale_strides),
        tokens=tokens,
        slots=pages * page_size,
        page_size=page_size,
        heads=heads,
        head_size=head_size,
    )
    arguments = (key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale, structs.pack(layout))
    return [variant.launch(*rows.spread(tokens, heads * rows.packs(key, vectorized)), arguments)]


@operator(Spec(_plan, ["key_cache", "value_cache"], _candidates, {"dtype": Axis(HALVES), "fp8_cache": FP8_CACHE}))
def reshape_and_cache_flash(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slot_mapping: Any, k_scale: Any = None, v_scale: Any = None
) -> None:
    """Copy each token's key and value into its slot of a paged cache.

    Args:
        key, value: (tokens, heads, head_size).
        key_cache, value_cache: (pages, page_size, heads, head_size), in the key's dtype or float8_e4m3fn.
        slot_mapping: int64, page * page_size + offset for each token. A negative slot is skipped.
        k_scale, v_scale: for an FP8 cache, float32 divisors, one for the tensor or one for each head. None is 1.
    """
    reshape_and_cache_flash.run(key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale)
