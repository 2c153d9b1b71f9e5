"""SGLang's quantised layers on ours. Its configurations still decide which layers are quantised."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers import parameter
from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED, LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, AWQConfig, CompressedTensorsConfig, Fp8Config
from sglang.srt.layers.quantization.auto_round import AutoRoundConfig
from sglang.srt.layers.quantization.awq.awq import is_layer_skipped_awq
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.gptq import GPTQConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.quantization.utils import get_dynamic_override, is_layer_skipped
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

from jitcache.aot import quantization
from jitcache.aot.quantization import Layout, refuse
from jitcache.compat.layers.loading import FromPascal, LinearMethod, Reader, expert_layouts, fused_layout
from jitcache.compat.sglang.experts import JitcacheMoEMethod
from jitcache.compat.sglang.hooks import Hooks
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover


def install(part: Part, takeover: Takeover) -> None:
    hooks = Hooks(part, takeover)
    hooks.around("sglang.srt.layers.quantization.get_quantization_config", functools.partial(_find_config, hooks))
    QUANTIZATION_METHODS.setdefault("gptq", GPTQ)  # SGLang knows only the GPTQ that Marlin takes
    WEIGHT_LOADER_V2_SUPPORTED.append(JitcacheLinearMethod.__name__)


def _find_config(hooks: Hooks, theirs: Callable[[str], Any], /, *arguments: str, **keywords: str) -> Any:
    (method,) = *arguments, *keywords.values()
    configs = {"gptq": GPTQ, "awq": AWQ, "auto-round": AutoRound, "fp8": FP8, "compressed-tensors": CompressedTensors}
    if ours := configs.get(method.removesuffix("_marlin")):
        return ours
    return quantization.refuse_method(method) if hooks.is_last_resort() else theirs(method)


class JitcacheLinearMethod(LinearMethod, LinearMethodBase):
    classes = parameter

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        super().create_weights(layer, *arguments, **keywords)
        self.quant_config = SimpleNamespace(weight_block_size=layer.weight_block_size)  # where the loaders look


class _Replaced(FromPascal):
    """A configuration whose layers are ours."""

    packed_modules_mapping: dict[str, list[str]]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | ParallelLMHead | FusedMoE):
            return self.other_method(layer, prefix)
        read = self.reader(layer, prefix) or (lambda name: None)
        if isinstance(layer, FusedMoE):
            return JitcacheMoEMethod(*expert_layouts(read, prefix))
        layout = fused_layout(read, prefix, self.packed_modules_mapping or {})
        if isinstance(layer, LinearBase):
            return JitcacheLinearMethod(layout) if layout else UnquantizedLinearMethod()
        return layout and refuse("a quantised output head under SGLang")

    def reader(self, layer: Any, prefix: str) -> Reader | None:
        """Return what reads the layouts of a layer's projections, or None if the layer is in 16 bits."""
        raise NotImplementedError

    def other_method(self, layer: Any, prefix: str) -> Any:
        """Choose the method of an embedding, or of an attention layer, which loads the scales of its cache."""
        return None


class GPTQ(_Replaced, GPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        quantization.read_gptq(config)
        parsed = super().from_config(config)
        parsed.settings = config
        return parsed

    def reader(self, layer: Any, prefix: str) -> Reader | None:
        is_plain_head = isinstance(layer, ParallelLMHead) and not self.lm_head_quantized
        if is_plain_head or get_dynamic_override(self, prefix) is False:
            return None
        return lambda name: quantization.read_gptq(self.settings, prefix, name)


class AWQ(_Replaced, AWQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layout = quantization.read_awq(config)
        parsed = super().from_config(config)
        parsed.layout = layout
        return parsed

    def reader(self, layer: Any, prefix: str) -> Reader | None:
        if isinstance(layer, ParallelLMHead) or is_layer_skipped_awq(prefix, self.modules_to_not_convert):
            return None
        return lambda name: self.layout


class AutoRound(_Replaced, AutoRoundConfig):
    def reader(self, layer: Any, prefix: str) -> Reader | None:
        bits, group_size, _ = self.get_layer_config(layer, prefix)
        fields = {"bits": bits, "group_size": group_size, "packing_format": self.packing_format}
        return (lambda name: quantization.read_auto_round(fields)) if self.check_quantized(bits) else None


class FP8(_Replaced, Fp8Config):
    def reader(self, layer: Any, prefix: str) -> Reader | None:
        if not self.is_checkpoint_fp8_serialized:
            refuse("--quantization fp8 on a checkpoint that is not in FP8")
        if self.is_fp4_experts:
            refuse("FP4 experts")
        is_skipped = is_layer_skipped(prefix, self.ignored_layers, fused_mapping=self.packed_modules_mapping)
        if is_skipped or isinstance(layer, ParallelLMHead):
            return None
        return lambda name: quantization.read_fp8(self.weight_block_size, self.activation_scheme)

    def other_method(self, layer: Any, prefix: str) -> Any:
        return Fp8Config.get_quant_method(self, layer, prefix)


class CompressedTensors(_Replaced, CompressedTensorsConfig):
    def reader(self, layer: Any, prefix: str) -> Reader | None:
        for extra in quantization.compressed_tensors_extras(self.config):
            refuse(extra)
        if self.linear_fp8_config:
            refuse("a linear_fp8_config")
        if is_experts := isinstance(layer, FusedMoE):
            self._add_fused_moe_to_target_scheme_map()

        def read(name: str) -> Layout | None:
            if isinstance(layer, ParallelLMHead):
                scheme = self.get_lm_head_scheme(layer, prefix)
            else:
                scheme = self.get_scheme_dict(layer, name if is_experts else prefix)
            if not (scheme and scheme.get("weights")):
                return None
            return quantization.read_compressed_tensors(scheme | {"format": scheme.get("format") or self.quant_format})

        return read

    def other_method(self, layer: Any, prefix: str) -> Any:
        return CompressedTensorsConfig.get_quant_method(self, layer, prefix)

    def get_linear_scheme(self, layer: Any, layer_name: str, matched_target: str) -> Any:
        """Answer `get_lm_head_scheme` without asking for a kernel."""
        return self.get_scheme_dict(layer, layer_name, matched_target)
