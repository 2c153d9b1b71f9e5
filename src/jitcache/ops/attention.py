"""Flash attention over a batch of sequences of any lengths."""

from typing import Any, NamedTuple

from jitcache import structs
from jitcache.compiler.gpus import F16_MMA, MMA, Feature
from jitcache.errors import ArgumentError
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Gpu, Operand, Planner, shape_of
from jitcache.ops.framework.rows import WARP, ceil_div
from jitcache.ops.framework.variants import Candidates, Trait, Variant, by_alignment
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.structs import f32, i32, i64
from jitcache.templates.builtin import constant

_NAME = "flash_attn_varlen_func"
_HEAD_SIZES = range(8, 257, 8)
_MMA_M = constant("include/mma.cuh", "kMmaM")
_PAGE_UNIT = constant("include/attention_scheduler.cuh", "kPageUnit")
_MERGE_LANES = constant("attention_merge.cu", "kMergeLanes")
_UNBOUNDED = 1 << 30
_ENDLESS_PAGE = (1 << 31) - 1

# Decoding splits its keys until an H100 would have so many blocks, or a split has so few keys. Short splits, whose
# results are more traffic, go only as far as a warp for each of its schedulers. Long ones go on until its SMs are full.
_SHORT_BLOCKS, _SHORT_KEYS = 512, 32
_LONG_BLOCKS, _LONG_KEYS = 1024, 256
_MOST_SPLITS = 64
_MOST_UNSPLIT_KEYS = 256  # so few are not worth the launch that merges


class Strides(NamedTuple):
    page: i64
    token: i64
    head: i64


class AttentionLayout(NamedTuple):
    """As in kernels_src/include/attention_layout.cuh."""

    q: Strides
    k: Strides
    v: Strides
    out: Strides
    table_stride: i64
    slopes_stride: i64
    tokens: i64
    sequences: i32
    kv_heads: i32
    group: i32
    head_size: i32
    page_size: i32
    tiles: i32
    longest_tiles: i32
    splits: i32
    left: i32
    right: i32
    scale: f32
    softcap: f32


def _candidates(dtype: str, head_size: int) -> list[Candidates]:
    size = ceil_div(head_size, 64) * 64

    # Q and the output of a large head leave registers for half as many keys, or on CUDA cores half as many rows.
    large = size > 128
    long, short, simt_m = (32, 16, 8) if large else (64, 32, 16)

    def tiled(needs: Feature | None, warps: int, block_n: int, when: tuple[Trait, ...]) -> Variant:
        """On the tensor cores that it needs, or with None on CUDA cores."""
        warp_m, vectorized = _MMA_M if needs else simt_m, Trait.ALIGNED in when
        tile = {"Warps": warps, "WarpM": warp_m, "BlockN": block_n}
        params: dict[str, Any] = {"T": dtype, "D": size, "TensorCores": bool(needs), **tile, "Vectorized": vectorized}
        label = f"{'tensor' if needs else 'CUDA'} cores, {warps * warp_m} x {block_n}"
        label += ", decode" if Trait.DECODE in when else "" if vectorized else ", single elements"
        return Variant(label, "attention", params, when, (needs,) if needs else ())

    aligned, decode = (Trait.ALIGNED,), (Trait.ALIGNED, Trait.DECODE)
    tensor_cores = F16_MMA if dtype == "float16" else MMA
    attention = [
        tiled(MMA, 1, long if size == 64 else short, decode),
        Variant("CUDA cores, decode", "attention_decode", {"T": dtype, "D": size, "WarpM": simt_m}, decode),
        tiled(MMA, 4, long, aligned),
        tiled(tensor_cores, 4, short, aligned),
        tiled(None, 4, 16, aligned),
        tiled(MMA, 4, 16, ()),
        tiled(None, 4, 16, ()),
    ]
    return [attention, by_alignment("attention_merge", T=dtype)]


def _strides(array: Operand) -> Strides:
    """An array's strides. The one between pages is 0, except in a paged cache."""
    return Strides(*(0, *array.strides)[-4:-1])


