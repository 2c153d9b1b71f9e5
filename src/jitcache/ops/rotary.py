"""Rotary position embedding."""

import struct
from typing import Any

from jitcache.ops import rows
from jitcache.ops.call import Call, Launch
from jitcache.ops.dispatch import launches
from jitcache.ops.operator import FLOATS, Axis, operator
from jitcache.ops.variants import Ladder, by_alignment
from jitcache.runtime.arrays import Array


def _ladders(dtype: str, is_neox: bool) -> list[Ladder]:
    return [by_alignment("rotary_embedding", T=dtype, Neox=is_neox)]


def _heads(call: Call, name: str, array: Array, dtype: str, tokens: tuple[int, ...], head_size: int) -> Array:
    """The array as (*tokens, heads, head_size), whether or not its heads have a dimension of their own."""
    call.array(name, array, [dtype])
    is_flat = len(array.shape) == len(tokens) + 1
    call.output(name, array, [dtype], (*tokens, None) if is_flat else (*tokens, None, head_size))
    if not is_flat:
        return array
    call.require(array.shape[-1] % head_size == 0, name, f"has a width of {array.shape[-1]}, which is not whole heads")
    return array._replace(
        shape=(*tokens, array.shape[-1] // head_size, head_size), strides=(*array.strides[:-1], head_size, 1)
    )


def _plan(
    call: Call, positions: Array, query: Array, key: Array | None, head_size: int, cos_sin_cache: Array, is_neox: bool
) -> list[Launch]:
    call.array("positions", positions, ["int64"])
    head_size, dtype = call.integer("head_size", head_size, least=1), call.array("query", query, FLOATS).dtype
    query = _heads(call, "query", query, dtype, positions.shape, head_size)
    if key is not None:
        key = _heads(call, "key", key, dtype, positions.shape, head_size)
    cache = call.array("cos_sin_cache", cos_sin_cache, [dtype], (None, None))
    pairs, odd = divmod(cache.shape[1], 2)
    call.require(
        0 < 2 * pairs <= head_size and not odd,
        "cos_sin_cache",
        f"must have an even width up to {head_size}, not {cache.shape[1]}",
    )
    heads = (query.shape[-2], key.shape[-2] if key else 0)
    if positions.size * sum(heads) == 0:
        return []
    half = cache._replace(shape=(cache.shape[0], pairs))
    wide = rows.aligned(query, key, half)
    variant = call.select(call.ladders(_ladders, dtype=dtype, is_neox=bool(is_neox))[0], aligned=wide)
    rank, other = len(positions.shape), key or query
    starts = [
        each._replace(shape=(*positions.shape, 1), strides=(*each.strides[:rank], 1))
        for each in (positions, query, other)
    ]
    layout = struct.pack(
        "<4q3i4x", query.strides[-2], other.strides[-2], cache.strides[0], cache.shape[0], *heads, pairs
    )
    arguments = (positions, query, key, cache, rows.describe(call, "positions", *starts), layout)
    return [Launch(variant, *rows.spread(positions.size, sum(heads) * rows.packs(half, wide)), arguments)]


_launch = launches("rotary_embedding", _plan, mutates=["query", "key"])


@operator(_ladders, dtype=Axis(FLOATS), is_neox=Axis((True, False)))
def rotary_embedding(positions: Any, query: Any, key: Any, head_size: int, cos_sin_cache: Any, is_neox: bool) -> None:
    """Rotate each head of query and key, in place, by the angles of its token's position."""
    _launch(positions, query, key, head_size, cos_sin_cache, is_neox)
