"""Flash attention over a batch of sequences of any lengths."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jitcache import structs
from jitcache.compiler.gpus import F16_MMA, MMA, Feature
from jitcache.errors import ArgumentError
from jitcache.ops import kv_cache
from jitcache.ops.attention_splits import MOST_SPLITS, MOST_WAVES, Batch, Block, Division, divide, timed_splits
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Gpu, Operand, Planner, shape_of
from jitcache.ops.framework.rows import WARP, ceil_div
from jitcache.ops.framework.variants import Candidates, Trait, Variant, by_alignment
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.structs import f32, i32, i64
from jitcache.templates.block import Value
from jitcache.templates.builtin import constant

_NAME = "flash_attn_varlen_func"
HEAD_SIZES = range(8, 513, 8)
_MMA_M = constant("include/mma.cuh", "kMmaM")
_PAGE_UNIT = constant("include/attention_scheduler.cuh", "kPageUnit")
_WIDEST_PART = constant("include/attention_scheduler.cuh", "kWidestPart")
_CHUNK = constant("include/attention_tiles.cuh", "kChunk")
_DECODE_WARPS = constant("attention_decode.cu", "kMostWarps")
_DECODE_RUN_BYTES = constant("attention_decode.cu", "kRunBytes")
_KEYS_PER_QUERY = 8  # with more, a call is split as a decode is
_UNBOUNDED = 1 << 30
_ENDLESS_PAGE = (1 << 31) - 1
_ROW_TRAITS = {Trait.UP_TO_4_ROWS: 4, Trait.UP_TO_8_ROWS: 8, Trait.DECODE: _MMA_M, Trait.UP_TO_32_ROWS: 32}

# Bounds on the keys that split alike share a plan. Otherwise each step of a decode would be planned anew.
_FINE_KEYS, _COARSE_KEYS, _MOST_KEYS = 32, 1 << 14, 1 << 17


class Strides(NamedTuple):
    page: i64
    token: i64
    head: i64


class ScaleStrides(NamedTuple):
    sequence: i64
    head: i64


class AttentionLayout(NamedTuple):
    """As in kernels_src/include/attention_layout.cuh."""

    q: Strides
    k: Strides
    v: Strides
    out: Strides
    k_descale: ScaleStrides
    v_descale: ScaleStrides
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
    least_turns: i32
    left: i32
    right: i32
    float_sinks: i32
    scale: f32
    softcap: f32


def _parts(head_size: int) -> int:
    """Into how many parts a head is cut. Each has warps of its own."""
    return ceil_div(head_size, _WIDEST_PART)


def _candidates(dtype: str, head_size: int, fp8_cache: bool = False) -> list[Candidates]:
    unit = 64 * _parts(head_size)
    size = ceil_div(head_size, unit) * unit
    common: dict[str, Any] = {"T": dtype, "Fp8Cache": fp8_cache, "D": size}

    # Q and the output of a large head leave registers for half as many keys, or on CUDA cores half as many rows.
    # With two parts, it is shared memory that limits the keys.
    is_wide = size > _WIDEST_PART
    long, short, simt_m = (16, 16, 8) if is_wide else (32, 16, 8) if size > 128 else (64, 32, 16)
    if fp8_cache and size > 64:  # its tiles wait in registers to be widened
        long = short
    simt_warps, simt_n = (2, 8) if is_wide else (4, 16)

    def tiled(needs: Feature | None, warps: int, block_n: int, when: tuple[Trait, ...]) -> Variant:
        """On the tensor cores that it needs, or with None on CUDA cores."""
        warp_m, vectorized = _MMA_M if needs else simt_m, Trait.ALIGNED in when
        tile = {"Warps": warps, "WarpM": warp_m, "BlockN": block_n}
        params = {**common, "TensorCores": bool(needs), **tile, "Vectorized": vectorized}
        label = f"{'tensor' if needs else 'CUDA'} cores, {warps * warp_m} x {block_n}"
        label += ", decode" if Trait.DECODE in when else "" if vectorized else ", single elements"
        return Variant(label, "attention", params, when, (needs,) if needs else ())

    def in_registers(label: str, block_m: int, *when: Trait) -> Variant:
        params = {**common, "BlockM": block_m}
        return Variant(f"CUDA cores, decode, {label}", "attention_decode", params, (Trait.ALIGNED, *when))

    aligned = (Trait.ALIGNED,)
    tensor_cores = F16_MMA if dtype == "float16" else MMA
    attention = [
        tiled(MMA, 1, long if size == 64 else short, (Trait.ALIGNED, Trait.DECODE)),
        in_registers("4 rows", 4, Trait.DECODE, Trait.UP_TO_4_ROWS),
        in_registers("8 rows", 8, Trait.DECODE, Trait.UP_TO_8_ROWS),
        *[tiled(MMA, 4, long, aligned)] * (long > short),
        tiled(tensor_cores, 4, short, aligned),
        in_registers("tiles of 8 rows", 8, Trait.UP_TO_32_ROWS),
        tiled(None, simt_warps, simt_n, aligned),
        tiled(MMA, 4, 16, ()),
        tiled(None, simt_warps, simt_n, ()),
    ]
    return [attention, by_alignment("attention_merge", T=dtype)]


def _block_rows(variant: Variant) -> int:
    params = variant.params
    return int(params["BlockM"]) if "BlockM" in params else int(params["Warps"]) * int(params["WarpM"])


def _launch(variant: Variant, grid: object, warps: int, arguments: Sequence[object] = ()) -> Launch:
    """Plan a launch with so many warps in a block, over all parts of the head."""
    parts = _parts(int(variant.params["D"]))
    if variant.template == "attention_decode":
        variant = variant._replace(shared_bytes=warps * WARP * _block_rows(variant) * rows.VECTOR_BYTES)
    return variant.launch(grid, (warps // parts * WARP, parts), arguments)


def keys_in_a_turn(params: Mapping[str, Value], warps: int) -> int:
    """The keys that a block of so many warps takes in one turn of its loop, from its kernel's parameters."""
    if "BlockN" in params:
        return int(params["BlockN"])
    size, run = int(params["D"]), _DECODE_RUN_BYTES // _CHUNK // (1 if params["Fp8Cache"] else 2)
    return warps // _parts(size) * max(WARP * _CHUNK // size, 1) * run


