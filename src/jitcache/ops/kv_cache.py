"""Writing to a paged KV cache."""

import struct
from typing import Any

from jitcache.ops import rows
from jitcache.ops.call import Call, Launch
from jitcache.ops.dispatch import launches
from jitcache.ops.operator import HALVES, Axis, operator
from jitcache.ops.variants import Ladder, by_alignment
from jitcache.runtime.arrays import Array


def _ladders(dtype: str) -> list[Ladder]:
    return [by_alignment("reshape_and_cache")]


def _plan(
    call: Call, key: Array, value: Array, key_cache: Array, value_cache: Array, slot_mapping: Array
) -> list[Launch]:
    _, heads, head_size = call.array("key", key, HALVES, (None, None, None)).shape
    call.array("value", value, [key.dtype], key.shape)
    pages, page_size, _, _ = call.output("key_cache", key_cache, [key.dtype], (None, None, heads, head_size)).shape
    call.output("value_cache", value_cache, [key.dtype], key_cache.shape)
    (tokens,) = call.array("slot_mapping", slot_mapping, ["int64"], (None,)).shape
    call.require(tokens <= key.shape[0], "slot_mapping", f"has {tokens} slots, but key has {key.shape[0]} tokens")
    if tokens * key_cache.size == 0:
        return []
    wide = rows.aligned(key, value, key_cache, value_cache)
    variant = call.select(call.ladders(_ladders, dtype=key.dtype)[0], aligned=wide)
    strides = [stride for array in (key, key_cache, value, value_cache) for stride in array.strides[:-1]]
    layout = struct.pack("<13q2i", *strides, tokens, pages * page_size, page_size, heads, head_size)
    arguments = (key, value, key_cache, value_cache, slot_mapping, layout)
    return [Launch(variant, *rows.spread(tokens, heads * rows.packs(key, wide)), arguments)]


_launch = launches("reshape_and_cache_flash", _plan, mutates=["key_cache", "value_cache"])


@operator(_ladders, dtype=Axis(HALVES))
def reshape_and_cache_flash(key: Any, value: Any, key_cache: Any, value_cache: Any, slot_mapping: Any) -> None:
    """Copy each token's key and value into its slot of a paged cache."""
    _launch(key, value, key_cache, value_cache, slot_mapping)
