"""Normalisation over the last dimension."""

from functools import partial
from typing import Any

from jitcache.driver_api import MAX_THREADS
from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import FLOATS, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.rows import WARP, ceil_div
from jitcache.ops.framework.variants import Candidates, by_alignment
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch
from jitcache.templates.builtin import constant

_HELD_VECTORS, _HELD_SCALARS = (constant("include/norm.cuh", name) for name in ("kHeldVectors", "kHeldScalars"))

_WEIGHT_DTYPES = {dtype: tuple(dict.fromkeys([dtype, "float32"])) for dtype in FLOATS}
_RMS_AXES = {"dtype": Axis(FLOATS), "float32_weight": Axis((False, True), usual=(False,))}
_AFFINE_AXES = {"dtype": Axis(FLOATS), "float32_weight": Axis((False, True))}


def _rms_candidates(template: str, dtype: str, float32_weight: bool) -> list[Candidates]:
    """A call takes the first. The usual weight is always listed too, so that warming both takes one setting."""
    weights = [True, False] if float32_weight and dtype != "float32" else [False]
    return [by_alignment(template, T=dtype, Float32Weight=each) for each in weights]


def _affine_candidates(template: str, dtype: str, float32_weight: bool) -> list[Candidates]:
    return [by_alignment(template, T=dtype, W="float32" if float32_weight else dtype)]