def _check_keys(
    planner: Planner,
    q: Operand,
    k: Operand,
    v: Operand,
    sequences: int,
    cu_seqlens_k: Operand | None,
    seqused_k: Operand | None,
    block_table: Operand | None,
) -> None:
    paged = block_table is not None
    planner.array("k", k, [q.dtype], (*[None] * (3 if paged else 2), q.shape[2]))
    planner.array("v", v, [q.dtype], k.shape)
    planner.require(
        k.shape[-2] and q.shape[1] % k.shape[-2] == 0,
        "k",
        f"has {k.shape[-2]} heads, which do not divide q's {q.shape[1]}",
    )
    if paged:
        planner.array("block_table", block_table, ["int32"], (sequences, None))
        planner.require(
            k.shape[1] and k.shape[1] % _PAGE_UNIT == 0,
            "k",
            f"has pages of {k.shape[1]} tokens, not a multiple of {_PAGE_UNIT}",
        )
        planner.require(cu_seqlens_k is None, "cu_seqlens_k", "does not go with block_table: pass seqused_k")
    else:
        planner.array("cu_seqlens_k", cu_seqlens_k, ["int32"], (sequences + 1,))
    if paged or seqused_k is not None:
        planner.array("seqused_k", seqused_k, ["int32"], (sequences,))


