"""vLLM's quantised layers on ours. Its configurations still decide which layers are quantised."""

import dataclasses
import functools
from collections.abc import Container
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms import current_platform

from jitcache.aot import quantization
from jitcache.aot.quantization import Layout
from jitcache.compat.layers.loading import FromPascal, LinearMethod, Reader, expert_layouts, fused_layout
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover
from jitcache.compat.vllm.experts import JitcacheMoEMethod, unsupported


def install(part: Part, takeover: Takeover) -> None:
    _Replaced.part, _Replaced.takeover = part, takeover
    configs = {
        **dict.fromkeys(("auto_gptq", "gptq", "gptq_marlin"), GPTQ),
        **dict.fromkeys(("auto_awq", "awq", "awq_marlin"), AWQ),
        "inc": AutoRound,
        "fp8": FP8,
        "compressed-tensors": CompressedTensors,
    }
    for name, config in configs.items():
        register_quantization_config(name)(config)
    _refuse_other_formats(configs, part, takeover)


def _refuse_other_formats(served: Container[str], part: Part, takeover: Takeover) -> None:
    verify, create_model_config = current_platform.verify_quantization, EngineArgs.create_model_config

    def verify_quantization(cls: Any, quant: str) -> None:
        if quant not in served and takeover.is_last_resort(part):
            quantization.refuse_method(quant)
        verify(quant)

    @functools.wraps(create_model_config)
    def unless_gguf(arguments: Any) -> Any:
        """vLLM would take such a file for a config.json."""
        if str(arguments.model).endswith(".gguf") and takeover.is_last_resort(part):
            quantization.refuse_method("gguf")
        return create_model_config(arguments)

    type(current_platform).verify_quantization = classmethod(verify_quantization)
    EngineArgs.create_model_config = unless_gguf


@register_weight_loader_v2_supported_method
class JitcacheLinearMethod(LinearMethod, LinearMethodBase):
    classes = parameter


class _Replaced(FromPascal):
    """A configuration whose layers are ours on the workers that need that."""

    part: Part
    takeover: Takeover
    packed_modules_mapping: dict[str, list[str]]
    is_ours_alone = False  # vLLM's kernels cannot take the checkpoint on any GPU

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        is_experts = isinstance(layer, RoutedExperts)
        can_keep = is_experts and not self.takeover.is_last_resort(self.part) and unsupported(layer)
        is_ours = self.is_ours_alone or (self.takeover.replaces(self.part) and not can_keep)
        if not (is_ours and isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts)):
            return super().get_quant_method(layer, prefix)  # type: ignore[misc]
        read = self.reader(layer, prefix) or (lambda name: None)
        if is_experts:
            layouts = expert_layouts(read, prefix)
            return JitcacheMoEMethod(layer.moe_config, *layouts) if any(layouts) else None
        if layout := fused_layout(read, prefix, self.packed_modules_mapping):
            return JitcacheLinearMethod(layout)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def reader(self, layer: Any, prefix: str) -> Reader | None:
        """Return what reads the layouts of a layer's projections, or None if the layer is in 16 bits."""
        raise NotImplementedError


class GPTQ(_Replaced, AutoGPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """vLLM's kernels take neither act-order nor zero points, so its parser is not shown them."""
        settings = [{**config, **each} for each in ({}, *quantization.dynamic_rules(config).values())]
        has_act_order = is_ours_alone = False
        if cls.takeover.replaces(cls.part):
            has_act_order = any([quantization.read_gptq(each).act_order for each in settings])  # noqa: C419
            is_ours_alone = has_act_order or not all(each.get("sym", True) for each in settings)
        plain = {"desc_act": False, "sym": True, "dynamic": dict.fromkeys(config.get("dynamic") or (), {})}  # noqa: RUF024
        parsed = super().from_config(config | plain if is_ours_alone else config)
        parsed.settings, parsed.has_act_order, parsed.is_ours_alone = config, has_act_order, is_ours_alone
        return parsed

    def get_checkpoint_weight_mapper(self) -> Any:
        """Keep each g_idx, which vLLM's own mapper drops."""
        return WeightsMapper() if self.has_act_order else super().get_checkpoint_weight_mapper()

    def reader(self, layer: Any, prefix: str) -> Reader | None:
        listed = self.modules_in_block_to_quantize
        if isinstance(layer, RoutedExperts):
            is_listed = gptq_utils.is_moe_layer_gptq_quantized(prefix, listed)
        else:
            is_wanted = isinstance(layer, LinearBase) or self.lm_head_quantized
            is_listed = is_wanted and gptq_utils.is_layer_gptq_quantized(prefix, listed, self.packed_modules_mapping)
        if not is_listed or gptq_utils.get_dynamic_override(self, prefix) is False:
            return None
        return lambda name: quantization.read_gptq(self.settings, prefix, name)


class AWQ(_Replaced, AutoAWQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if cls.takeover.replaces(cls.part):  # vLLM does not look at the layout
            quantization.read_awq(config)
        return super().from_config(config)

    def reader(self, layer: Any, prefix: str) -> Reader | None:
        skipped, fused = self.modules_to_not_convert, self.packed_modules_mapping
        is_plain_head = isinstance(layer, ParallelLMHead) and not self.lm_head_quantized
        if is_plain_head or is_layer_skipped(prefix, skipped, fused, match_mode="substring"):
            return None
        return lambda name: quantization.read_awq(self.full_config)


class AutoRound(_Replaced, INCConfig):
    def reader(self, layer: Any, prefix: str) -> Reader | None:
        own, extra = self.config_parser.resolve(layer, prefix), (self.extra_config or {}).get(f"model.{prefix}", {})
        is_stored_plain = isinstance(layer, LinearBase) and self._is_checkpoint_unquantized(prefix)
        if is_stored_plain or not own.quantized or extra.get("bits") in (16, 32):
            return None
        return lambda name: quantization.read_auto_round(dataclasses.asdict(own))


class FP8(_Replaced, Fp8Config):
    def reader(self, layer: Any, prefix: str) -> Reader | None:
        if isinstance(layer, ParallelLMHead) or is_layer_skipped(
            prefix, self.ignored_layers, self.packed_modules_mapping, match_mode=self.ignored_layers_match_mode
        ):
            return None
        return lambda name: quantization.read_fp8(self.weight_block_size, self.activation_scheme)


class CompressedTensors(_Replaced, CompressedTensorsConfig):
    def reader(self, layer: Any, prefix: str) -> Reader | None:
        for extra in quantization.compressed_tensors_extras(self.config):
            quantization.refuse(extra)
        if is_experts := isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()

        def read(name: str) -> Layout | None:
            scheme = self.get_scheme_dict(layer, name if is_experts else prefix)
            return quantization.read_compressed_tensors(scheme) if scheme and scheme.get("weights") else None

        return read
