"""vLLM's expert layers on `fused_experts`, in 16 bits and in FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.utils import set_weight_attrs

from jitcache import log
from jitcache.compat import stack
from jitcache.compat.vllm.linear import Fp8
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.experts import fused_experts
from jitcache.ops.gemm import SCALE_BLOCK


def install(part: stack.Part, swapped: Sequence[stack.Part]) -> None:
    JitcacheRoutedExperts.is_last_resort = stack.VLLM_ROUTING in swapped
    RoutedExperts.register_oot(JitcacheRoutedExperts)


def _unsupported(layer: Any) -> str:
    config = layer.moe_config
    options = {
        f"the activation {config.activation.value}": config.activation.value != "silu",
        "biases": config.has_bias,
        "a clamped SwiGLU": layer.swiglu_limit is not None,
        "router weights on the input": layer.apply_router_weight_on_input,
        "data parallelism": config.dp_size > 1,
        "float32": layer.params_dtype == torch.float32,
    }
    return ", ".join(name for name, is_used in options.items() if is_used)


class JitcacheRoutedExperts(RoutedExperts):
    """compressed-tensors finds its targets by the "RoutedExperts" in this name."""

    is_last_resort = False  # vLLM's own need a binary that cannot run here

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = super()._get_quant_method(prefix, quant_config, moe_config)
        if options := _unsupported(self):
            if self.is_last_resort:
                raise UnsupportedDeviceError(f"jitcache has no experts with {options}, which {prefix} needs.")
            log.warn_once(__name__, f"jitcache has no experts with {options}, so vLLM keeps its own.")
            return method
        return JitcacheMoEMethod(moe_config) if isinstance(method, UnquantizedFusedMoEMethod) else method


class JitcacheMoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, fp8: Fp8 | None = None) -> None:
        super().__init__(moe)
        self.fp8 = fp8
        self.scales: dict[str, Any] = {}

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: Any,
        **extra_weight_attrs: Any,
    ) -> None:
        def register(name: str, *shape: int, dtype: Any = torch.float32) -> None:
            layer.register_parameter(name, torch.nn.Parameter(torch.empty(num_experts, *shape, dtype=dtype), False))
            set_weight_attrs(getattr(layer, name), extra_weight_attrs | {"quant_method": fp8 and fp8.scaled_by})

        fp8, middle = self.fp8, intermediate_size_per_partition
        if fp8 and fp8.scaled_by == "block" and middle % SCALE_BLOCK:
            raise UnsupportedDeviceError(f"FP8 blocks of {SCALE_BLOCK} do not divide a rank's experts of {middle}.")
        for name, n, k in (("w13", 2 * middle, hidden_size), ("w2", hidden_size, middle)):
            register(f"{name}_weight", n, k, dtype=torch.float8_e4m3fn if fp8 else params_dtype)
            if fp8:
                blocks = -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)
                shapes = {"tensor": (2,) if name == "w13" else (), "channel": (n, 1), "block": blocks}
                register(f"{name}_{fp8.scale_name}", *shapes[fp8.scaled_by])
            if fp8 and fp8.has_input_scale:
                register(f"{name}_input_scale")

    def process_weights_after_loading(self, layer: Any) -> None:
        if not (fp8 := self.fp8):
            return
        first, second = (getattr(layer, f"{name}_{fp8.scale_name}").data for name in ("w13", "w2"))
        if fp8.scaled_by == "tensor":  # the gate and the up projection each keep their own
            first = first.repeat_interleave(layer.w2_weight.shape[2], 1)
        self.scales = {"w1_scale": first, "w2_scale": second}
        if fp8.scaled_by == "block":
            self.scales["block_shape"] = [SCALE_BLOCK] * 2
        if fp8.has_input_scale:
            self.scales |= {"a1_scale": layer.w13_input_scale.data.max(), "a2_scale": layer.w2_input_scale.data.max()}

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, shared_experts: Any, shared_experts_input: Any
    ) -> Any:
        """vLLM's runner computes the shared experts."""
        weights = layer.w13_weight.data, layer.w2_weight.data
        return fused_experts(x, *weights, topk_weights, topk_ids, expert_map=layer.expert_map, **self.scales)
