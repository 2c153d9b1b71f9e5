"""Writing to a paged KV cache."""

from typing import Any, NamedTuple

from jitcache import structs
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner
from jitcache.ops.framework.variants import Candidates, by_alignment
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64


class CacheStrides(NamedTuple):
    token: i64
    head: i64
    cache_page: i64
    cache_token: i64
    cache_head: i64


class CacheLayout(NamedTuple):
    """As in kernels_src/reshape_and_cache.cu."""

    key: CacheStrides
    value: CacheStrides
    tokens: i64
    slots: i64
    page_size: i64
    heads: i32
    head_size: i32


def _candidates(dtype: str) -> list[Candidates]:
    return [by_alignment("reshape_and_cache")]


def _plan(
    planner: Planner, key: Operand, value: Operand, key_cache: Operand, value_cache: Operand, slot_mapping: Operand
) -> list[Launch]:
    _, heads, head_size = planner.array("key", key, HALVES, (None, None, None)).shape
    planner.array("value", value, [key.dtype], key.shape)
    pages, page_size, _, _ = planner.output("key_cache", key_cache, [key.dtype], (None, None, heads, head_size)).shape
    planner.output("value_cache", value_cache, [key.dtype], key_cache.shape)
    (tokens,) = planner.array("slot_mapping", slot_mapping, ["int64"], (None,)).shape
    planner.require(tokens <= key.shape[0], "slot_mapping", f"has {tokens} slots, but key has {key.shape[0]} tokens")
    if tokens * key_cache.size == 0:
        return []
    vectorized = rows.aligned(key, value, key_cache, value_cache)
    variant = planner.select(planner.candidates(dtype=key.dtype)[0], aligned=vectorized)
    layout = CacheLayout(
        key=CacheStrides(*key.strides[:-1], *key_cache.strides[:-1]),
        value=CacheStrides(*value.strides[:-1], *value_cache.strides[:-1]),
        tokens=tokens,
        slots=pages * page_size,
        page_size=page_size,
        heads=heads,
        head_size=head_size,
    )
    arguments = (key, value, key_cache, value_cache, slot_mapping, structs.pack(layout))
    return [variant.launch(*rows.spread(tokens, heads * rows.packs(key, vectorized)), arguments)]


@operator(Spec(_plan, ["key_cache", "value_cache"], _candidates, {"dtype": Axis(HALVES)}))
def reshape_and_cache_flash(key: Any, value: Any, key_cache: Any, value_cache: Any, slot_mapping: Any) -> None:
    """Copy each token's key and value into its slot of a paged cache.

    Args:
        key, value: (tokens, heads, head_size).
        key_cache, value_cache: (pages, page_size, heads, head_size).
        slot_mapping: int64, page * page_size + offset for each token. A negative slot is skipped.
    """
    reshape_and_cache_flash.run(key, value, key_cache, value_cache, slot_mapping)
