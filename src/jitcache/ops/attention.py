"""Flash attention over a batch of sequences of any lengths."""

import struct
from typing import Any

from jitcache.errors import ArgumentError
from jitcache.ops import rows
from jitcache.ops.call import Call, Launch, shape_of
from jitcache.ops.dispatch import launches
from jitcache.ops.operator import HALVES, Axis, operator
from jitcache.ops.rows import WARP, ceil_div
from jitcache.ops.variants import Ladder, Variant, by_alignment
from jitcache.runtime.arrays import Array
from jitcache.runtime.buffers import empty, workspace

_NAME = "flash_attn_varlen_func"
_HEAD_SIZES = range(8, 257, 8)
_WARP_ROWS = 16
_PAGE_UNIT = 16
_UNBOUNDED = 1 << 30

# Decoding splits its keys until there are enough blocks to fill a large GPU, or the splits get short.
_ENOUGH_BLOCKS, _SHORTEST_SPLIT, _MOST_SPLITS = 1024, 256, 64


def _ladders(dtype: str, head_size: int) -> list[Ladder]:
    size = ceil_div(head_size, 64) * 64

    def variant(warps: int, keys: int, *when: str, min_sm: int = 0) -> Variant:
        params = {"T": dtype, "D": size, "Warps": warps, "Keys": keys, "Wide": "aligned" in when}
        shared_bytes = (warps * _WARP_ROWS + 2 * keys) * (2 * size + rows.VECTOR_BYTES)
        label = f"{warps * _WARP_ROWS} rows by {keys} keys" + ("" if "aligned" in when else ", single elements")
        return Variant(label, "attention", params, when, min_sm, shared_bytes=shared_bytes)  # type: ignore[arg-type]

    # Long tiles pay only on tensor cores, and leave too few registers for a large head.
    tiles = [(64, 80), (32, 0)] if size <= 128 else [(32, 80), (16, 0)]
    ladder = [variant(1, keys, "aligned", "decode", min_sm=sm) for keys, sm in tiles]
    ladder += [variant(4, keys, "aligned", min_sm=sm) for keys, sm in tiles]
    ladder += [variant(2, 16, "aligned"), variant(2, 16)]
    return [ladder, by_alignment("attention_merge", T=dtype)]


def _check_keys(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    sequences: int,
    cu_seqlens_k: Array | None,
    seqused_k: Array | None,
    block_table: Array | None,
) -> None:
    paged = block_table is not None
    call.array("k", k, [q.dtype], (*[None] * (3 if paged else 2), q.shape[2]))
    call.array("v", v, [q.dtype], k.shape)
    call.require(
        k.shape[-2] and q.shape[1] % k.shape[-2] == 0,
        "k",
        f"has {k.shape[-2]} heads, which do not divide q's {q.shape[1]}",
    )
    if paged:
        call.array("block_table", block_table, ["int32"], (sequences, None))
        call.require(
            k.shape[1] and k.shape[1] % _PAGE_UNIT == 0,
            "k",
            f"has pages of {k.shape[1]} tokens, not a multiple of {_PAGE_UNIT}",
        )
        call.require(cu_seqlens_k is None, "cu_seqlens_k", "does not go with block_table: pass seqused_k")
    else:
        call.array("cu_seqlens_k", cu_seqlens_k, ["int32"], (sequences + 1,))
    if paged or seqused_k is not None:
        call.array("seqused_k", seqused_k, ["int32"], (sequences,))


