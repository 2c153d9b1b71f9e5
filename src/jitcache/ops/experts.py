"""A mixture-of-experts layer: group the tokens, two grouped products, and a weighted sum."""

import struct
from typing import Any, NamedTuple

from jitcache.errors import ArgumentError
from jitcache.ops import rows
from jitcache.ops.call import Call, Launch, shape_of
from jitcache.ops.dispatch import launches
from jitcache.ops.operator import HALVES, Axis, operator
from jitcache.ops.rows import WARP, ceil_div
from jitcache.ops.variants import Ladder, Variant, by_alignment
from jitcache.runtime.arrays import Array
from jitcache.runtime.buffers import empty, workspace

_NAME = "fused_experts"
_FP8 = "float8_e4m3fn"
_BLOCK = 128  # of a block scale, both ways
_NATIVE_FP8 = (89, 120, 121)  # on sm_90 and sm_100, FP8 `mma.sync` is only conversions and a 16-bit one

# As in kernels_src/experts_product.cu.
_TILE_ROWS, _WEIGHT_ROWS, _ROW_BYTES, _PRODUCT_THREADS = 16, 64, 144, 128


def _product_ladder(dtype: str, fp8: bool, gated: bool) -> Ladder:
    def variant(label: str, tiles: int, stages: int, *when: str, native: bool = False, **needs: Any) -> Variant:
        params: dict[str, Any] = {
            "T": dtype,
            "Fp8": fp8,
            "Native": native,
            "Gated": gated,
            "Tiles": tiles,
            "Stages": stages,
        }
        shared_bytes = stages * (tiles * _TILE_ROWS + _WEIGHT_ROWS) * _ROW_BYTES
        label = f"{label}, {tiles * _TILE_ROWS} tokens"
        return Variant(
            label, "experts_product", params | {"Wide": "aligned" in when}, when, shared_bytes=shared_bytes, **needs
        )

    # Two blocks of the first fill an H100's shared memory; one would not fit in an L4's.
    ladder = [variant("Hopper's deep pipeline", 1, 9, "aligned", "few", only_sms=(90,))]
    for tiles, stages, when in ((1, 4, ("aligned", "few")), (4, 3, ("aligned",))):
        if fp8:
            ladder.append(variant("FP8 tensor cores", tiles, stages, *when, native=True, only_sms=_NATIVE_FP8))
        ladder.append(variant("16-bit tensor cores", tiles, stages, *when, min_sm=80))
    return [*ladder, variant("CUDA cores", 2, 2, "aligned"), variant("single elements", 2, 2)]


def _ladders(dtype: str, fp8: bool) -> list[Ladder]:
    products = [_product_ladder(dtype, fp8, gated) for gated in (True, False)]
    rest = [[Variant("the only one", "experts_group", {})], by_alignment("experts_sum", T=dtype)]
    return [*products, *rest, *[by_alignment("quantize", T=dtype)] * fp8]


class _Product(NamedTuple):
    number: int  # as in the arguments' names
    input: Array
    weights: Array
    weight_scale: Array | None
    input_scale: Array | None
    quantised: Array | None  # the input, and its scales
    scales: Array | None
    out: Array


def _weight_scale_layout(call: Call, product: _Product, blockwise: bool) -> tuple[int, int, int]:
    """The strides between experts and between rows of scales, and log2 of the weight rows that share one."""
    name, (experts, count, depth) = f"w{product.number}_scale", product.weights.shape
    scale = call.array(name, product.weight_scale, ["float32"])
    if blockwise:
        call.array(name, scale, ["float32"], (experts, ceil_div(count, _BLOCK), ceil_div(depth, _BLOCK)))
        return scale.strides[0], scale.strides[1], _BLOCK.bit_length() - 1
    if scale.shape[0] == scale.size == experts:
        return scale.strides[0], 0, 0
    per_channel = scale.shape in ((experts, count), (experts, count, 1))
    call.require(
        per_channel, name, f"must be ({experts},) or ({experts}, {count}) without block_shape, not {scale.shape}"
    )
    return scale.strides[0], scale.strides[1], 0


def _quantise(call: Call, ladder: Ladder, product: _Product, blockwise: bool) -> Launch:
    input, fixed, name = product.input, product.input_scale, f"a{product.number}_scale"
    if fixed is not None:
        call.require(isinstance(fixed, Array) and fixed.size == 1, name, "must be an array of one element")
        call.array(name, fixed._replace(shape=(1,), strides=(1,)), ["float32"])
    count, width = input.shape
    group, warps = _BLOCK if blockwise else width, rows.THREADS // WARP
    arguments = (product.quantised, product.scales, input, fixed, count, input.strides[0], width, group)
    grid = ceil_div(count * ceil_div(width, group), warps)
    return Launch(call.select(ladder, aligned=rows.aligned(input)), grid, (WARP, warps), arguments)


