"""vLLM's quantisation configurations, past their capability gates. They still decide which layers are quantised."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQConfig,
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
)
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from jitcache.compat import stack
from jitcache.compat.vllm.experts import JitcacheMoEMethod
from jitcache.compat.vllm.linear import FourBit, Fp8, JitcacheLinearMethod
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.framework.operator import FIRST_SM
from jitcache.ops.gemm import SCALE_BLOCK


def install(part: stack.Part, swapped: Sequence[stack.Part]) -> None:
    for config, names in (
        (GPTQ, ("auto_gptq", "gptq", "gptq_marlin")),
        (AWQ, ("auto_awq", "awq", "awq_marlin")),
        (FP8, ("fp8",)),
        (CompressedTensors, ("compressed-tensors",)),
    ):
        for name in names:
            register_quantization_config(name)(config)


def _refuse(what: str) -> NoReturn:
    raise UnsupportedDeviceError(f"jitcache cannot serve {what}. It has 4-bit and FP8 linear layers, and FP8 experts.")


def _method(layer: Any, layout: FourBit | Fp8) -> Any:
    if not isinstance(layer, RoutedExperts):
        return JitcacheLinearMethod(layout)
    if isinstance(layout, FourBit):
        _refuse("4-bit experts")
    return JitcacheMoEMethod(layer.moe_config, layout)


def _check_blocks(size: list[int] | None) -> None:
    if size and list(size) != [SCALE_BLOCK] * 2:
        _refuse(f"FP8 blocks of {size}")


class _FromPascal:
    @classmethod
    def get_min_capability(cls) -> int:
        return FIRST_SM

    def get_supported_act_dtypes(self) -> list[Any]:
        return [torch.float16, torch.bfloat16]


class GPTQ(_FromPascal, AutoGPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """vLLM's kernels take neither act-order nor zero points, so its parser is not shown them."""
        if config.get("bits") != 4:
            _refuse(f"{config.get('bits')}-bit GPTQ")
        parsed = super().from_config(config | {"desc_act": False, "sym": True})
        parsed.act_order = bool(config.get("desc_act")) and parsed.group_size > 0
        parsed.format = config.get("checkpoint_format") or "gptq"
        if parsed.format not in ("gptq", "gptq_v2"):
            _refuse(f"the GPTQ checkpoint format {parsed.format!r}")
        return parsed

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM's drops every g_idx."""
        return WeightsMapper() if self.act_order else super().get_checkpoint_weight_mapper()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        def method(own: Any) -> Any:  # with the checkpoint's overrides for this layer
            if own.weight_bits != 4:
                _refuse(f"the {own.weight_bits}-bit layer {prefix}")
            return _method(layer, FourBit(self.format, own.group_size, self.act_order))

        return (
            method(self) if isinstance(layer, RoutedExperts) else get_linear_quant_method(self, layer, prefix, method)
        )


class AWQ(_FromPascal, AutoAWQConfig):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, RoutedExperts):
            theirs = super().get_quant_method(layer, prefix)
            if not isinstance(theirs, AutoAWQLinearMethod | AutoAWQMarlinLinearMethod):
                return theirs
        return _method(layer, FourBit("awq", self.group_size))


class FP8(_FromPascal, Fp8Config):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return super().get_quant_method(layer, prefix)
        if is_layer_skipped(
            prefix, self.ignored_layers, self.packed_modules_mapping, match_mode=self.ignored_layers_match_mode
        ):
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        _check_blocks(self.weight_block_size)
        if self.weight_block_size:
            return _method(layer, Fp8("weight_scale_inv", "block", False))
        return _method(layer, Fp8("weight_scale", "tensor", self.activation_scheme == "static"))


class CompressedTensors(_FromPascal, CompressedTensorsConfig):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if self.transform_config:
            _refuse("compressed-tensors' transforms")
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            scheme = self.get_scheme_dict(layer, f"{prefix}.0.gate_proj")
        elif isinstance(layer, LinearBase | ParallelLMHead):
            scheme = self.get_scheme_dict(layer, prefix)
        else:
            return super().get_quant_method(layer, prefix)
        if not (weights := scheme and scheme.get("weights")):
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        inputs = scheme.get("input_activations")
        if (weights.type, weights.num_bits, inputs) == ("int", 4, None):
            act_order = weights.actorder == "group"
            return _method(layer, FourBit("compressed-tensors", weights.group_size, act_order, not weights.symmetric))
        if (weights.type, weights.num_bits) == ("float", 8) and weights.strategy in ("tensor", "channel", "block"):
            _check_blocks(weights.block_structure)
            return _method(layer, Fp8("weight_scale", weights.strategy, bool(inputs and not inputs.dynamic)))
        return _refuse(f"the {weights.num_bits}-bit {weights.type} scheme of {prefix}")