def _plan(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    max_seqlen_q: int,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None,
    seqused_k: Array | None,
    block_table: Array | None,
    alibi_slopes: Array | None,
    softmax_scale: float,
    softcap: float,
    left: int,
    right: int,
    out: Array,
    lse: Array | None,
    partial_out: Array | None,
    partial_lse: Array | None,
) -> list[Launch]:
    tokens, heads, head_size = call.array("q", q, HALVES, (None, None, None)).shape
    call.require(head_size in _HEAD_SIZES, "q", f"has a head size of {head_size}, not a multiple of 8 up to 256")
    sequences = call.array("cu_seqlens_q", cu_seqlens_q, ["int32"], (None,)).shape[0] - 1
    _check_keys(call, q, k, v, sequences, cu_seqlens_k, seqused_k, block_table)
    call.output("out", out, [q.dtype], q.shape)
    slopes_stride = 0
    if alibi_slopes is not None:
        per_sequence = len(call.array("alibi_slopes", alibi_slopes, ["float32"]).shape) > 1
        call.array("alibi_slopes", alibi_slopes, ["float32"], (sequences, heads) if per_sequence else (heads,))
        slopes_stride = alibi_slopes.strides[0] * per_sequence
    scales = call.number("softmax_scale", softmax_scale), call.number("softcap", softcap, least=0)
    sides = [call.integer("window_size", side, least=-1) for side in (left, right)]
    longest = min(call.integer("max_seqlen_q", max_seqlen_q, least=min(tokens, 1)), tokens)
    if q.size == 0 or sequences < 1:
        return []

    kv_heads, wide = k.shape[-2], rows.aligned(q, k, v, out)
    group, splits = heads // kv_heads, partial_out.shape[0] if partial_out else 1
    ladder, merges = call.ladders(_ladders, dtype=q.dtype, head_size=head_size)
    variant = call.select(ladder, aligned=wide, decode=longest * group <= _WARP_ROWS)
    warps = int(variant.params["Warps"])
    row_blocks = ceil_div(longest * group, warps * _WARP_ROWS)
    layout = struct.pack(
        "<15q9i2f4x",  # AttentionLayout
        *(stride for array in (q, k, v, out) for stride in (0, *array.strides)[-4:-1]),
        *(block_table.strides[0] if block_table else 0, slopes_stride, tokens),
        *(sequences, kv_heads, group, head_size, k.shape[1] if block_table else 0, row_blocks, splits),
        *(_UNBOUNDED if side < 0 else min(side, _UNBOUNDED) for side in sides),
        *scales,
    )
    results = (out, lse, partial_out, partial_lse)
    arguments = (*results, q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, alibi_slopes, layout)
    planned = [Launch(variant, row_blocks * kv_heads * splits * sequences, warps * WARP, arguments)]
    if partial_out:
        shape = rows.spread(tokens * heads, rows.packs(out, wide))
        planned.append(Launch(call.select(merges, aligned=wide), *shape, (*results, cu_seqlens_q, layout)))
    return planned


_launch = launches(_NAME, _plan, mutates=["out", "lse", "partial_out", "partial_lse"])


def _splits(q_shape: tuple[int, ...], kv_heads: int, sequences: int, max_seqlen_q: int, max_seqlen_k: int) -> int:
    if max_seqlen_q * q_shape[1] > _WARP_ROWS * kv_heads:
        return 1
    to_fill = ceil_div(_ENOUGH_BLOCKS, max(sequences * kv_heads, 1))
    return min(to_fill, ceil_div(max_seqlen_k, _SHORTEST_SPLIT), _MOST_SPLITS)


@operator(_ladders, dtype=Axis(HALVES), head_size=Axis(_HEAD_SIZES, usual=(64, 128, 192, 256)))
def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    max_seqlen_q: int,
    cu_seqlens_q: Any,
    max_seqlen_k: int,
    cu_seqlens_k: Any = None,
    seqused_k: Any = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | list[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    block_table: Any = None,
    return_softmax_lse: bool = False,
    out: Any = None,
) -> Any:
    """Attention for prefill and decode together, over packed or paged keys and values."""
    label = f"{_NAME}: q"
    shape = shape_of(q, label, 3)
    if window_size is not None and not (isinstance(window_size, (tuple, list)) and len(window_size) == 2):
        raise ArgumentError(f"{_NAME}: window_size must be (left, right), not {window_size!r}.")
    max_seqlen_q, max_seqlen_k = _on_host(max_seqlen_q), _on_host(max_seqlen_k)
    left, right = window_size or (-1, -1)
    out = empty(q, label) if out is None else out
    lse = empty(q, label, (shape[1], shape[0]), "float32") if return_softmax_lse else None
    partial_out = partial_lse = None
    kv_heads, sequences = shape_of(k, f"{_NAME}: k", 3)[-2], shape_of(cu_seqlens_q, f"{_NAME}: cu_seqlens_q")[0] - 1
    if (splits := _splits(shape, kv_heads, sequences, max_seqlen_q, max_seqlen_k)) > 1:
        partial_out = workspace(q, label, (splits, *shape), "float32")
        partial_lse = workspace(q, label, (splits, *shape[:2]), "float32")
    scale = max(shape[2], 1) ** -0.5 if softmax_scale is None else softmax_scale
    _launch(
        q,
        k,
        v,
        max_seqlen_q,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_k,
        block_table,
        alibi_slopes,
        scale,
        softcap or 0.0,
        left,
        0 if causal else right,
        out,
        lse,
        partial_out,
        partial_lse,
    )
    return (out, lse) if return_softmax_lse else out


def _on_host(length: Any) -> Any:
    """NumPy's integers and CPU tensors will do. Reading a GPU's would synchronise."""
    if isinstance(length, int) or type(length).__name__ == "SymInt":
        return length
    if getattr(length, "ndim", 0):
        raise ArgumentError(
            f"{_NAME}: max_seqlen_q or max_seqlen_k is an array. The order is vLLM's, not the flash-attn package's: "
            "q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k."
        )
    if not hasattr(length, "__index__") or str(getattr(length, "device", "cpu")) != "cpu":
        raise ArgumentError(f"{_NAME}: max_seqlen_q and max_seqlen_k must be integers on the host.")
    return int(length)
