"""A mixture-of-experts layer: group the tokens, two grouped GEMMs, and a weighted sum."""

from typing import Any, NamedTuple

from jitcache import structs
from jitcache.errors import ArgumentError
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner
from jitcache.ops.framework.rows import WARP, ceil_div
from jitcache.ops.framework.variants import Candidates, Trait, Variant, by_alignment
from jitcache.ops.gemm import FP8, LARGE, SCALE_BLOCK, Gemm, Weights, grid, threads, tile_of
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64
from jitcache.templates.block import Value

_NAME = "fused_experts"


class GemmLayout(NamedTuple):
    """As in kernels_src/grouped_gemm.cu."""

    input_stride: i64
    expert_stride: i64
    weight_stride: i64
    scale_expert_stride: i64
    scale_row_stride: i64
    experts: i32
    n: i32
    k: i32
    pairs_per_input: i32
    is_gated: i32
    gate_row: i32
    up_row: i32
    scale_row_shift: i32
    is_blockwise: i32
    band: i32


class Routing(NamedTuple):
    """As in kernels_src/include/routing.cuh."""

    ids_stride: i64
    weights_stride: i64
    tokens: i32
    top_k: i32
    experts: i32
    map_size: i32
    id_words: i32
    weights_are_f32: i32


def _candidates(dtype: str, fp8: bool) -> list[Candidates]:
    params: dict[str, Value] = {"T": dtype, "Native": False}
    product = Gemm("grouped_gemm", params, dtype, Weights(fp8))
    grouping, summing = [Variant("the only one", "experts_group", {})], by_alignment("experts_sum", T=dtype)
    quantising = [by_alignment("quantize", T=dtype)] if fp8 else []
    return [product.candidates(deep_pipeline=True, native_fp8=fp8), grouping, summing, *quantising]


class _Gemm(NamedTuple):
    number: int  # as in the arguments' names
    input: Operand
    weights: Operand
    weight_scale: Operand | None
    input_scale: Operand | None  # the fixed one that was given, or once the input is in FP8 those of its rows or blocks
    out: Operand


def _weight_scale_layout(planner: Planner, gemm: _Gemm, blockwise: bool) -> tuple[int, int, int]:
    """The strides between experts and between rows of scales, and log2 of the weight rows that share one."""
    name, (experts, count, k) = f"w{gemm.number}_scale", gemm.weights.shape
    scale = planner.array(name, gemm.weight_scale, ["float32"])
    if blockwise:
        planner.array(name, scale, ["float32"], (experts, ceil_div(count, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)))
        return scale.strides[0], scale.strides[1], SCALE_BLOCK.bit_length() - 1
    if scale.shape[0] == scale.size == experts:
        return scale.strides[0], 0, 0
    per_channel = scale.shape in ((experts, count), (experts, count, 1))
    planner.require(
        per_channel, name, f"must be ({experts},) or ({experts}, {count}) without block_shape, not {scale.shape}"
    )
    return scale.strides[0], scale.strides[1], 0


def _check_input_scale(planner: Planner, gemm: _Gemm) -> None:
    if (fixed := gemm.input_scale) is not None:
        name = f"a{gemm.number}_scale"
        planner.require(isinstance(fixed, Operand) and fixed.size == 1, name, "must be an array of one element")
        planner.array(name, fixed.view((1,), (1,)), ["float32"])


def _quantise(
    planner: Planner, candidates: Candidates, gemm: _Gemm, blockwise: bool
) -> tuple[Launch, Operand, Operand]:
    """The launch that converts a GEMM's input to FP8, with its result and its scales."""
    input = gemm.input
    count, width = input.shape
    group, warps = SCALE_BLOCK if blockwise else width, rows.THREADS // WARP
    quantised = planner.workspace(input.shape, FP8)
    scales = planner.workspace((count, ceil_div(width, group)), "float32")
    arguments = (quantised, scales, input, gemm.input_scale, count, input.strides[0], width, group)
    variant = planner.select(candidates, aligned=rows.aligned(input))
    return variant.launch(ceil_div(scales.size, warps), (WARP, warps), arguments), quantised, scales


