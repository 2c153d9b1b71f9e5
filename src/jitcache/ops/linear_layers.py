"""Linear layers, with 16-bit, integer or FP8 weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitcache import structs
from jitcache.compiler.gpus import MMA
from jitcache.errors import ArgumentError
from jitcache.ops import gemm
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Gpu, Operand, Planner, shape_of
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.framework.variants import TOKEN_BOUNDS, Candidates, Trait, Variant
from jitcache.ops.weights import REPACK, QuantizedWeight
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64
from jitcache.templates.block import Value

FEW_TOKENS = 8  # the most that the setting `few_tokens` covers
_LEAST_SPLIT_K = 512  # for a block on tensor cores to pay for its start and its partial sums
_LARGE_BLOCKS = 96  # the large tile is used if it gives an H100 this many blocks,
_LARGE_TOKENS = 512  # or for this many tokens
_LARGE_GAIN = 1.04  # the padding that it is worth before sm_80
_GEMV_PRODUCTS = 150_000  # for each SM: what a GEMV gets through in the time of a split GEMM's second launch


class LinearLayout(NamedTuple):
    """As in kernels_src/quantized_linear.cu."""

    weight_stride: i64
    n: i32
    k: i32
    k_per_split: i32
    groups: i32
    group_reciprocal: i32
    band: i32


def _only(template: str, **params: Value) -> Candidates:
    return [Variant("the only one", template, params)]


def _multiplying(dtype: str, weights: gemm.Weights) -> list[Candidates]:
    product = gemm.Gemm("quantized_linear", {"T": dtype}, dtype, weights).candidates(prescaled=True)
    found = [product, _only("split_k_sum", T=dtype)]
    if any(gemm.is_prescaled(each.params) for each in product):
        found.append(_only("scale_inputs", T=dtype, Bits=weights.bits))
    return found


def _dense_candidates(dtype: str, few_tokens: bool) -> list[Candidates]:
    """With `few_tokens`, a tile does not ask for the bounds that always hold, and so it hides the larger tiles."""
    product, summing = _multiplying(dtype, gemm.Weights())
    if few_tokens:
        given = gemm.token_traits(FEW_TOKENS)
        small = [each for each in product if Trait.MANY_TOKENS not in each.when]
        product = [each._replace(when=tuple(trait for trait in each.when if not given.get(trait))) for each in small]
    return [product, summing]


def _quantized_candidates(dtype: str, fp8: bool, bits: int, group_multiple: int) -> list[Candidates]:
    """With the repack, so that to warm this operator is to warm `quantized_weight`."""
    gathering = [] if fp8 else [_only("gather_columns")]
    return [*_multiplying(dtype, gemm.Weights(fp8, bits, group_multiple)), [REPACK], *gathering]


class _Layer(NamedTuple):
    input: Operand
    weight: Operand
    bias: Operand | None
    out: Operand
    scales: Operand | None = None
    group_size: int = 1


def _check(planner: Planner, layer: _Layer, width: int) -> None:
    input, n = planner.array("input", layer.input, HALVES), layer.weight.shape[0]
    planner.array("input", input, HALVES, (*input.shape[:-1], width))
    planner.output("out", layer.out, [input.dtype], (*input.shape[:-1], n))
    if layer.bias is not None:
        planner.array("bias", layer.bias, [input.dtype], (n,))


def _timed_guesses(gpu: Gpu, tokens: int, n: int) -> dict[Trait, bool]:
    """The guesses from sm_80, as timed on Hopper."""
    large_blocks = ceil_div(tokens, gemm.LARGE.block_m) * ceil_div(n, gemm.LARGE.block_n)
    many = tokens >= _LARGE_TOKENS or (tokens > gemm.MEDIUM.block_m and large_blocks >= gpu.scaled(_LARGE_BLOCKS))
    return gemm.token_traits(tokens) | {Trait.MANY_TOKENS: many}


def _counted_guesses(planner: Planner, candidates: Candidates, tokens: int, k: int, n: int) -> dict[Trait, bool]:
    """The guesses before sm_80, where arithmetic sets the pace: tiles should have little padding, and fill each SM."""

    def guesses(share: int, many: bool = False) -> dict[Trait, bool]:
        return gemm.token_traits(share) | {Trait.MANY_TOKENS: many}

    def padded_rows_and_blocks(traits: dict[Trait, bool]) -> tuple[int, float]:
        """With K split as far as it goes. A GEMV always has enough blocks."""
        variant = planner.select(candidates, traits, aligned=True)
        block_m, block_n = gemm.tile_of(variant)
        blocks = ceil_div(tokens, block_m) * ceil_div(n, block_n) * max(_most_splits(variant, k), 1)
        return ceil_div(tokens, block_m) * block_m, math.inf if gemm.is_gemv(variant.params) else blocks

    sms = planner.gpu.multiprocessors
    share = ceil_div(
        tokens, ceil_div(tokens, gemm.MEDIUM.block_m)
    )  # so 65 tokens take two small tiles, and not two of 64 rows
    padded, blocks = padded_rows_and_blocks(guesses(share))
    if blocks < math.inf and tokens <= FEW_TOKENS and tokens * k * n <= sms * _GEMV_PRODUCTS:
        return guesses(2)
    large_padded, _ = padded_rows_and_blocks(large := guesses(share, many=True))
    is_large = tokens >= _LARGE_TOKENS or tokens * n >= sms * gemm.LARGE.block_m * gemm.LARGE.block_n
    if is_large and large_padded <= padded * _LARGE_GAIN:
        return large
    for smaller in (bound for bound in reversed(TOKEN_BOUNDS) if gemm.SMALL.block_m <= bound < share):
        if blocks < sms:
            share, (_, blocks) = smaller, padded_rows_and_blocks(guesses(smaller))
    return guesses(share)


def _choose(planner: Planner, candidates: Candidates, input: Operand, weight: Operand) -> Variant:
    tokens, k, n = rows.count(input), input.shape[-1], weight.shape[0]
    if MMA in planner.gpu.caps.features:
        guesses = _timed_guesses(planner.gpu, tokens, n)
    else:
        guesses = _counted_guesses(planner, candidates, tokens, k, n)
    guesses |= gemm.row_traits(weight)
    sizes, aligned = {"n": n, "k": k}, rows.aligned(input, weight)
    return planner.choose(candidates, guesses, sizes=sizes, counts={"tokens": tokens}, aligned=aligned)


def _most_splits(variant: Variant, k: int) -> int:
    return k // (_LEAST_SPLIT_K if variant.params["TensorCores"] else gemm.SCALE_BLOCK)


def _prescale(planner: Planner, candidates: Candidates, input: Operand) -> tuple[Launch, Operand]:
    k, rows_per_block = input.shape[-1], rows.THREADS // rows.WARP
    warps, size = gemm.prescaled_row(k)
    scaled = planner.workspace((*input.shape[:-1], size), "int8")
    grid, arguments = (
        (ceil_div(rows.count(input), rows_per_block), warps),
        (scaled, input, rows.describe(planner, "input", input), k),
    )
    return planner.select(candidates).launch(grid, (rows.WARP, rows_per_block), arguments), scaled


def _multiply(planner: Planner, kernels: Sequence[Candidates], layer: _Layer) -> list[Launch]:
    """`kernels` begin with those of `_multiplying`."""
    product, summing, *others = kernels
    input, weight, bias, out, scales, group_size = layer
    tokens, k, n = rows.count(input), input.shape[-1], weight.shape[0]
    variant = _choose(planner, product, input, weight)
    planned = []
    if gemm.is_prescaled(variant.params):
        scaling, input = _prescale(planner, others[0], input)
        planned.append(scaling)
    block_m = gemm.tile_of(variant)[0]
    grid, band = gemm.grid(variant, ceil_div(tokens, block_m), n)
    most = _most_splits(variant, k)
    k_per_split = gemm.k_per_split(k, planner.splits(gemm.splits(planner.gpu, variant, math.prod(grid), k, most), most))
    splits = ceil_div(k, k_per_split)
    grid = grid[0], splits, grid[2]
    partials = planner.workspace((splits, tokens, n + n % 2), "float32") if splits > 1 else None
    groups = scales.shape[1] if scales else 1
    layout = LinearLayout(weight.strides[0], n, k, k_per_split, groups, gemm.group_reciprocal(group_size, groups), band)
    operands = (out, partials, input, weight, scales, bias)
    block = gemm.threads(planner.gpu, variant, grid, weight.shape[1] * weight.itemsize)
    located = rows.describe(planner, "input", input, out)
    planned.append(variant.launch(grid, block, (*operands, located, structs.pack(layout))))
    if partials:
        to_sum = (out, partials, bias, rows.describe(planner, "out", out), n, splits)
        planned.append(planner.select(summing).launch(*rows.spread(tokens, n), to_sum))
    return planned


def _plan_dense(planner: Planner, input: Operand, weight: Operand, bias: Operand | None, out: Operand) -> list[Launch]:
    dtype, layer = planner.array("input", input, HALVES).dtype, _Layer(input, weight, bias, out)
    _, k = planner.array("weight", weight, [dtype], (None, None)).shape
    planner.require(k, "weight", f"has the shape {weight.shape}, and so nothing to sum over")
    _check(planner, layer, k)
    if not out.size:
        return []
    return _multiply(planner, planner.candidates(dtype=dtype, few_tokens=rows.count(input) <= FEW_TOKENS), layer)


def _plan_quantized(
    planner: Planner,
    input: Operand,
    weight: Operand,
    scales: Operand,
    order: Operand | None,
    width: int,
    group_size: int,
    bias: Operand | None,
    out: Operand,
) -> list[Launch]:
    planner.require(len(weight.shape) == 2, "weight", "is that of experts, which fused_experts takes")
    _check(planner, layer := _Layer(input, weight, bias, out, scales, group_size), width)
    if not (tokens := rows.count(input)):
        return []

    weights = gemm.Weights.of(weight.dtype, group_size, scales.shape[1])
    kernels = planner.candidates(dtype=input.dtype, **weights.settings)
    if not order:
        return _multiply(planner, kernels, layer)
    gathered = planner.workspace((*input.shape[:-1], order.size), input.dtype)
    arguments = (gathered, input, order, rows.describe(planner, "input", input), order.size)
    gather = planner.select(kernels[-1]).launch(*rows.spread(tokens, order.size), arguments)
    return [gather, *_multiply(planner, kernels, layer._replace(input=gathered))]


def _new_result(input: Any, label: str, n: int) -> Any:
    return empty(input, label, (*shape_of(input, label)[:-1], n))


_DENSE_AXES = {"dtype": Axis(HALVES), "few_tokens": Axis((False, True), usual=(False,))}


@operator(Spec(_plan_dense, ["out"], _dense_candidates, _DENSE_AXES))
def linear(input: Any, weight: Any, bias: Any = None, out: Any = None) -> Any:
    """input @ weight.T + bias, with sums in float32. Use it where cuBLAS is slow or absent.

    Args:
        input: (..., K), in float16 or bfloat16.
        weight: (N, K), in the input's dtype.
        bias: (N), in the input's dtype.
        out: where to write the (..., N) result instead of a new array.
    """
    if out is None:
        out = _new_result(input, "linear: input", shape_of(weight, "linear: weight", 2)[0])
    linear.run(input, weight, bias, out)
    return out


_QUANTIZED_AXES = {
    "dtype": Axis(HALVES),
    "fp8": Axis((False, True)),
    "bits": Axis((4, 8), usual=(4,)),
    "group_multiple": gemm.GROUP_MULTIPLES,
}


@operator(Spec(_plan_quantized, ["out"], _quantized_candidates, _QUANTIZED_AXES))
def quantized_linear(input: Any, weight: QuantizedWeight, bias: Any = None, out: Any = None) -> Any:
    """input @ W + bias, for integer or FP8 weights. The input keeps its precision, and sums are in float32.

    Args:
        input: (..., K), in float16 or bfloat16.
        weight: from `jitcache.quantized_weight`.
        bias: (N), in the input's dtype.
        out: where to write the (..., N) result instead of a new array.
    """
    if not isinstance(weight, QuantizedWeight):
        raise ArgumentError(
            f"quantized_linear: weight must come from jitcache.quantized_weight, not be a {type(weight).__name__}."
        )
    if out is None:
        out = _new_result(input, "quantized_linear: input", weight.scales.shape[0])
    quantized_linear.run(input, *weight, bias, out)
    return out
