"""Normalisation over the last dimension."""

import functools
from typing import Any

from jitcache.ops import rows
from jitcache.ops.call import Call, Launch, shape_of
from jitcache.ops.dispatch import launches
from jitcache.ops.operator import FLOATS, Axis, operator
from jitcache.ops.rows import WARP, ceil_div
from jitcache.ops.variants import Ladder, by_alignment
from jitcache.runtime.arrays import Array
from jitcache.runtime.buffers import empty

# As in kernels_src/include/norm.cuh.
_MAX_THREADS = 1024
_HELD = {True: 2, False: 8}  # the packs that a thread keeps in registers, on the wide and the narrow path

_FLOAT32_WEIGHT = Axis((False, True), usual=(False,))


def _rms_ladders(dtype: str, float32_weight: bool = False) -> list[Ladder]:
    if float32_weight and dtype != "float32":
        return [by_alignment("mixed_rmsnorm", T=dtype, Fused=False)]
    return [by_alignment("rmsnorm", T=dtype)]


def _fused_ladders(dtype: str, float32_weight: bool = False) -> list[Ladder]:
    if float32_weight and dtype != "float32":
        return [by_alignment("mixed_rmsnorm", T=dtype, Fused=True)]
    return [by_alignment("fused_add_rmsnorm", T=dtype)]


def _layer_ladders(dtype: str, float32_weight: bool) -> list[Ladder]:
    return [by_alignment("layernorm", T=dtype, W="float32" if float32_weight else dtype)]


def _residual_ladders(dtype: str, float32_weight: bool) -> list[Ladder]:
    return [by_alignment("residual_norm", T=dtype, W="float32" if float32_weight else dtype)]


