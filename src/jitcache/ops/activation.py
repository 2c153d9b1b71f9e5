"""Gated activations: the activation of each row's first half, times its second half."""

from typing import Any

from jitcache.ops import rows
from jitcache.ops.call import Call, Launch, shape_of
from jitcache.ops.dispatch import launches
from jitcache.ops.operator import FLOATS, Axis, Operator
from jitcache.ops.variants import Ladder, by_alignment
from jitcache.runtime.arrays import Array
from jitcache.runtime.buffers import empty


def _gated(name: str, activation: str, formula: str) -> Operator:
    def ladders(dtype: str) -> list[Ladder]:
        return [by_alignment("act_and_mul", T=dtype, Activation=f"jitcache::{activation}")]

    def plan(call: Call, input: Array, out: Array) -> list[Launch]:
        call.array("input", input, FLOATS)
        call.require(input.shape[-1] % 2 == 0, "input", f"must have an even last dimension, not {input.shape[-1]}")
        call.output("out", out, [input.dtype], (*input.shape[:-1], input.shape[-1] // 2))
        if input.size == 0:
            return []
        wide = rows.aligned(input, out)
        variant = call.select(call.ladders(ladders, dtype=input.dtype)[0], aligned=wide)
        arguments = (out, input, rows.describe(call, "input", input, out), out.shape[-1])
        return [Launch(variant, *rows.spread(rows.count(out), rows.packs(out, wide)), arguments)]

    launch, label = launches(name, plan, mutates=["out"]), f"{name}: input"

    def function(input: Any, out: Any = None) -> Any:
        if out is None:
            shape = shape_of(input, label)
            out = empty(input, label, (*shape[:-1], shape[-1] // 2))
        launch(input, out)
        return out

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{formula} of the first half of the last dimension, times its second half."
    return Operator(function, {"dtype": Axis(FLOATS)}, ladders)


silu_and_mul = _gated("silu_and_mul", "Silu", "SiLU")
gelu_and_mul = _gated("gelu_and_mul", "Gelu", "GELU")
gelu_tanh_and_mul = _gated("gelu_tanh_and_mul", "GeluTanh", "GELU's tanh form")
