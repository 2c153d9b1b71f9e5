"""Which operators, with which settings, a Hugging Face model needs."""

import json
import os
import re
from typing import Any

from jitcache import dtypes
from jitcache.errors import ArgumentError, TemplateError
from jitcache.ops.framework.operator import HALVES
from jitcache.templates import text

ACTIVATIONS = {
    "silu": "silu_and_mul",
    "swish": "silu_and_mul",
    "gelu": "gelu_and_mul",
    "gelu_new": "gelu_tanh_and_mul",
    "gelu_pytorch_tanh": "gelu_tanh_and_mul",
}
_RMS, _GEMMA = ("rmsnorm", "fused_add_rmsnorm"), ("gemma_rmsnorm", "gemma_fused_add_rmsnorm")
_NORMS = dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi3"), _RMS) | {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
}


def needs(path: str, dtype: object = None, lacks_bfloat16: bool = False) -> dict[str, dict[str, object]]:
    """Each operator's warmup settings, from a config.json or the directory that holds one.

    For a GPU that `lacks_bfloat16`, vLLM serves a bfloat16 model in float16.
    """
    path = os.path.expanduser(path)
    path = os.path.join(path, "config.json") if os.path.isdir(path) else path
    config = _read(path)

    def field(*names: str, kind: type = int) -> Any:
        value = next((config[name] for name in names if config.get(name) is not None), None)
        if type(value) is not kind or not value:
            raise ArgumentError(f"{path}: {names[0]} must be a {kind.__name__}, not {value!r}.")
        return value

    family, activation = field("model_type", kind=str), field("hidden_activation", "hidden_act", kind=str)
    for what, value, known in (("model_type", family, _NORMS), ("activation", activation, ACTIVATIONS)):
        if value not in known:
            raise ArgumentError(f"{path}: the {what} {value!r} is not one of {', '.join(known)}. Use JITCACHE_RECORD.")
    head_size = field("head_dim") if config.get("head_dim") else field("hidden_size") // field("num_attention_heads")
    stored = dtypes.name_of(config.get("dtype") or config.get("torch_dtype"))
    is_kept = stored == "float16" or (stored == "bfloat16" and not lacks_bfloat16)
    common = {"dtype": dtype or (stored if is_kept else list(HALVES))}  # float32 weights are served in 16 bits
    feed_forward = {ACTIVATIONS[activation]: common}
    if family == "mixtral":
        # Weights that are stored in 16 bits may still be quantised as they are loaded.
        is_fp8 = _has_fp8(config.get("quantization_config"))
        feed_forward = {"topk_softmax": {}, "fused_experts": {**common, "fp8": True} if is_fp8 else common}
    return {
        **_quantised(config.get("quantization_config"), common),
        **dict.fromkeys((*_NORMS[family], "reshape_and_cache_flash"), common),
        **feed_forward,
        "rotary_embedding": {**common, "is_neox": True},
        "flash_attn_varlen_func": {**common, "head_size": head_size},
    }


def _has_fp8(quantization: object) -> bool:
    return bool(re.search(r'fp8|float8|"type": "float"', json.dumps(quantization).lower()))


def _quantised(quantization: object, common: dict[str, object]) -> dict[str, dict[str, object]]:
    """compressed-tensors may mix 4-bit and FP8 layers in one model."""
    is_4_bit = bool(re.search(r'"(num_|w_)?bits?": 4\b', json.dumps(quantization)))
    kinds = [fp8 for fp8, is_used in ((False, is_4_bit), (True, _has_fp8(quantization))) if is_used]
    return {"quantized_linear": {**common, "fp8": kinds}} if kinds else {}


def _read(path: str) -> dict[str, Any]:
    try:
        config = json.loads(text.read(path))
    except TemplateError as error:
        raise ArgumentError(f"{error.args[0]} --model takes a local directory or config.json.") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ArgumentError(f"{path} is not a model's configuration.")
    return config | config["text_config"] if isinstance(config.get("text_config"), dict) else config
