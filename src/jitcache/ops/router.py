"""The routers of a mixture-of-experts layer."""

from functools import partial
from typing import Any

from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import FLOATS, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.rows import WARP
from jitcache.ops.framework.variants import Candidates, Trait, Variant
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch

_MOST_EXPERTS = 512  # a warp holds all of a token's logits in its registers
_AXES = {"dtype": Axis(FLOATS)}


def _candidates(template: str, dtype: str) -> list[Candidates]:
    def variant(experts: int, *when: Trait) -> Variant:
        return Variant(f"up to {experts} experts", template, {"T": dtype, "PerLane": experts // WARP}, when)

    return [[variant(128, Trait.UP_TO_128_EXPERTS), variant(_MOST_EXPERTS)]]


def _check(planner: Planner, gating_output: Operand, topk: int) -> int:
    """Check what both routers take, and return the number of experts."""
    _, experts = planner.array("gating_output", gating_output, FLOATS, (None, None)).shape
    planner.require(
        experts <= _MOST_EXPERTS, "gating_output", f"has {experts} experts, and the most is {_MOST_EXPERTS}"
    )
    topk = planner.integer("topk", topk, least=1)
    planner.require(topk <= experts, "topk", f"is {topk}, but gating_output has only {experts} experts")
    return experts


def _launches(planner: Planner, weights: Operand, ids: Operand, gating_output: Operand, *rest: object) -> list[Launch]:
    tokens, experts = gating_output.shape
    if not tokens:
        return []
    (candidates,) = planner.candidates(dtype=gating_output.dtype)
    variant = planner.select(candidates, {Trait.UP_TO_128_EXPERTS: experts <= 128})
    located = rows.describe(planner, "gating_output", gating_output)
    return [variant.launch(*rows.spread(tokens, WARP), (weights, ids, gating_output, located, experts, *rest))]


def _plan_softmax(
    planner: Planner, gating_output: Operand, topk: int, renormalize: bool, weights: Operand, ids: Operand
) -> list[Launch]:
    _check(planner, gating_output, topk)
    return _launches(planner, weights, ids, gating_output, int(topk), bool(renormalize))


def _plan_sigmoid(
    planner: Planner,
    gating_output: Operand,
    topk: int,
    renormalize: bool,
    bias: Operand | None,
    groups: int,
    topk_groups: int,
    scale: float,
    weights: Operand,
    ids: Operand,
) -> list[Launch]:
    experts = _check(planner, gating_output, topk)
    dtypes = sorted({"float32", gating_output.dtype})
    is_f32 = bias is None or planner.array("bias", bias, dtypes, (experts,)).dtype == "float32"
    groups, topk_groups = planner.integer("groups", groups, 1), planner.integer("topk_groups", topk_groups, 1)
    why = f"is {groups}, but must divide the {experts} experts and be at most {WARP}"
    planner.require(groups <= WARP and experts % groups == 0, "groups", why)
    planner.require(topk_groups <= groups, "topk_groups", f"is {topk_groups}, but groups is only {groups}")
    allowed = experts // groups * topk_groups
    planner.require(topk <= allowed, "topk", f"is {topk}, but the chosen groups have only {allowed} experts")
    options = bias, is_f32, groups, topk_groups, planner.number("scale", scale)
    return _launches(planner, weights, ids, gating_output, int(topk), bool(renormalize), *options)


def _results(label: str, gating_output: Any, topk: int) -> tuple[Any, Any]:
    tokens, experts = shape_of(gating_output, label, least_rank=2)[-2:]
    is_valid = (isinstance(topk, int) or hasattr(topk, "__index__")) and 0 < topk <= experts  # or the plan says why
    shape = tokens, topk if is_valid else 0
    return empty(gating_output, label, shape, "float32"), empty(gating_output, label, shape, "int32")


@operator(Spec(_plan_softmax, ["weights", "ids"], partial(_candidates, "topk_softmax"), _AXES))
def topk_softmax(gating_output: Any, topk: int, renormalize: bool = False) -> tuple[Any, Any]:
    """Each token's `topk` experts, best first: their float32 softmax weights and int32 ids, for `fused_experts`.

    Args:
        gating_output: the router's logits, (tokens, experts), for up to 512 experts. A tie goes to the lower id.
        renormalize: make each token's `topk` weights sum to 1.
    """
    weights, ids = _results("topk_softmax: gating_output", gating_output, topk)
    topk_softmax.run(gating_output, topk, renormalize, weights, ids)
    return weights, ids


@operator(Spec(_plan_sigmoid, ["weights", "ids"], partial(_candidates, "topk_sigmoid"), _AXES))
def topk_sigmoid(
    gating_output: Any,
    topk: int,
    renormalize: bool = False,
    *,
    bias: Any = None,
    groups: int = 1,
    topk_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Any, Any]:
    """Each token's `topk` experts, best first: their float32 sigmoid weights and int32 ids, for `fused_experts`.

    Args:
        gating_output: the router's logits, (tokens, experts), for up to 512 experts. A tie goes to the lower id.
        renormalize: make each token's `topk` weights sum to 1, before `scale`.
        bias: (experts), in float32 or the logits' dtype. It is added to the sigmoids to choose, but not to the weights.
        groups, topk_groups: cut the experts into up to 32 equal groups, and choose only within the best `topk_groups`.
            A group's score is the sum of its best two.
        scale: multiplies the weights.
    """
    weights, ids = _results("topk_sigmoid: gating_output", gating_output, topk)
    topk_sigmoid.run(gating_output, topk, renormalize, bias, groups, topk_groups, scale, weights, ids)
    return weights, ids
