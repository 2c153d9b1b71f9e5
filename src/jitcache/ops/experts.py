"""A mixture-of-experts layer: group the tokens, two grouped GEMMs, and a weighted sum."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitcache import structs
from jitcache.compiler.gpus import F16_MMA, MMA, DeviceCaps
from jitcache.errors import ArgumentError
from jitcache.ops import gemm
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.rows import WARP, ceil_div
from jitcache.ops.framework.variants import Candidates, Trait, Variant, by_alignment
from jitcache.ops.gemm import FP8, SCALE_BLOCK, Weights
from jitcache.ops.weights import REPACK, QuantizedWeight
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64

_NAME = "fused_experts"
_INPUT_LABEL = f"{_NAME}: hidden_states"

_GROUP = Variant("the only one", "experts_group", {})
_GATHER = Variant("the only one", "experts_gather", {})
_BLOCK_SCALES = -1  # in place of a group size, for FP8 with `block_shape`
_ROW_TILE_WORDS = 4  # of a `RowTile` in kernels_src/include/routing.cuh


class GemmLayout(NamedTuple):
    """As in kernels_src/grouped_gemm.cu."""

    input_stride: i64
    expert_stride: i64
    weight_stride: i64
    scale_expert_stride: i64
    scale_row_stride: i64
    n: i32
    k: i32
    pairs_per_input: i32
    is_gated: i32
    gate_row: i32
    up_row: i32
    scale_row_shift: i32
    group_reciprocal: i32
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


def _candidates(dtype: str, fp8: bool, bits: int, group_multiple: int) -> list[Candidates]:
    kind = Weights(fp8, bits, group_multiple)
    product = gemm.Gemm("grouped_gemm", {"T": dtype, "Native": False}, dtype, kind)
    tiles = product.candidates(deep_pipeline=not kind.is_integer, native_fp8=fp8)
    # Where two rows would do, so would a GEMV for each pair, which needs no sort.
    multiplying = [each for each in tiles if Trait.UP_TO_2_TOKENS not in each.when]
    found: list[Candidates] = [multiplying, by_alignment("experts_sum", T=dtype), [_GROUP]]
    if kind.is_integer:
        return [*found, [_GATHER], [REPACK]]  # so that to warm this operator is to warm `quantized_weight`
    return [*found, by_alignment("quantize", T=dtype)] if fp8 else found


class _Router(NamedTuple):
    """The router's choices, as every kernel that looks up an expert takes them."""

    ids: Operand
    expert_map: Operand | None
    fields: Routing

    @property
    def pairs(self) -> int:
        return self.ids.size

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.ids, self.expert_map, structs.pack(self.fields)

    def row_tiles(self, block_m: int) -> int:
        """The most that any routing needs, as `first_tile` in the kernels counts them."""
        return min(self.pairs // block_m + self.fields.experts, self.pairs)


class _Product(NamedTuple):
    """One of the two grouped GEMMs."""

    number: int  # as in the arguments' names
    input: Operand
    weights: Operand
    weight_scale: Operand | None
    input_scale: Operand | None  # the fixed one that was given, or once the input is in FP8 those of its rows or blocks
    order: Operand | None  # of act-order weights
    group_size: int  # along K, of integers or of FP8's block scales; otherwise 0
    out: Operand

    @property
    def groups(self) -> int:
        return self.weight_scale.shape[-1] if self.weight_scale and self.group_size else 1

    @property
    def kind(self) -> Weights:
        return Weights.of(self.weights.dtype, self.group_size, self.groups)


def _weight_scale_layout(planner: Planner, product: _Product) -> tuple[int, int, int]:
    """The strides between experts and between rows of scales, and log2 of the weight rows that share one."""
    name, (experts, count, k) = f"w{product.number}_scale", product.weights.shape
    if product.weights.dtype in HALVES:
        return 0, 0, 0
    scale = planner.array(name, product.weight_scale, ["float32"])
    if product.weights.dtype != FP8:
        return scale.strides[0], scale.strides[1], 0
    if product.group_size:
        planner.array(name, scale, ["float32"], (experts, ceil_div(count, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)))
        return scale.strides[0], scale.strides[1], SCALE_BLOCK.bit_length() - 1
    if scale.shape[0] == scale.size == experts:
        return scale.strides[0], 0, 0
    per_channel = scale.shape in ((experts, count), (experts, count, 1))
    planner.require(
        per_channel, name, f"must be ({experts},) or ({experts}, {count}) without block_shape, not {scale.shape}"
    )
    return scale.strides[0], scale.strides[1], 0


def _check_scales(planner: Planner, product: _Product) -> None:
    _weight_scale_layout(planner, product)
    if (fixed := product.input_scale) is not None:
        name = f"a{product.number}_scale"
        planner.require(isinstance(fixed, Operand) and fixed.size == 1, name, "must be an array of one element")
        planner.array(name, fixed.view((1,), (1,)), ["float32"])


def _gather(planner: Planner, product: _Product, order: Operand, router: _Router) -> tuple[Launch, _Product]:
    """The launch that gives each pair its input in its expert's order, and the product that then remains."""
    input, width = product.input, order.size // router.fields.experts
    gathered = planner.workspace((router.pairs, width), input.dtype)
    arguments = (gathered, input, order, *router.arguments, input.strides[0], router.pairs // input.shape[0], width)
    return _GATHER.launch(*rows.spread(router.pairs, width), arguments), product._replace(input=gathered)


def _quantise(planner: Planner, candidates: Candidates, product: _Product) -> tuple[Launch, _Product]:
    """The launch that converts the input to FP8, and the product that then remains."""
    input = product.input
    count, width = input.shape
    group, warps = product.group_size or width, rows.THREADS // WARP
    quantised = planner.workspace(input.shape, FP8)
    scales = planner.workspace((count, ceil_div(width, group)), "float32")
    arguments = (quantised, scales, input, product.input_scale, count, input.strides[0], width, group)
    variant = planner.select(candidates, aligned=rows.aligned(input))
    launch = variant.launch(ceil_div(scales.size, warps), (WARP, warps), arguments)
    return launch, product._replace(input=quantised, input_scale=scales)


def _tile_rows(caps: DeviceCaps, bits: int, tokens: int, share: float) -> float:
    """The rows that a tile should have, for weights of so many bits, if an expert gets `share` tokens on average."""
    if MMA in caps.features:  # memory sets the pace, so most experts should fit in one tile; as timed on Hopper
        if tokens <= 4 or share <= 2:
            return min(tokens, 8)
        return max(min(tokens, 2 * share), gemm.SMALL.block_m)
    # Before sm_80 arithmetic sets it. While most of the chosen experts have one token, each pair is multiplied alone.
    if share <= (0.5 if bits == 16 else 1 if F16_MMA in caps.features else 2):
        return 1
    # Each tile pays to load and convert its weights, and an expert's last is half padding. The root balances the two.
    return min(tokens, max(share, 4) * (2 if bits == 16 else 1), math.sqrt(4 * bits * share))


def _choose(planner: Planner, candidates: Candidates, product: _Product, router: _Router) -> Variant:
    """Choose by the share of the tokens that an expert can expect, since only the GPU sees the routing."""
    tokens, top_k, experts = router.fields.tokens, router.fields.top_k, router.fields.experts
    share, caps = router.pairs / max(router.fields.map_size, experts), planner.gpu.caps
    wanted = _tile_rows(caps, product.kind.bits, tokens, share)
    guesses = gemm.token_traits(wanted) | gemm.row_traits(product.weights)
    guesses[Trait.MANY_TOKENS] = (share if MMA in caps.features else wanted) >= gemm.LARGE.block_m * 3 / 4
    sizes = {"experts": experts, "top_k": top_k, "n": product.weights.shape[1], "k": product.input.shape[1]}
    aligned = rows.aligned(product.input, product.weights)
    return planner.choose(candidates, guesses, sizes=sizes, counts={"tokens": tokens}, aligned=aligned)


class _Sorted(NamedTuple):
    """What kernels_src/experts_group.cu writes. A kernel that takes one pair at a time needs none of it."""

    block_m: int = 1
    tiles: Operand | None = None
    pairs: Operand | None = None


def _sort(planner: Planner, router: _Router, block_m: int, earlier: _Sorted) -> tuple[Launch, _Sorted]:
    """The launch that sorts the pairs by expert, and cuts them into tiles of so many rows. It overwrites `earlier`."""
    tiles = earlier.tiles or planner.workspace((router.pairs * (_ROW_TILE_WORDS + 1),), "int32")
    pairs = tiles.view((router.pairs,), (1,), router.pairs * _ROW_TILE_WORDS)
    threads = min(ceil_div(router.pairs, 4 * WARP), WARP) * WARP
    launch = _GROUP.launch(router.fields.experts, threads, (tiles, pairs, *router.arguments, block_m))
    return launch, _Sorted(block_m, tiles, pairs)


def _multiply(
    planner: Planner, variant: Variant, product: _Product, router: _Router, sorted: _Sorted, gate_first: bool
) -> Launch:
    input, weights, gated = product.input, product.weights, product.number == 1
    (block_m, block_n), n, columns = gemm.tile_of(variant), product.out.shape[1], weights.shape[1]
    if block_m == 1:
        grid, band = (router.fields.tokens, router.fields.top_k, ceil_div(columns, block_n)), 0
    else:
        grid, band = gemm.grid(variant, router.row_tiles(block_m), columns)
    scale_layout = _weight_scale_layout(planner, product)
    layout = GemmLayout(
        input_stride=input.strides[0],
        expert_stride=weights.strides[0],
        weight_stride=weights.strides[1],
        scale_expert_stride=scale_layout[0],
        scale_row_stride=scale_layout[1],
        n=n,
        k=input.shape[1],
        pairs_per_input=router.pairs // input.shape[0],
        is_gated=gated,
        gate_row=n if gated and not gate_first else 0,
        up_row=n if gated and gate_first else 0,
        scale_row_shift=scale_layout[2],
        group_reciprocal=gemm.group_reciprocal(product.group_size or 1, product.groups),
        band=band,
    )
    operands = (product.out, input, weights, product.input_scale if variant.params["Native"] else None)
    arguments = (*operands, product.weight_scale, sorted.tiles, sorted.pairs, *router.arguments, structs.pack(layout))
    return variant.launch(
        grid, gemm.threads(planner.gpu, variant, grid, weights.shape[2] * weights.itemsize), arguments
    )


def _router(
    planner: Planner, tokens: int, experts: int, weights: Operand, ids: Operand, map: Operand | None
) -> _Router:
    _, top_k = planner.array("topk_ids", ids, ["int32", "int64"], (tokens, None)).shape
    planner.require(top_k and tokens * top_k < 1 << 30, "topk_ids", f"cannot have the shape {ids.shape}")
    map_size = 0 if map is None else planner.array("expert_map", map, ["int32"], (None,)).size
    planner.require(map is None or map_size, "expert_map", "is empty")
    fields = Routing(
        ids_stride=ids.strides[0],
        weights_stride=weights.strides[0],
        tokens=tokens,
        top_k=top_k,
        experts=experts,
        map_size=map_size,
        id_words=ids.itemsize // 4,
        weights_are_f32=weights.dtype == "float32",
    )
    return _Router(ids, map, fields)


def _check_arrays(planner: Planner, hidden_states: Operand, w1: Operand, w2: Operand) -> None:
    """Check weights that are plain arrays."""
    dtype, width = hidden_states.dtype, hidden_states.shape[1]
    experts, twice, _ = planner.array("w1", w1, [dtype, FP8], (None, None, width)).shape
    planner.require(
        twice % 2 == 0 and w1.size, "w1", f"must have gate and up halves, and not be empty; it is {w1.shape}"
    )
    planner.array("w2", w2, [w1.dtype], (experts, width, twice // 2))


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
    w1_order: Operand | None,
    w2_order: Operand | None,
    w1_group_size: int,
    w2_group_size: int,
    expert_map: Operand | None,
    gate_first: bool,
    out: Operand,
) -> list[Launch]:
    """Plan the layer. Group sizes are positive for `QuantizedWeight`s alone, which `fused_experts` has checked."""
    tokens, width = planner.array("hidden_states", hidden_states, HALVES, (None, None)).shape
    dtype = hidden_states.dtype
    if w1_group_size <= 0:
        _check_arrays(planner, hidden_states, w1, w2)
        given = {"w1_scale": w1_scale, "w2_scale": w2_scale, "a1_scale": a1_scale, "a2_scale": a2_scale}
        for name, value in (given | {"block_shape": w1_group_size or None}).items():
            planner.require(w1.dtype == FP8 or value is None, name, f"goes with {FP8} weights, not {w1.dtype}")
        w1_group_size = w2_group_size = SCALE_BLOCK if w1_group_size else 0
    planner.array("topk_weights", topk_weights, ["float32", dtype])
    router = _router(planner, tokens, w1.shape[0], topk_weights, topk_ids, expert_map)
    planner.array("topk_weights", topk_weights, ["float32", dtype], topk_ids.shape)
    planner.output("out", out, [dtype], hidden_states.shape)
    if tokens == 0:
        return []

    middle = planner.workspace((router.pairs, w1.shape[1] // 2), dtype)
    results = planner.workspace((router.pairs, width), "float32")
    planned, sorted = [], _Sorted()
    for product in (
        _Product(1, hidden_states, w1, w1_scale, a1_scale, w1_order, w1_group_size, middle),
        _Product(2, middle, w2, w2_scale, a2_scale, w2_order, w2_group_size, results),
    ):
        _check_scales(planner, product)
        multiplying, summing, *_, quantising = planner.candidates(dtype=dtype, **product.kind.settings)
        if product.order:
            launch, product = _gather(planner, product, product.order, router)
            planned.append(launch)
        variant = _choose(planner, multiplying, product, router)
        if variant.params["Native"]:  # any other variant would lose precision by it, and gain no speed
            launch, product = _quantise(planner, quantising, product)
            planned.append(launch)
        if (block_m := gemm.tile_of(variant)[0]) not in (1, sorted.block_m):
            launch, sorted = _sort(planner, router, block_m, sorted)
            planned.append(launch)
        planned.append(_multiply(planner, variant, product, router, sorted, gate_first))
    vectorized = rows.aligned(out)
    arguments = (out, results, topk_weights, *router.arguments, out.strides[0], width)
    grid, block = rows.spread(tokens, packs := rows.packs(out, vectorized))
    if math.prod(grid) < planner.gpu.multiprocessors:  # smaller blocks reach more SMs
        grid, block = (tokens, ceil_div(packs, WARP)), (WARP, 1)
    return [*planned, planner.select(summing, aligned=vectorized).launch(grid, block, arguments)]


def _expert_shape(name: str, weight: Any) -> Any:
    """The experts, N and groups of a `QuantizedWeight`."""
    if not isinstance(weight, QuantizedWeight):
        raise ArgumentError(f"{_NAME}: {name} must come from jitcache.quantized_weight, since the other does.")
    if len(shape := weight.scales.shape) != 3:
        raise ArgumentError(f"{_NAME}: {name} is one layer's. Give quantized_weight a leading dimension of experts.")
    return shape


def _check_quantized(hidden_states: Any, w1: Any, w2: Any, fp8_options: Sequence[object]) -> None:
    """Check what the plan cannot see: it gets the arrays of a `QuantizedWeight`, whose rows are padded."""
    (experts, twice, _), (others, n, _) = _expert_shape("w1", w1), _expert_shape("w2", w2)
    for value in fp8_options:
        if value is not None:
            raise ArgumentError(
                f"{_NAME}: the scales and block_shape go with {FP8} weights. A quantized_weight holds its own scales."
            )
    width = shape_of(hidden_states, _INPUT_LABEL)[-1]
    if (w1.width, others, 2 * w2.width, n) != (width, experts, twice, width):
        raise ArgumentError(
            f"{_NAME}: for hidden_states of width {width}, w1 must take K = {width} to N = 2M, and w2 K = M to "
            f"N = {width}, for the same experts. w1 has {experts} experts of K = {w1.width} and N = {twice}, "
            f"and w2 {others} of K = {w2.width} and N = {n}."
        )


_AXES = {
    "dtype": Axis(HALVES),
    "fp8": Axis((False, True)),
    "bits": Axis((16, 4, 8), usual=(16, 4)),
    "group_multiple": gemm.GROUP_MULTIPLES,
}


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
    """Each token through its chosen experts' gated MLPs, summed by the router's weights.

    Args:
        hidden_states: (tokens, width).
        w1, w2: (experts, 2 * middle, width) and (experts, width, middle), in 16 bits or FP8; or both from
            `jitcache.quantized_weight`, for 4 or 8 bits.
        topk_weights, topk_ids: (tokens, top_k), from the router.
        w1_scale, w2_scale: float32, for FP8 weights: one for each expert, output channel or block.
        a1_scale, a2_scale: a fixed scale for each GEMM's input. By default it is computed for each row or block.
        block_shape: [128, 128], for block scales.
        expert_map: int32, from a global expert's id to its local one, or to -1.
        gate_first: whether the first half of w1 is the gate.
        out: where to write the result instead of a new array. It may be `hidden_states`.
    """
    if isinstance(w1, QuantizedWeight) or isinstance(w2, QuantizedWeight):
        _check_quantized(hidden_states, w1, w2, (w1_scale, w2_scale, a1_scale, a2_scale, block_shape))
        stored = (w1.scales, w2.scales, None, None, w1.order, w2.order, w1.group_size, w2.group_size)
        w1, w2 = w1.values, w2.values
    elif block_shape is None or block_shape in ([SCALE_BLOCK, SCALE_BLOCK], (SCALE_BLOCK, SCALE_BLOCK)):
        stored = (w1_scale, w2_scale, a1_scale, a2_scale, None, None, _BLOCK_SCALES if block_shape else 0, 0)
    else:
        raise ArgumentError(f"{_NAME}: block_shape must be [{SCALE_BLOCK}, {SCALE_BLOCK}], not {block_shape!r}.")
    out = empty(hidden_states, _INPUT_LABEL) if out is None else out
    fused_experts.run(hidden_states, w1, w2, topk_weights, topk_ids, *stored, expert_map, gate_first, out)
    return out
