"""SGLang's expert layers on ours. Its own router still chooses the experts, unless that is a grouped one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import biased_grouped_topk_impl
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

from jitcache import ops
from jitcache.aot.quantization import Layout
from jitcache.compat.layers.experts import experts_for
from jitcache.compat.layers.loading import ExpertsMethod
from jitcache.compat.sglang.hooks import Hooks
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover
from jitcache.errors import UnsupportedDeviceError


def install(part: Part, takeover: Takeover) -> None:
    hooks = Hooks(part, takeover)
    hooks.replace(f"{topk.__name__}.biased_grouped_topk", biased_grouped_topk)
    hooks.around("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__", _initialise)


def biased_grouped_topk(
    hidden_states: Any,
    gating_output: Any,
    correction_bias: Any,
    topk: int,
    renormalize: bool,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float | None = None,
    apply_routed_scaling_factor_on_output: bool | None = False,
) -> Any:
    """DeepSeek-V3's and GLM-4.5's router. Only SGLang's own, in torch, can add a slot for a shared expert."""
    if num_fused_shared_experts:
        first = hidden_states, gating_output, correction_bias, topk, renormalize, num_expert_group, topk_group
        scaling = routed_scaling_factor, apply_routed_scaling_factor_on_output
        return biased_grouped_topk_impl(*first, num_fused_shared_experts, *scaling)
    scale = routed_scaling_factor if apply_routed_scaling_factor_on_output else None
    bias = correction_bias if correction_bias.dtype == gating_output.dtype else correction_bias.float()
    groups = {"groups": num_expert_group or 1, "topk_groups": topk_group or 1}
    return ops.topk_sigmoid(gating_output, topk, renormalize, bias=bias, scale=scale or 1.0, **groups)


def _initialise(theirs: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
    """Give a layer that is not quantised our method. A quantised one gets it from its configuration."""
    call = inspect.signature(theirs).bind(*arguments, **keywords)
    if call.arguments.get("quant_config") is None and call.arguments.get("quant_method") is None:
        call.arguments["quant_method"] = JitcacheMoEMethod()
    theirs(*call.args, **call.kwargs)


def _unsupported(layer: Any, config: Any) -> str:
    runner, all_to_all = get_moe_runner_backend(), get_moe_a2a_backend()
    options = {
        f"the activation {config.activation}": config.activation != "silu",
        "no gate": not config.is_gated,
        "biases": layer.with_bias,
        "a clamped or scaled SwiGLU": any(
            each is not None
            for each in (config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit, config.swiglu_limit)
        ),
        "router weights on the input": config.apply_router_weight_on_input,
        "outputs that are not summed": config.no_combine,
        "float32": config.params_dtype == torch.float32,
        f"--moe-runner-backend {runner.value}": not runner.is_auto() and not runner.is_triton(),
        f"--moe-a2a-backend {all_to_all.value}": not all_to_all.is_none(),
        f"a {type(layer.quant_method).__name__}": not isinstance(layer.quant_method, JitcacheMoEMethod),
    }
    return ", ".join(name for name, is_used in options.items() if is_used)


class JitcacheMoEMethod(ExpertsMethod, FusedMoEMethodBase):
    def __init__(self, first: Layout | None = None, second: Layout | None = None) -> None:
        self.layouts = first, second

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        self.ours = experts_for(*self.layouts, layer.moe_tp_size)
        super().create_weights(layer, *arguments, **keywords)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        if options := _unsupported(layer, moe_runner_config):
            raise UnsupportedDeviceError(f"jitcache has no experts with {options}, which {layer.layer_name} needs.")
        self.moe_runner_config = moe_runner_config

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """The dispatcher has given this rank's experts their local ids, and all others -1."""
        chosen, factor = dispatch_output.topk_output, self.moe_runner_config.routed_scaling_factor
        weights = chosen.topk_weights if factor in (None, 1) else chosen.topk_weights * factor
        return StandardCombineInput(self.ours.apply(layer, dispatch_output.hidden_states, weights, chosen.topk_ids))