def _blocks(gpu: Gpu, variant: Variant) -> list[Block]:
    """The sizes of block that the variant can take. This loads its kernel."""
    params, parts = variant.params, _parts(int(variant.params["D"]))
    if "Warps" in params:
        choices, turn_cost = [parts * int(params["Warps"])], 2.0 if params["TensorCores"] else 5.0
    else:
        choices = [parts << power for power in range((_DECODE_WARPS // parts).bit_length())]
        turn_cost = _block_rows(variant) / (2 if params["Fp8Cache"] else 4)
    resident = {warps: gpu.multiprocessors * max(gpu.occupancy(_launch(variant, 1, warps)), 1) for warps in choices}
    return [Block(warps, keys_in_a_turn(params, warps), resident[warps], turn_cost) for warps in choices]


def _divide_keys(planner: Planner, variant: Variant, batch: Batch, most_waves: int) -> Division:
    """Share out the batch's keys. Splits may cause no more than so many waves, which also bounds their workspace."""
    gpu, choices = planner.gpu, _blocks(planner.gpu, variant)
    most = min(max(most_waves * max(each.resident for each in choices) // batch.blocks, 1), MOST_SPLITS)
    timed = Division(min(timed_splits(gpu, choices[0], batch), most), choices[0])
    was_timed = Trait.DECODE in variant.when and MMA in variant.needs
    splits, block = timed if was_timed and not timed.is_ragged(batch) else divide(gpu, choices, batch, most)
    return Division(planner.splits(splits, min(most, max(ceil_div(batch.keys, block.step), splits))), block)


def _merge_shape(out: Operand, splits: int, vectorized: bool) -> tuple[tuple[int, int, int], tuple[int, int]]:
    """The merge's grid and block. Each row has a block, or several if it needs more threads than one should have."""
    lanes, packs = min(1 << (splits - 1).bit_length(), WARP), rows.packs(out, vectorized)
    threads = min(ceil_div(lanes * packs, WARP) * WARP, rows.THREADS)
    return (out.shape[0], out.shape[1], ceil_div(lanes * packs, threads)), (lanes, threads // lanes)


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
    planner.array("k", k, [q.dtype, kv_cache.FP8], (*[None] * (3 if paged else 2), q.shape[2]))
    planner.array("v", v, [k.dtype], k.shape)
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
    k_descale: Operand | None,
    v_descale: Operand | None,
    sinks: Operand | None,
    softmax_scale: float,
    softcap: float,
    left: int,
    right: int,
    out: Operand,
    lse: Operand | None,
) -> list[Launch]:
    tokens, heads, head_size = planner.array("q", q, HALVES, (None, None, None)).shape
    planner.require(head_size in HEAD_SIZES, "q", f"has a head size of {head_size}, not a multiple of 8 up to 512")
    sequences = planner.array("cu_seqlens_q", cu_seqlens_q, ["int32"], (None,)).shape[0] - 1
    _check_keys(planner, q, k, v, sequences, cu_seqlens_k, seqused_k, block_table)
    planner.output("out", out, [q.dtype], q.shape)
    slopes_stride = 0
    if alibi_slopes is not None:
        per_sequence = len(planner.array("alibi_slopes", alibi_slopes, ["float32"]).shape) > 1
        planner.array("alibi_slopes", alibi_slopes, ["float32"], (sequences, heads) if per_sequence else (heads,))
        slopes_stride = alibi_slopes.strides[0] * per_sequence
    if sinks is not None:
        planner.array("sinks", sinks, ["float32", q.dtype], (heads,))
    k_descale_strides, v_descale_strides = (
        ScaleStrides(*kv_cache.scale_strides(planner, name, descale, k, (sequences, k.shape[-2])))
        for name, descale in (("k_descale", k_descale), ("v_descale", v_descale))
    )
    scale, softcap = planner.number("softmax_scale", softmax_scale), planner.number("softcap", softcap, least=0)
    sides = (planner.integer("window_size", side, least=-1) for side in (left, right))
    left, right = (_UNBOUNDED if side < 0 else min(side, _UNBOUNDED) for side in sides)
    longest = min(planner.integer("max_seqlen_q", max_seqlen_q, least=min(tokens, 1)), tokens)
    if q.size == 0 or sequences < 1:
        return []

    kv_heads, vectorized = k.shape[-2], rows.aligned(q, out) and kv_cache.aligned(k, v)
    group, keys = heads // kv_heads, max(min(max_seqlen_k, left + longest), 1)
    candidates, merges = planner.candidates(dtype=q.dtype, head_size=head_size, fp8_cache=k.dtype == kv_cache.FP8)
    guesses = {trait: longest * group <= most for trait, most in _ROW_TRAITS.items()}
    sizes, counts = {"heads": heads, "kv_heads": kv_heads}, {"queries": longest, "sequences": sequences, "keys": keys}
    variant = planner.choose(candidates, guesses, sizes=sizes, counts=counts, aligned=vectorized)
    block_m = _block_rows(variant)
    longest_tiles = ceil_div(longest * group, block_m)
    tiles = min(sequences * longest_tiles, tokens * group // block_m + sequences)  # see first_tile in the scheduler
    batch = Batch(sequences, tiles * kv_heads, keys)
    # A prompt's results are large, so it is split only to fill the GPU once.
    most_waves = MOST_WAVES if guesses[Trait.UP_TO_32_ROWS] or keys >= _KEYS_PER_QUERY * longest else 1
    splits, block = division = _divide_keys(planner, variant, batch, most_waves)
    fields = AttentionLayout(
        q=_strides(q),
        k=_strides(k),
        v=_strides(v),
        out=_strides(out),
        k_descale=k_descale_strides,
        v_descale=v_descale_strides,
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
        least_turns=division.least_turns(batch),
        left=left,
        right=right,
        float_sinks=sinks is not None and sinks.dtype == "float32",
        scale=scale,
        softcap=softcap,
    )
    layout = structs.pack(fields)
    partial_out = planner.workspace((splits, *q.shape), "float32") if splits > 1 else None
    partial_stats = planner.workspace((splits, tokens, heads, 2), "float32") if splits > 1 else None
    results = (out, lse, partial_out, partial_stats)
    inputs = (q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, alibi_slopes, k_descale, v_descale, sinks)
    planned = [_launch(variant, (batch.blocks, splits), block.warps, (*results, *inputs, layout))]
    if partial_out:
        merge = planner.select(merges, aligned=vectorized)
        planned.append(
            merge.launch(*_merge_shape(out, splits, bool(merge.params["Vectorized"])), (*results, cu_seqlens_q, layout))
        )
    return planned


_AXES = {
    "dtype": Axis(HALVES),
    "head_size": Axis(HEAD_SIZES, usual=(64, 128, 192, 256)),
    "fp8_cache": kv_cache.FP8_CACHE,
}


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
    k_descale: Any = None,
    v_descale: Any = None,
    sinks: Any = None,
) -> Any:
    """Attention for prefill and decode together, over packed or paged keys and values.

    Args:
        q: (tokens, heads, head_size), the queries of all sequences one after another.
        k, v: (keys, kv_heads, head_size), or with `block_table` (pages, page_size, kv_heads, head_size).
            They have the dtype of `q`, or are both float8_e4m3fn.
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
        k_descale, v_descale: float32 multipliers of FP8 `k` and `v`, which broadcast to (sequences, kv_heads).
        sinks: (heads,), in float32 or the dtype of `q`: one more logit for each head, which has no value.
    """
    label = f"{_NAME}: q"
    shape = shape_of(q, label, 3)
    if window_size is not None and not (isinstance(window_size, (tuple, list)) and len(window_size) == 2):
        raise ArgumentError(f"{_NAME}: window_size must be (left, right), not {window_size!r}.")
    max_seqlen_q, max_seqlen_k = _on_host(max_seqlen_q), _on_host(max_seqlen_k)
    left, right = window_size or (-1, -1)
    out = empty(q, label) if out is None else out
    lse = empty(q, label, (shape[1], shape[0]), "float32") if return_softmax_lse else None
    fine = min(ceil_div(max_seqlen_k, _FINE_KEYS) * _FINE_KEYS, _COARSE_KEYS)
    max_seqlen_k = max(fine, min(max_seqlen_k, _MOST_KEYS) // _COARSE_KEYS * _COARSE_KEYS)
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
        k_descale,
        v_descale,
        sinks,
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
