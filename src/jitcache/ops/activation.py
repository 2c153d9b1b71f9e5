"""Gated activations: the activation of each row's first half, times its second half."""

from typing import Any

from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import FLOATS, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.variants import Candidates, by_alignment
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch


def _plan(planner: Planner, input: Operand, out: Operand) -> list[Launch]:
    planner.array("input", input, FLOATS)
    planner.require(input.shape[-1] % 2 == 0, "input", f"must have an even last dimension, not {input.shape[-1]}")
    planner.output("out", out, [input.dtype], (*input.shape[:-1], input.shape[-1] // 2))
    if input.size == 0:
        return []
    vectorized = rows.aligned(input, out)
    variant = planner.select(planner.candidates(dtype=input.dtype)[0], aligned=vectorized)
    arguments = (out, input, rows.describe(planner, "input", input, out), out.shape[-1])
    return [variant.launch(*rows.spread(rows.count(out), rows.packs(out, vectorized)), arguments)]


def _spec(activation: str) -> Spec:
    def candidates(dtype: str) -> list[Candidates]:
        return [by_alignment("act_and_mul", T=dtype, Activation=f"jitcache::{activation}")]

    return Spec(_plan, ["out"], candidates, {"dtype": Axis(FLOATS)})


def _half_as_wide(input: Any, label: str) -> Any:
    shape = shape_of(input, label)
    return empty(input, label, (*shape[:-1], shape[-1] // 2))


@operator(_spec("Silu"))
def silu_and_mul(input: Any, out: Any = None) -> Any:
    """SiLU of the first half of the last dimension, times its second half.

    Args:
        input: (..., 2 * width).
        out: (..., width), to write the result to instead of a new array.
    """
    out = _half_as_wide(input, "silu_and_mul: input") if out is None else out
    silu_and_mul.run(input, out)
    return out


@operator(_spec("Gelu"))
def gelu_and_mul(input: Any, out: Any = None) -> Any:
    """GELU of the first half of the last dimension, times its second half.

    It takes the arguments of `silu_and_mul`.
    """
    out = _half_as_wide(input, "gelu_and_mul: input") if out is None else out
    gelu_and_mul.run(input, out)
    return out


@operator(_spec("GeluTanh"))
def gelu_tanh_and_mul(input: Any, out: Any = None) -> Any:
    """GELU's tanh form of the first half of the last dimension, times its second half.

    It takes the arguments of `silu_and_mul`.
    """
    out = _half_as_wide(input, "gelu_tanh_and_mul: input") if out is None else out
    gelu_tanh_and_mul.run(input, out)
    return out
