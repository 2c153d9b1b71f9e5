"""SGLang's 16-bit linear layers, and its output head, on ours where cuBLAS is slow."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod

from jitcache.compat.layers import dense
from jitcache.compat.sglang.hooks import Hooks
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover


def install(part: Part, takeover: Takeover) -> None:
    def apply(theirs: Callable[..., Any], method: Any, layer: Any, x: Any, bias: Any = None) -> Any:
        if dense.is_ours(takeover.sm(), x, layer.weight, is_head=False):
            return dense.linear(x, layer.weight, bias)
        return theirs(method, layer, x, bias)

    def compute_head(theirs: Callable[..., Any], processor: Any, x: Any, head: Any, *rest: Any, **others: Any) -> Any:
        """SGLang's own product leaves the head's bias out too."""
        if _is_plain(processor, head) and dense.is_ours(takeover.sm(), x, head.weight, is_head=True):
            return dense.linear(x, head.weight)
        return theirs(processor, x, head, *rest, **others)

    hooks = Hooks(part, takeover)
    hooks.around("sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod.apply", apply)
    hooks.around("sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head", compute_head)


def _is_plain(processor: Any, head: Any) -> bool:
    wants_float32 = processor.use_fp32_lm_head or getattr(processor, "use_fp32_lm_head_output", False)
    is_unquantised = type(getattr(head, "quant_method", None)) in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
    return is_unquantised and not (wants_float32 or hasattr(head, "apply_lora") or processor.rl_on_policy_target)