def _plan(
    planner: Planner,
    q: Operand,
    k: Operand,
    v: Operand,
    max_seqlen_q: int,
    cu_seqlens_q: Operand,
    max_seqlen_k: int,
    cu_seqlens_k: Operand | None,
    seqused_k: Operand | None,
    block_table: Operand | None,
    alibi_slopes: Operand | None,
    softmax_scale: float,
    softcap: float,
    left: int,
    right: int,
    out: Operand,
    lse: Operand | None,
) -> list[Launch]:
    tokens, heads, head_size = planner.array("q", q, HALVES, (None, None, None)).shape
    planner.require(head_size in _HEAD_SIZES, "q", f"has a head size of {head_size}, not a multiple of 8 up to 256")
    sequences = planner.array("cu_seqlens_q", cu_seqlens_q, ["int32"], (None,)).shape[0] - 1
    _check_keys(planner, q, k, v, sequences, cu_seqlens_k, seqused_k, block_table)
    planner.output("out", out, [q.dtype], q.shape)
    slopes_stride = 0
    if alibi_slopes is not None:
        per_sequence = len(planner.array("alibi_slopes", alibi_slopes, ["float32"]).shape) > 1
        planner.array("alibi_slopes", alibi_slopes, ["float32"], (sequences, heads) if per_sequence else (heads,))
        slopes_stride = alibi_slopes.strides[0] * per_sequence
    scale, softcap = planner.number("softmax_scale", softmax_scale), planner.number("softcap", softcap, least=0)
    left, right = (planner.integer("window_size", side, least=-1) for side in (left, right))
    longest = min(planner.integer("max_seqlen_q", max_seqlen_q, least=min(tokens, 1)), tokens)
    if q.size == 0 or sequences < 1:
        return []

    kv_heads, vectorized = k.shape[-2], rows.aligned(q, k, v, out)
    group = heads // kv_heads
    splits = _splits(planner.gpu, sequences * kv_heads, max_seqlen_k) if max_seqlen_q * group <= _MMA_M else 1
    candidates, merges = planner.candidates(dtype=q.dtype, head_size=head_size)
    variant = planner.select(candidates, {Trait.DECODE: longest * group <= _MMA_M}, aligned=vectorized)
    warps = int(variant.params.get("Warps", 1))
    block_m = warps * int(variant.params["WarpM"])
    longest_tiles = ceil_div(longest * group, block_m)
    tiles = min(sequences * longest_tiles, tokens * group // block_m + sequences)  # see first_tile in the scheduler
    fields = AttentionLayout(
        q=_strides(q),
        k=_strides(k),
        v=_strides(v),
        out=_strides(out),
        table_stride=block_table.strides[0] if block_table else 0,
        slopes_stride=slopes_stride,
        tokens=tokens,
        sequences=sequences,
        kv_heads=kv_heads,
        group=group,
        head_size=head_size,
        page_size=k.shape[1] if block_table else _ENDLESS_PAGE,
        tiles=tiles,
        longest_tiles=longest_tiles,
        splits=splits,
        left=_UNBOUNDED if left < 0 else min(left, _UNBOUNDED),
        right=_UNBOUNDED if right < 0 else min(right, _UNBOUNDED),
        scale=scale,
        softcap=softcap,
    )
    layout = structs.pack(fields)
    partial_out = planner.workspace((splits, *q.shape), "float32") if splits > 1 else None
    partial_stats = planner.workspace((splits, tokens, heads, 2), "float32") if splits > 1 else None
    results = (out, lse, partial_out, partial_stats)
    arguments = (*results, q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, alibi_slopes, layout)
    planned = [variant.launch((tiles * kv_heads, splits), warps * WARP, arguments)]
    if partial_out:
        shape = rows.spread(tokens * heads, max(rows.packs(out, vectorized) * _MERGE_LANES, WARP))
        planned.append(planner.select(merges, aligned=vectorized).launch(*shape, (*results, cu_seqlens_q, layout)))
    return planned


def _splits(gpu: Gpu, unsplit_blocks: int, max_seqlen_k: int) -> int:
    if max_seqlen_k <= _MOST_UNSPLIT_KEYS:
        return 1
    short, long = (
        min(ceil_div(gpu.scaled(blocks), unsplit_blocks), ceil_div(max_seqlen_k, keys))
        for blocks, keys in ((_SHORT_BLOCKS, _SHORT_KEYS), (_LONG_BLOCKS, _LONG_KEYS))
    )
    return min(max(short, long), _MOST_SPLITS)


_AXES = {"dtype": Axis(HALVES), "head_size": Axis(_HEAD_SIZES, usual=(64, 128, 192, 256))}


@operator(Spec(_plan, ["out", "lse"], _candidates, _AXES))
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
    """Attention for prefill and decode together, over packed or paged keys and values.

    Args:
        q: (tokens, heads, head_size), the queries of all sequences one after another.
        k, v: (keys, kv_heads, head_size), or with `block_table` (pages, page_size, kv_heads, head_size).
        max_seqlen_q, max_seqlen_k: upper bounds on a sequence's queries and keys, as integers on the host.
        cu_seqlens_q, cu_seqlens_k: int32, where each sequence starts, and then where the last one ends.
        seqused_k: int32, each sequence's number of keys. A paged cache needs it.
        softmax_scale: by default, head_size ** -0.5.
        causal: a sequence's last query lines up with its last key, and sees none after that.
        window_size: how many keys to the left and to the right a query sees; -1 for all.
        softcap: if not 0, scores become softcap * tanh(score / softcap).
        alibi_slopes: float32, (heads,) or (sequences, heads).
        block_table: int32, (sequences, most pages).
        return_softmax_lse: also return the log-sum-exp, as (heads, tokens).
        out: where to write the result instead of a new array.
    """
    label = f"{_NAME}: q"
    shape = shape_of(q, label, 3)
    if window_size is not None and not (isinstance(window_size, (tuple, list)) and len(window_size) == 2):
        raise ArgumentError(f"{_NAME}: window_size must be (left, right), not {window_size!r}.")
    max_seqlen_q, max_seqlen_k = _on_host(max_seqlen_q), _on_host(max_seqlen_k)
    left, right = window_size or (-1, -1)
    out = empty(q, label) if out is None else out
    lse = empty(q, label, (shape[1], shape[0]), "float32") if return_softmax_lse else None
    # Lengths that split alike share a plan. Otherwise each step of a decode would be planned anew.
    max_seqlen_k = min(ceil_div(max_seqlen_k, _SHORT_KEYS) * _SHORT_KEYS, _MOST_SPLITS * _LONG_KEYS)
    scale = max(shape[2], 1) ** -0.5 if softmax_scale is None else softmax_scale
    flash_attn_varlen_func.run(
        q,
        k,
        v,
        max_seqlen_q,
        cu_seqlens_q,
        max_seqlen_k,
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
    )
    return (out, lse) if return_softmax_lse else out


def _on_host(length: Any) -> Any:
    """Accept a length as an int, a NumPy integer or a CPU tensor. Reading one from a GPU would synchronise."""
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
