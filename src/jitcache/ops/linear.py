"""A linear layer with 4-bit or FP8 weights."""

import math
from typing import Any, NamedTuple

from jitcache import structs
from jitcache.errors import ArgumentError
from jitcache.ops import gemm
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import HALVES, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.rows import ceil_div
from jitcache.ops.framework.variants import Candidates, Trait, Variant
from jitcache.ops.weights import REPACK, QuantizedWeight
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.structs import i32, i64

_NAME = "quantized_linear"

_LEAST_SPLIT_K = 512  # of K, for each block
_LARGE_BLOCKS = 96  # the large tile is used if it gives an H100 this many blocks,
_LARGE_TOKENS = 512  # or for this many tokens


class LinearLayout(NamedTuple):
    """As in kernels_src/quantized_linear.cu."""

    weight_stride: i64
    n: i32
    k: i32
    k_per_split: i32
    groups: i32
    group_reciprocal: i32
    band: i32


def _candidates(dtype: str, fp8: bool) -> list[Candidates]:
    product = gemm.Gemm(_NAME, {"T": dtype, "Fp8": fp8}, dtype, 8 if fp8 else 4).candidates()
    summing = [Variant("the only one", "split_k_sum", {"T": dtype})]
    gathering = [] if fp8 else [[Variant("the only one", "gather_columns", {})]]
    return [product, summing, [REPACK], *gathering]  # so that to warm this operator is to warm `quantized_weight`


def _select(planner: Planner, candidates: Candidates, tokens: int, n: int, aligned: bool) -> Variant:
    large_blocks = ceil_div(tokens, gemm.LARGE.block_m) * ceil_div(n, gemm.LARGE.block_n)
    many = tokens >= _LARGE_TOKENS or (
        tokens > gemm.MEDIUM.block_m and large_blocks >= planner.gpu.scaled(_LARGE_BLOCKS)
    )
    traits = {
        Trait.ONE_TOKEN: tokens == 1,
        Trait.UP_TO_8_TOKENS: tokens <= 8,
        Trait.UP_TO_16_TOKENS: tokens <= 16,
        Trait.UP_TO_32_TOKENS: tokens <= 32,
        Trait.MANY_TOKENS: many,
    }
    return planner.select(candidates, traits, aligned=aligned)


def _plan(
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
    dtype, (n, groups) = planner.array("input", input, HALVES).dtype, scales.shape
    planner.array("input", input, HALVES, (*input.shape[:-1], width))
    planner.output("out", out, [dtype], (*input.shape[:-1], n))
    if bias is not None:
        planner.array("bias", bias, [dtype], (n,))
    if not (tokens := rows.count(input)):
        return []

    product, summing, _, *gathering = planner.candidates(dtype=dtype, fp8=weight.dtype == gemm.FP8)
    planned = []
    if order:
        gathered = planner.workspace((*input.shape[:-1], order.size), dtype)
        arguments = (gathered, input, order, rows.describe(planner, "input", input), order.size)
        planned.append(planner.select(gathering[0]).launch(*rows.spread(tokens, order.size), arguments))
        input = gathered

    k = input.shape[-1]
    variant = _select(planner, product, tokens, n, rows.aligned(input, weight))
    block_m = gemm.tile_of(variant)[0]
    grid, band = gemm.grid(variant, ceil_div(tokens, block_m), n)
    splits = max(min(gemm.splits(planner.gpu, variant, math.prod(grid)), k // _LEAST_SPLIT_K), 1)
    k_per_split = ceil_div(k, splits * gemm.SCALE_BLOCK) * gemm.SCALE_BLOCK
    splits = ceil_div(k, k_per_split)
    grid = grid[0], splits, grid[2]
    partials = planner.workspace((splits, tokens, n), "float32") if splits > 1 else None
    reciprocal = ceil_div(1 << 32, group_size) * (groups > 1)
    layout = LinearLayout(weight.strides[0], n, k, k_per_split, groups, reciprocal, band)
    operands = (out, partials, input, weight, scales, bias)
    block = gemm.threads(planner.gpu, variant, grid, weight.shape[1] * weight.itemsize)
    located = rows.describe(planner, "input", input, out)
    planned.append(variant.launch(grid, block, (*operands, located, structs.pack(layout))))
    if partials:
        to_sum = (out, partials, bias, rows.describe(planner, "out", out), n, splits)
        planned.append(planner.select(summing).launch(*rows.spread(tokens, n), to_sum))
    return planned


@operator(Spec(_plan, ["out"], _candidates, {"dtype": Axis(HALVES), "fp8": Axis((False, True))}))
def quantized_linear(input: Any, weight: QuantizedWeight, bias: Any = None, out: Any = None) -> Any:
    """input @ W + bias, for 4-bit or FP8 weights. The input is not quantised, and sums are in float32.

    Args:
        input: (..., K), in float16 or bfloat16.
        weight: from `jitcache.quantized_weight`.
        bias: (N), in the input's dtype.
        out: where to write the (..., N) result instead of a new array.
    """
    if not isinstance(weight, QuantizedWeight):
        raise ArgumentError(
            f"{_NAME}: weight must come from jitcache.quantized_weight, not be a {type(weight).__name__}."
        )
    label = f"{_NAME}: input"
    leading, n = tuple(shape_of(input, label)[:-1]), weight.scales.shape[0]
    out = empty(input, label, (*leading, n)) if out is None else out
    quantized_linear.run(input, *weight, bias, out)
    return out
