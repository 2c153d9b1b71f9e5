"""The router of a mixture-of-experts layer."""

from typing import Any

from jitcache.ops.framework import rows
from jitcache.ops.framework.operator import FLOATS, Axis, Spec, operator
from jitcache.ops.framework.plan import Operand, Planner, shape_of
from jitcache.ops.framework.rows import WARP
from jitcache.ops.framework.variants import Candidates, Trait, Variant
from jitcache.runtime.buffers import empty
from jitcache.runtime.config import Launch

_MOST_EXPERTS = 512  # a warp holds all of a token's logits in its registers


def _candidates(dtype: str) -> list[Candidates]:
    def variant(experts: int, *when: Trait) -> Variant:
        return Variant(f"up to {experts} experts", "topk_softmax", {"T": dtype, "PerLane": experts // WARP}, when)

    return [[variant(128, Trait.UP_TO_128_EXPERTS), variant(_MOST_EXPERTS)]]


def _plan(
    planner: Planner, gating_output: Operand, topk: int, renormalize: bool, weights: Operand, ids: Operand
) -> list[Launch]:
    tokens, experts = planner.array("gating_output", gating_output, FLOATS, (None, None)).shape
    planner.require(
        experts <= _MOST_EXPERTS, "gating_output", f"has {experts} experts, and the most is {_MOST_EXPERTS}"
    )
    topk = planner.integer("topk", topk, least=1)
    planner.require(topk <= experts, "topk", f"is {topk}, but gating_output has only {experts} experts")
    if not tokens:
        return []
    (candidates,) = planner.candidates(dtype=gating_output.dtype)
    variant = planner.select(candidates, {Trait.UP_TO_128_EXPERTS: experts <= 128})
    located = rows.describe(planner, "gating_output", gating_output)
    arguments = (weights, ids, gating_output, located, experts, topk, bool(renormalize))
    return [variant.launch(*rows.spread(tokens, WARP), arguments)]


@operator(Spec(_plan, ["weights", "ids"], _candidates, {"dtype": Axis(FLOATS)}))
def topk_softmax(gating_output: Any, topk: int, renormalize: bool = False) -> tuple[Any, Any]:
    """Each token's `topk` experts, best first: their float32 softmax weights and int32 ids, for `fused_experts`.

    Args:
        gating_output: the router's logits, (tokens, experts), for up to 512 experts. A tie goes to the lower id.
        renormalize: make each token's `topk` weights sum to 1.
    """
    label = "topk_softmax: gating_output"
    tokens, experts = shape_of(gating_output, label, least_rank=2)[-2:]
    is_valid = (isinstance(topk, int) or hasattr(topk, "__index__")) and 0 < topk <= experts  # or the plan says why
    shape = tokens, topk if is_valid else 0
    weights, ids = empty(gating_output, label, shape, "float32"), empty(gating_output, label, shape, "int32")
    topk_softmax.run(gating_output, topk, renormalize, weights, ids)
    return weights, ids