def _launch(
    planner: Planner,
    candidates: Candidates,
    arrays: tuple[Operand | None, ...],
    strided: tuple[Operand, Operand],
    *rest: object,
) -> list[Launch]:
    """Plan a norm's launch. A row gets enough threads to stay in their registers, and short rows share a block."""
    input, vectorized = strided[0], rows.aligned(*arrays)
    packs = rows.packs(input, vectorized)
    if packs <= WARP:
        threads = 1 << (packs - 1).bit_length()
    else:
        wanted = max(ceil_div(packs, _HELD_VECTORS if vectorized else _HELD_SCALARS), min(packs, rows.THREADS))
        threads = min(ceil_div(wanted, WARP) * WARP, MAX_THREADS)
    rows_per_block = max(rows.THREADS // threads, 1)
    grid, block = ceil_div(rows.count(input), rows_per_block), (threads, rows_per_block)
    arguments = (*arrays, rows.describe(planner, "input", *strided), input.shape[-1], *rest)
    return [planner.select(candidates, aligned=vectorized).launch(grid, block, arguments)]


def _candidates_for(planner: Planner, input: Operand, weight: Operand | None) -> Candidates:
    return planner.candidates(dtype=input.dtype, float32_weight=weight is not None and weight.dtype != input.dtype)[0]


def _checked_shift(planner: Planner, input: Operand, weight: Operand | None, shift: float) -> float:
    """What the kernel adds to each weight. It reads a missing weight as zeros."""
    if weight is None:
        planner.array("input", input, FLOATS)
        return 1.0
    _check_affine(planner, input, weight, None)
    return shift


def _plan_rms(
    shift: float, planner: Planner, input: Operand, weight: Operand | None, eps: float, out: Operand
) -> list[Launch]:
    shift = _checked_shift(planner, input, weight, shift)
    planner.output("out", out, [input.dtype], input.shape)
    eps = planner.number("eps", eps, least=0)
    if input.size == 0:
        return []
    candidates = _candidates_for(planner, input, weight)
    return _launch(planner, candidates, (out, input, weight), (input, out), eps, shift)


def _plan_fused(
    shift: float, planner: Planner, input: Operand, residual: Operand, weight: Operand | None, eps: float
) -> list[Launch]:
    shift = _checked_shift(planner, input, weight, shift)
    planner.output("input", input, [input.dtype], input.shape)
    planner.output("residual", residual, [input.dtype], input.shape)
    eps = planner.number("eps", eps, least=0)
    if input.size == 0:
        return []
    candidates = _candidates_for(planner, input, weight)
    return _launch(planner, candidates, (input, residual, weight), (input, residual), eps, shift)


def _check_affine(planner: Planner, input: Operand, weight: Operand, bias: Operand | None) -> None:
    planner.array("input", input, FLOATS)
    planner.array("weight", weight, _WEIGHT_DTYPES[input.dtype], input.shape[-1:])
    if bias is not None:
        planner.array("bias", bias, [weight.dtype], weight.shape)


def _plan_layer(
    planner: Planner, input: Operand, weight: Operand, bias: Operand | None, eps: float, out: Operand
) -> list[Launch]:
    _check_affine(planner, input, weight, bias)
    planner.output("out", out, [input.dtype], input.shape)
    eps = planner.number("eps", eps, least=0)
    if input.size == 0:
        return []
    candidates = _candidates_for(planner, input, weight)
    return _launch(planner, candidates, (out, input, weight, bias), (input, out), eps)


def _plan_residual(
    planner: Planner,
    input: Operand,
    residual: Operand | None,
    weight: Operand,
    bias: Operand | None,
    eps: float,
    is_rms: bool,
    out: Operand,
    total: Operand | None,
    means: Operand,
    scales: Operand,
) -> list[Launch]:
    _check_affine(planner, input, weight, bias)
    if residual is not None:
        planner.array("residual", residual, [input.dtype], input.shape)
    eps = planner.number("eps", eps, least=0)
    if input.size == 0:
        return []
    candidates = _candidates_for(planner, input, weight)
    arrays = (out, total, input, residual, weight, bias)
    return _launch(planner, candidates, arrays, (input, residual or input), means, scales, eps, bool(is_rms))


def _rms_spec(shift: float) -> Spec:
    candidates = partial(_rms_candidates, "rmsnorm")
    return Spec(partial(_plan_rms, shift), ["out"], candidates, _RMS_AXES, in_place=("out", "input"))


def _fused_spec(shift: float) -> Spec:
    candidates = partial(_rms_candidates, "fused_add_rmsnorm")
    return Spec(partial(_plan_fused, shift), ["input", "residual"], candidates, _RMS_AXES)


@operator(_rms_spec(0.0))
def rmsnorm(input: Any, weight: Any, eps: float = 1e-6, out: Any = None) -> Any:
    """input / sqrt(mean(input ** 2) + eps) * weight, over the last dimension.

    Args:
        input: (..., width), of float16, bfloat16 or float32.
        weight: (width,), of the same dtype or float32; or None, for no scaling.
        out: where to write the result instead of a new array. It may be `input`.
    """
    if out is None:
        return rmsnorm.run_into_new(input, weight, eps)
    rmsnorm.run(input, weight, eps, out)
    return out


@operator(_rms_spec(1.0))
def gemma_rmsnorm(input: Any, weight: Any, eps: float = 1e-6, out: Any = None) -> Any:
    """rmsnorm with 1 + weight."""
    if out is None:
        return gemma_rmsnorm.run_into_new(input, weight, eps)
    gemma_rmsnorm.run(input, weight, eps, out)
    return out


@operator(_fused_spec(0.0))
def fused_add_rmsnorm(input: Any, residual: Any, weight: Any, eps: float = 1e-6) -> None:
    """Write input + residual to residual, and the rmsnorm of that sum to input.

    Args:
        input, residual: (..., width), of one dtype.
        weight: (width,), of that dtype or float32; or None, for no scaling.
    """
    fused_add_rmsnorm.run(input, residual, weight, eps)


@operator(_fused_spec(1.0))
def gemma_fused_add_rmsnorm(input: Any, residual: Any, weight: Any, eps: float = 1e-6) -> None:
    """fused_add_rmsnorm with 1 + weight."""
    gemma_fused_add_rmsnorm.run(input, residual, weight, eps)


@operator(Spec(_plan_layer, ["out"], partial(_affine_candidates, "layernorm"), _AFFINE_AXES, ("out", "input")))
def layernorm(input: Any, weight: Any, bias: Any = None, eps: float = 1e-6, out: Any = None) -> Any:
    """(input - mean) / sqrt(variance + eps) * weight + bias, over the last dimension.

    Args:
        input: (..., width).
        weight, bias: (width,), both of the input's dtype or both float32.
        out: where to write the result instead of a new array. It may be `input`.
    """
    if out is None:
        return layernorm.run_into_new(input, weight, bias, eps)
    layernorm.run(input, weight, bias, eps, out)
    return out


@operator(
    Spec(
        _plan_residual, ["out", "total", "means", "scales"], partial(_affine_candidates, "residual_norm"), _AFFINE_AXES
    )
)
def residual_norm(
    input: Any, residual: Any, weight: Any, bias: Any = None, eps: float = 1e-6, is_rms: bool = False
) -> tuple[Any, Any, Any, Any]:
    """The layer or RMS norm of input + residual, that sum, and each row's mean and 1 / sigma.

    Args:
        input, residual: (..., width). If `residual` is None, so is the sum.
        weight, bias: as for `layernorm`.
        is_rms: do not subtract the mean.
    """
    label = "residual_norm: input"
    leading = shape_of(input, label)[:-1]
    out, total = empty(input, label), None if residual is None else empty(input, label)
    means, scales = empty(input, label, leading, "float32"), empty(input, label, leading, "float32")
    residual_norm.run(input, residual, weight, bias, eps, is_rms, out, total, means, scales)
    return out, total, means, scales