def _select(planner: Planner, candidates: Candidates, gemm: _Gemm, tokens: int) -> Variant:
    """Select by the tokens that an expert gets, which are at most `tokens` and on average `share`."""
    share = gemm.out.shape[0] / gemm.weights.shape[0]
    traits = {
        Trait.ONE_TOKEN: tokens == 1,
        Trait.UP_TO_8_TOKENS: tokens <= 4 or share <= 2,
        Trait.UP_TO_16_TOKENS: tokens <= 16 or share <= 8,
        Trait.UP_TO_32_TOKENS: tokens <= 32 or share <= 16,
        Trait.MANY_TOKENS: share >= LARGE.block_m * 3 / 4,
    }
    return planner.select(candidates, traits, aligned=rows.aligned(gemm.input, gemm.weights))


def _grouped_gemm(
    planner: Planner, variant: Variant, gemm: _Gemm, groups: Operand, gate_first: bool, blockwise: bool
) -> Launch:
    input, weights, gated = gemm.input, gemm.weights, gemm.number == 1
    (pairs, n), (experts, columns, k) = gemm.out.shape, weights.shape
    scale_layout = _weight_scale_layout(planner, gemm, blockwise) if weights.dtype == FP8 else (0, 0, 0)
    # The most row tiles that any routing needs: each active expert may leave one part full.
    row_tiles = min(pairs // tile_of(variant)[0] + experts, pairs)
    blocks, band = grid(variant, row_tiles, columns)
    layout = GemmLayout(
        input_stride=input.strides[0],
        expert_stride=weights.strides[0],
        weight_stride=weights.strides[1],
        scale_expert_stride=scale_layout[0],
        scale_row_stride=scale_layout[1],
        experts=experts,
        n=n,
        k=k,
        pairs_per_input=pairs // input.shape[0],
        is_gated=gated,
        gate_row=n if gated and not gate_first else 0,
        up_row=n if gated and gate_first else 0,
        scale_row_shift=scale_layout[2],
        is_blockwise=blockwise,
        band=band,
    )
    arguments = (
        gemm.out,
        input,
        weights,
        gemm.input_scale if variant.params["Native"] else None,
        gemm.weight_scale,
        groups,
        structs.pack(layout),
    )
    return variant.launch(blocks, threads(planner.gpu, variant, blocks, k * weights.itemsize), arguments)


def _plan(
    planner: Planner,
    hidden_states: Operand,
    w1: Operand,
    w2: Operand,
    topk_weights: Operand,
    topk_ids: Operand,
    w1_scale: Operand | None,
    w2_scale: Operand | None,
    a1_scale: Operand | None,
    a2_scale: Operand | None,
    expert_map: Operand | None,
    blockwise: bool,
    gate_first: bool,
    out: Operand,
) -> list[Launch]:
    tokens, width = planner.array("hidden_states", hidden_states, HALVES, (None, None)).shape
    dtype = hidden_states.dtype
    experts, twice, _ = planner.array("w1", w1, [dtype, FP8], (None, None, width)).shape
    planner.require(
        twice % 2 == 0 and w1.size, "w1", f"must have gate and up halves, and not be empty; it is {w1.shape}"
    )
    planner.array("w2", w2, [w1.dtype], (experts, width, twice // 2))
    _, top_k = planner.array("topk_ids", topk_ids, ["int32", "int64"], (tokens, None)).shape
    planner.require(top_k and tokens * top_k < 1 << 30, "topk_ids", f"cannot have the shape {topk_ids.shape}")
    planner.array("topk_weights", topk_weights, ["float32", dtype], topk_ids.shape)
    map_size = 0 if expert_map is None else planner.array("expert_map", expert_map, ["int32"], (None,)).size
    planner.require(expert_map is None or map_size, "expert_map", "is empty")
    planner.output("out", out, [dtype], hidden_states.shape)
    fp8 = w1.dtype == FP8
    given = {"w1_scale": w1_scale, "w2_scale": w2_scale, "a1_scale": a1_scale, "a2_scale": a2_scale}
    for name, value in (given | {"block_shape": blockwise or None}).items():
        planner.require(fp8 or value is None, name, f"goes with {FP8} weights, not {w1.dtype}")
    if tokens == 0:
        return []

    product, grouping, summing, *quantising = planner.candidates(dtype=dtype, fp8=fp8)
    fields = Routing(
        ids_stride=topk_ids.strides[0],
        weights_stride=topk_weights.strides[0],
        tokens=tokens,
        top_k=top_k,
        experts=experts,
        map_size=map_size,
        id_words=topk_ids.itemsize // 4,
        weights_are_f32=topk_weights.dtype == "float32",
    )
    routing = structs.pack(fields)
    pairs = tokens * top_k
    groups = planner.workspace((experts + 1 + pairs,), "int32")
    middle, results = planner.workspace((pairs, twice // 2), dtype), planner.workspace((pairs, width), "float32")
    warps = min(ceil_div(pairs, 4 * WARP), WARP)
    planned = [planner.select(grouping).launch(experts, warps * WARP, (groups, topk_ids, expert_map, routing))]
    for gemm in (
        _Gemm(1, hidden_states, w1, w1_scale, a1_scale, middle),
        _Gemm(2, middle, w2, w2_scale, a2_scale, results),
    ):
        _check_input_scale(planner, gemm)
        variant = _select(planner, product, gemm, tokens)
        if variant.params["Native"]:  # any other variant would lose precision by it, and gain no speed
            launch, quantised, scales = _quantise(planner, quantising[0], gemm, blockwise)
            planned.append(launch)
            gemm = gemm._replace(input=quantised, input_scale=scales)
        planned.append(_grouped_gemm(planner, variant, gemm, groups, gate_first, blockwise))
    vectorized = rows.aligned(out)
    arguments = (out, results, topk_weights, topk_ids, expert_map, routing, out.strides[0], width)
    shape = rows.spread(tokens, rows.packs(out, vectorized))
    return [*planned, planner.select(summing, aligned=vectorized).launch(*shape, arguments)]


_AXES = {"dtype": Axis(HALVES), "fp8": Axis((False, True))}


@operator(Spec(_plan, ["out"], _candidates, _AXES, in_place=("out", "hidden_states")))
def fused_experts(
    hidden_states: Any,
    w1: Any,
    w2: Any,
    topk_weights: Any,
    topk_ids: Any,
    *,
    w1_scale: Any = None,
    w2_scale: Any = None,
    a1_scale: Any = None,
    a2_scale: Any = None,
    block_shape: list[int] | tuple[int, int] | None = None,
    expert_map: Any = None,
    gate_first: bool = True,
    out: Any = None,
) -> Any:
    """Each token through its chosen experts' gated MLPs, with FP8 or 16-bit weights, summed by the router's weights.

    Args:
        hidden_states: (tokens, width).
        w1, w2: (experts, 2 * middle, width) and (experts, width, middle).
        topk_weights, topk_ids: (tokens, top_k), from the router.
        w1_scale, w2_scale: float32, for FP8 weights: one for each expert, output channel or block.
        a1_scale, a2_scale: a fixed scale for each GEMM's input. By default it is computed for each row or block.
        block_shape: [128, 128], for block scales.
        expert_map: int32, from a global expert's id to its local one, or to -1.
        gate_first: whether the first half of w1 is the gate.
        out: where to write the result instead of a new array. It may be `hidden_states`.
    """
    if block_shape is not None and block_shape not in ([SCALE_BLOCK, SCALE_BLOCK], (SCALE_BLOCK, SCALE_BLOCK)):
        raise ArgumentError(f"{_NAME}: block_shape must be [{SCALE_BLOCK}, {SCALE_BLOCK}], not {block_shape!r}.")
    out = empty(hidden_states, f"{_NAME}: hidden_states") if out is None else out
    scales = (w1_scale, w2_scale, a1_scale, a2_scale)
    fused_experts.run(
        hidden_states, w1, w2, topk_weights, topk_ids, *scales, expert_map, bool(block_shape), gate_first, out
    )
    return out