def _multiply(
    call: Call, ladder: Ladder, product: _Product, groups: Array, tokens: int, gate_first: bool, blockwise: bool
) -> Launch:
    input, weights, (pairs, columns) = product.quantised or product.input, product.weights, product.out.shape
    (experts, _, depth), gated = weights.shape, product.number == 1
    few = tokens <= _TILE_ROWS or pairs <= experts * _TILE_ROWS // 2
    variant = call.select(ladder, aligned=rows.aligned(input, weights), few=few)
    *scale_strides, shift = _weight_scale_layout(call, product, blockwise) if product.quantised else (0, 0, 0)
    halves = (0, 0) if not gated else (0, columns) if gate_first else (columns, 0)
    sizes = (experts, columns, depth, pairs // input.shape[0], *halves, shift, blockwise)
    layout = struct.pack("<5q8i", input.strides[0], *weights.strides[:2], *scale_strides, *sizes)  # ProductLayout
    # The most row tiles that any routing needs: each active expert may leave one part full.
    row_tiles = min(pairs // (int(variant.params["Tiles"]) * _TILE_ROWS) + experts, pairs)
    grid = row_tiles * ceil_div(columns, _WEIGHT_ROWS // 2 if gated else _WEIGHT_ROWS)
    arguments = (product.out, input, weights, product.scales, product.weight_scale, groups, layout)
    return Launch(variant, grid, _PRODUCT_THREADS, arguments)


def _plan(
    call: Call,
    hidden_states: Array,
    w1: Array,
    w2: Array,
    topk_weights: Array,
    topk_ids: Array,
    w1_scale: Array | None,
    w2_scale: Array | None,
    a1_scale: Array | None,
    a2_scale: Array | None,
    expert_map: Array | None,
    blockwise: bool,
    gate_first: bool,
    out: Array,
    groups: Array,
    middle: Array,
    results: Array,
    input_fp8: Array | None,
    input_scales: Array | None,
    middle_fp8: Array | None,
    middle_scales: Array | None,
) -> list[Launch]:
    dtype, (tokens, width) = hidden_states.dtype, call.array("hidden_states", hidden_states, HALVES, (None, None)).shape
    experts, twice, _ = call.array("w1", w1, [dtype, _FP8], (None, None, width)).shape
    call.require(twice % 2 == 0 and w1.size, "w1", f"must have gate and up halves, and not be empty; it is {w1.shape}")
    call.array("w2", w2, [w1.dtype], (experts, width, twice // 2))
    _, top_k = call.array("topk_ids", topk_ids, ["int32", "int64"], (tokens, None)).shape
    call.require(top_k and tokens * top_k < 1 << 30, "topk_ids", f"cannot have the shape {topk_ids.shape}")
    call.array("topk_weights", topk_weights, ["float32", dtype], topk_ids.shape)
    map_size = 0 if expert_map is None else call.array("expert_map", expert_map, ["int32"], (None,)).size
    call.require(expert_map is None or map_size, "expert_map", "is empty")
    call.output("out", out, [dtype], hidden_states.shape)
    fp8 = w1.dtype == _FP8
    given = {"w1_scale": w1_scale, "w2_scale": w2_scale, "a1_scale": a1_scale, "a2_scale": a2_scale}
    for name, value in (given | {"block_shape": blockwise or None}).items():
        call.require(fp8 or value is None, name, f"goes with {_FP8} weights, not {w1.dtype}")
    if tokens == 0:
        return []

    first, second, grouping, summing, *quantising = call.ladders(_ladders, dtype=dtype, fp8=fp8)
    sizes = (tokens, top_k, experts, map_size, topk_ids.itemsize // 4, topk_weights.dtype == "float32")
    routing = struct.pack("<2q6i", topk_ids.strides[0], topk_weights.strides[0], *sizes)  # Routing
    warps = min(ceil_div(tokens * top_k, 4 * WARP), WARP)
    planned = [Launch(call.select(grouping), experts, warps * WARP, (groups, topk_ids, expert_map, routing))]
    for ladder, product in (
        (first, _Product(1, hidden_states, w1, w1_scale, a1_scale, input_fp8, input_scales, middle)),
        (second, _Product(2, middle, w2, w2_scale, a2_scale, middle_fp8, middle_scales, results)),
    ):
        planned += [_quantise(call, each, product, blockwise) for each in quantising]
        planned.append(_multiply(call, ladder, product, groups, tokens, gate_first, blockwise))
    wide = rows.aligned(out)
    arguments = (out, results, topk_weights, topk_ids, expert_map, routing, out.strides[0], width)
    return [
        *planned,
        Launch(call.select(summing, aligned=wide), *rows.spread(tokens, rows.packs(out, wide)), arguments),
    ]


_WORKSPACES = ["groups", "middle", "results", "input_fp8", "input_scales", "middle_fp8", "middle_scales"]
_launch = launches(_NAME, _plan, mutates=["out", *_WORKSPACES], in_place=("out", "hidden_states"))


@operator(_ladders, dtype=Axis(HALVES), fp8=Axis((False, True)))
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
    """Each token through its chosen experts' gated MLPs, with FP8 or 16-bit weights, summed by the router's weights."""
    like, label = hidden_states, f"{_NAME}: hidden_states"
    if block_shape is not None and block_shape not in ([_BLOCK, _BLOCK], (_BLOCK, _BLOCK)):
        raise ArgumentError(f"{_NAME}: block_shape must be [{_BLOCK}, {_BLOCK}], not {block_shape!r}.")
    tokens, width = shape_of(like, label, 2)[:2]
    experts, twice = shape_of(w1, f"{_NAME}: w1", 3)[:2]
    pairs = tokens * shape_of(topk_ids, f"{_NAME}: topk_ids", 2)[1]
    out = empty(like, label) if out is None else out
    workspaces = [
        workspace(like, label, (experts + 1 + pairs,), "int32"),
        workspace(like, label, (pairs, twice // 2)),
        workspace(like, label, (pairs, width), "float32"),
    ]
    for count, depth in ((tokens, width), (pairs, twice // 2)):
        if w1.dtype == like.dtype:
            workspaces += [None, None]
        else:
            scales = (count, ceil_div(depth, _BLOCK) if block_shape else 1)
            workspaces += [workspace(like, label, (count, depth), "uint8"), workspace(like, label, scales, "float32")]
    scales_given = (w1_scale, w2_scale, a1_scale, a2_scale)
    _launch(
        like, w1, w2, topk_weights, topk_ids, *scales_given, expert_map, bool(block_shape), gate_first, out, *workspaces
    )
    return out
