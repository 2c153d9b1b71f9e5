"""vLLM's expert layers on ours."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from jitcache import log
from jitcache.aot.quantization import Layout
from jitcache.compat.layers.experts import experts_for
from jitcache.compat.layers.loading import ExpertsMethod
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover
from jitcache.errors import UnsupportedDeviceError

# vLLM's other subclasses add to what the layer computes.
_PLAIN_CLASSES = ("RoutedExperts", "TransformersRoutedExperts")


def install(part: Part, takeover: Takeover) -> None:
    """Patch the base class, since vLLM's registry of layers does not reach its subclasses."""
    theirs = RoutedExperts._get_quant_method

    def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = theirs(layer, prefix, quant_config, moe_config)
        is_ours = isinstance(method, JitcacheMoEMethod)
        if not (is_ours or takeover.replaces(part)):
            return method
        if options := unsupported(layer):
            if is_ours or takeover.is_last_resort(part):
                raise UnsupportedDeviceError(f"jitcache has no experts with {options}, which {prefix} needs.")
            log.warn_once(__name__, f"jitcache has no experts with {options}, so vLLM keeps its own.")
            return method
        return JitcacheMoEMethod(moe_config) if isinstance(method, UnquantizedFusedMoEMethod) else method

    RoutedExperts._get_quant_method = get_quant_method


def unsupported(layer: Any) -> str:
    config = layer.moe_config
    options = {
        f"the activation {config.activation.value}": config.activation.value != "silu",
        "biases": config.has_bias,
        "a clamped SwiGLU": layer.swiglu_limit is not None,
        "router weights on the input": layer.apply_router_weight_on_input,
        "data parallelism": config.dp_size > 1,
        "LoRA (--lora-target-modules can leave them out)": config.is_lora_enabled,
        f"the additions of {type(layer).__name__}": type(layer).__name__ not in _PLAIN_CLASSES,
        "float32": layer.params_dtype == torch.float32,
    }
    return ", ".join(name for name, is_used in options.items() if is_used)


class JitcacheMoEMethod(ExpertsMethod, FusedMoEMethodBase):
    def __init__(self, moe: Any, first: Layout | None = None, second: Layout | None = None) -> None:
        super().__init__(moe)
        self.ours = experts_for(first, second, moe.tp_size)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, shared_experts: Any, shared_experts_input: Any
    ) -> Any:
        """vLLM's runner computes the shared experts."""
        return self.ours.apply(layer, x, topk_weights, topk_ids, layer.expert_map)