def _launch(
    call: Call, ladder: Ladder, arrays: tuple[Array | None, ...], strided: tuple[Array, Array], *rest: object
) -> list[Launch]:
    """A row gets enough threads to stay in their registers; short rows share a block."""
    input, wide = strided[0], rows.aligned(*arrays)
    packs = rows.packs(input, wide)
    if packs <= WARP:
        threads = 1 << (packs - 1).bit_length()
    else:
        wanted = max(ceil_div(packs, _HELD[wide]), min(packs, rows.THREADS))
        threads = min(ceil_div(wanted, WARP) * WARP, _MAX_THREADS)
    per_block = max(rows.THREADS // threads, 1)
    arguments = (*arrays, rows.describe(call, "input", *strided), input.shape[-1], *rest)
    return [
        Launch(
            call.select(ladder, aligned=wide), ceil_div(rows.count(input), per_block), (threads, per_block), arguments
        )
    ]


def _rms_settings(input: Array, weight: Array) -> dict[str, object]:
    """The usual weight goes unmentioned, so that the manifest stays readable to releases without that setting."""
    return {"dtype": input.dtype} | ({} if weight.dtype == input.dtype else {"float32_weight": True})


def _plan_rms(shift: float, call: Call, input: Array, weight: Array, eps: float, out: Array) -> list[Launch]:
    _check_affine(call, input, weight, None)
    call.output("out", out, [input.dtype], input.shape)
    eps = call.number("eps", eps, least=0)
    if input.size == 0:
        return []
    (ladder,) = call.ladders(_rms_ladders, **_rms_settings(input, weight))
    return _launch(call, ladder, (out, input, weight), (input, out), eps, shift)


def _plan_fused(shift: float, call: Call, input: Array, residual: Array, weight: Array, eps: float) -> list[Launch]:
    _check_affine(call, input, weight, None)
    call.output("input", input, [input.dtype], input.shape)
    call.output("residual", residual, [input.dtype], input.shape)
    eps = call.number("eps", eps, least=0)
    if input.size == 0:
        return []
    (ladder,) = call.ladders(_fused_ladders, **_rms_settings(input, weight))
    return _launch(call, ladder, (input, residual, weight), (input, residual), eps, shift)


def _check_affine(call: Call, input: Array, weight: Array, bias: Array | None) -> None:
    call.array("input", input, FLOATS)
    call.array("weight", weight, dict.fromkeys([input.dtype, "float32"]), input.shape[-1:])
    if bias is not None:
        call.array("bias", bias, [weight.dtype], weight.shape)


def _plan_layer(call: Call, input: Array, weight: Array, bias: Array | None, eps: float, out: Array) -> list[Launch]:
    _check_affine(call, input, weight, bias)
    call.output("out", out, [input.dtype], input.shape)
    eps = call.number("eps", eps, least=0)
    if input.size == 0:
        return []
    (ladder,) = call.ladders(_layer_ladders, dtype=input.dtype, float32_weight=weight.dtype != input.dtype)
    return _launch(call, ladder, (out, input, weight, bias), (input, out), eps)


def _plan_residual(
    call: Call,
    input: Array,
    residual: Array | None,
    weight: Array,
    bias: Array | None,
    eps: float,
    is_rms: bool,
    out: Array,
    total: Array | None,
    means: Array,
    scales: Array,
) -> list[Launch]:
    _check_affine(call, input, weight, bias)
    if residual is not None:
        call.array("residual", residual, [input.dtype], input.shape)
    eps = call.number("eps", eps, least=0)
    if input.size == 0:
        return []
    (ladder,) = call.ladders(_residual_ladders, dtype=input.dtype, float32_weight=weight.dtype != input.dtype)
    arrays = (out, total, input, residual, weight, bias)
    return _launch(call, ladder, arrays, (input, residual or input), means, scales, eps, bool(is_rms))


_residual = launches("residual_norm", _plan_residual, mutates=["out", "total", "means", "scales"])
_rms = launches("rmsnorm", functools.partial(_plan_rms, 0.0), mutates=["out"], in_place=("out", "input"))
_gemma = launches("gemma_rmsnorm", functools.partial(_plan_rms, 1.0), mutates=["out"], in_place=("out", "input"))
_fused = launches("fused_add_rmsnorm", functools.partial(_plan_fused, 0.0), mutates=["input", "residual"])
_gemma_fused = launches("gemma_fused_add_rmsnorm", functools.partial(_plan_fused, 1.0), mutates=["input", "residual"])
_layer = launches("layernorm", _plan_layer, mutates=["out"], in_place=("out", "input"))


@operator(_rms_ladders, dtype=Axis(FLOATS), float32_weight=_FLOAT32_WEIGHT)
def rmsnorm(input: Any, weight: Any, eps: float = 1e-6, out: Any = None) -> Any:
    """input / sqrt(mean(input ** 2) + eps) * weight, over the last dimension."""
    out = empty(input, "rmsnorm: input") if out is None else out
    _rms(input, weight, eps, out)
    return out


@operator(_rms_ladders, dtype=Axis(FLOATS), float32_weight=_FLOAT32_WEIGHT)
def gemma_rmsnorm(input: Any, weight: Any, eps: float = 1e-6, out: Any = None) -> Any:
    """rmsnorm with 1 + weight."""
    out = empty(input, "gemma_rmsnorm: input") if out is None else out
    _gemma(input, weight, eps, out)
    return out


@operator(_fused_ladders, dtype=Axis(FLOATS), float32_weight=_FLOAT32_WEIGHT)
def fused_add_rmsnorm(input: Any, residual: Any, weight: Any, eps: float = 1e-6) -> None:
    """Write input + residual to residual, and the rmsnorm of that sum to input."""
    _fused(input, residual, weight, eps)


@operator(_fused_ladders, dtype=Axis(FLOATS), float32_weight=_FLOAT32_WEIGHT)
def gemma_fused_add_rmsnorm(input: Any, residual: Any, weight: Any, eps: float = 1e-6) -> None:
    """fused_add_rmsnorm with 1 + weight."""
    _gemma_fused(input, residual, weight, eps)


@operator(_layer_ladders, dtype=Axis(FLOATS), float32_weight=Axis((False, True)))
def layernorm(input: Any, weight: Any, bias: Any = None, eps: float = 1e-6, out: Any = None) -> Any:
    """(input - mean) / sqrt(variance + eps) * weight + bias, over the last dimension."""
    out = empty(input, "layernorm: input") if out is None else out
    _layer(input, weight, bias, eps, out)
    return out


@operator(_residual_ladders, dtype=Axis(FLOATS), float32_weight=Axis((False, True)))
def residual_norm(
    input: Any, residual: Any, weight: Any, bias: Any = None, eps: float = 1e-6, is_rms: bool = False
) -> tuple[Any, Any, Any, Any]:
    """The layer or RMS norm of input + residual, that sum, and each row's mean and 1 / sigma."""
    label = "residual_norm: input"
    leading = shape_of(input, label)[:-1]
    out, total = empty(input, label), None if residual is None else empty(input, label)
    means, scales = empty(input, label, leading, "float32"), empty(input, label, leading, "float32")
    _residual(input, residual, weight, bias, eps, is_rms, out, total, means, scales)
    return out, total, means, scales
