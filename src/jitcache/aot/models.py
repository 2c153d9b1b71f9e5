"""Which operators, with which settings, a Hugging Face model needs."""

import json
import os
from typing import Any

from jitcache import dtypes, log
from jitcache.aot.decoders import DECODERS, RMS, WRAPPED, Decoder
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
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_NOT_COVERED = {  # by a field that only such models have
    "kv_lora_rank": "multi-head latent attention",
    "mamba_d_state": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "linear_num_key_heads": "linear attention",
    "swiglu_limit": "a clamped SwiGLU",
    "vision_config": "the vision encoder",
}

Settings = dict[str, dict[str, object]]


class _Config:
    """A model's decoder, out of the wrappers around it."""

    def __init__(self, path: str) -> None:
        self.path, self.levels = path, [_read(path)]
        for name in _NESTED:
            if isinstance(inner := self.levels[-1].get(name), dict):
                self.levels.append(inner)
        self.fields = self.levels[-1]
        named = [level["model_type"] for level in self.levels if isinstance(level.get("model_type"), str)]
        if not named:
            raise ArgumentError(f"{path} has no model_type, so it is not a model's configuration.")
        self.family = WRAPPED.get(named[-1], named[-1])
        self.has_own_defaults = len(self.levels) == 1 and named[0] in WRAPPED  # not those of its decoder

    def get(self, kind: type, *names: str) -> Any:
        name = next((name for name in names if self.fields.get(name) is not None), None)
        value: Any = name and self.fields[name]
        if name and (type(self.fields[name]) is not kind or (kind is int and value <= 0)):
            raise ArgumentError(f"{self.path}: {name} must be a {'count' if kind is int else 'name'}, not {value!r}.")
        return value

    def anywhere(self, *names: str) -> list[Any]:
        return [level[name] for level in self.levels for name in names if level.get(name)]


def needs(path: str, dtype: object = None, lacks_bfloat16: bool = False) -> Settings:
    """Each operator's warmup settings, from a config.json or its directory. A warning names what is left out.

    For a GPU that `lacks_bfloat16`, vLLM serves a bfloat16 model in float16.
    """
    path = os.path.expanduser(path)
    config = _Config(os.path.join(path, "config.json") if os.path.isdir(path) else path)
    decoder = DECODERS.get(config.family) or _guess(config)
    left = list(dict.fromkeys(what for name, what in _NOT_COVERED.items() if config.anywhere(name)))
    common = {"dtype": dtype or _dtypes(config, lacks_bfloat16)}
    found: Settings = dict.fromkeys(decoder.norms, common)

    head_size = _head_size(config, decoder)
    if head_size and (head_size % 8 or head_size > 256):
        left.append(f"attention with heads of {head_size}")
    elif not config.anywhere("kv_lora_rank"):
        found["flash_attn_varlen_func"] = common | ({"head_size": head_size} if head_size else {})
        found["reshape_and_cache_flash"] = common
    found["rotary_embedding"] = {**common, "is_neox": list(decoder.is_neox)}

    activation = config.get(str, "hidden_activation", "hidden_act") or decoder.activation
    if config.family == "gemma" and activation == "gelu":  # its first checkpoints say so, and mean the approximation
        found["gelu_tanh_and_mul"] = common
    if activation in ACTIVATIONS:
        found[ACTIVATIONS[activation]] = common
    elif activation:
        left.append(f"the activation {activation}")

    kinds = {kind for each in config.anywhere("quantization_config") for kind in _weight_kinds(each)}
    has_4_bit, has_fp8 = "int4" in kinds, "float8" in kinds
    if has_4_bit or has_fp8:
        found["quantized_linear"] = {**common, "fp8": [False] * has_4_bit + [True] * has_fp8}
    left += [f"its {kind} weights" for kind in sorted(kinds - {"int4", "float8"})]

    if decoder.router == "softmax":
        found["topk_softmax"] = {}
    if decoder.router and (has_4_bit or activation not in ("silu", "swish")):
        left.append("4-bit experts" if has_4_bit else f"experts with {activation}")
    elif decoder.router:  # weights that are stored in 16 bits may still be quantised as they are loaded
        found["fused_experts"] = {**common, "fp8": True} if has_fp8 else common

    if config.family not in DECODERS:
        left.append(f"whatever else a {config.family!r} has, since jitcache knows only its config's fields")
    if left:
        log.warning(f"{config.path}: nothing is built for {'; '.join(left)}. JITCACHE_RECORD finds what a run uses.")
    return found


def _weight_kinds(quantization: object) -> set[str]:
    """How a `quantization_config` stores weights, as in "int4" or "float8", or else the name of its method."""
    if not isinstance(quantization, dict):
        return {"unknown"}
    if isinstance(groups := quantization.get("config_groups"), dict):  # compressed-tensors, which may mix kinds
        schemes = [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if kinds := {f"{each.get('type', 'int')}{each.get('num_bits')}" for each in schemes if isinstance(each, dict)}:
            return kinds
    if bits := quantization.get("bits") or quantization.get("w_bit"):
        return {f"int{bits}"}
    method = str(quantization.get("quant_algo") or quantization.get("quant_method") or "unknown").lower()
    return {"float8" if "fp8" in method.split("_") else method}


def _guess(config: _Config) -> Decoder:
    """Guess an unknown decoder from its fields. Where they leave a choice open, both options are built."""
    is_rms = any("rms" in name for name in config.fields)
    return Decoder(
        activation=None,
        norms=(*RMS, *DECODERS["gemma"].norms) if is_rms else (*RMS, "layernorm"),
        is_neox=(True, False),
        router="softmax" if config.anywhere(*_EXPERT_COUNTS) else None,
    )


def _head_size(config: _Config, decoder: Decoder) -> int | None:
    """The size of a head, or None if that is uncertain, as when an unknown model may have its own default."""
    if stated := config.get(int, "head_dim"):
        return int(stated)
    width, heads = config.get(int, "hidden_size"), config.get(int, "num_attention_heads")
    if config.family not in DECODERS or (config.has_own_defaults and not (width and heads)):
        return None
    if decoder.head_dim and "head_dim" not in config.fields:
        return decoder.head_dim
    return int((width or decoder.hidden_size) // (heads or decoder.num_attention_heads))


def _dtypes(config: _Config, lacks_bfloat16: bool) -> list[str]:
    """float32 weights are served in either of the 16-bit types."""
    stored = {dtypes.name_of(each) for each in config.anywhere("dtype", "torch_dtype")}
    if stored == {"float16"} or (stored == {"bfloat16"} and not lacks_bfloat16):
        return [str(stored.pop())]
    return list(HALVES)


def _read(path: str) -> dict[str, Any]:
    try:
        config = json.loads(text.read(path))
    except TemplateError as error:
        raise ArgumentError(f"{error.args[0]} --model takes a local directory or config.json.") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ArgumentError(f"{path} is not a model's configuration.")
    return config
