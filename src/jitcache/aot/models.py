"""Which operators a Hugging Face model needs, with which settings, and at which sizes."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from jitcache import dtypes, log, ops
from jitcache.aot import selecting, shapes
from jitcache.aot.configs import Config
from jitcache.aot.decoders import DECODERS, OVERFLOW_FLOAT16, RMS, Decoder
from jitcache.aot.quantization import FP8_CACHES, GROUP_MULTIPLE, Fp8, Integer, Layout
from jitcache.aot.shapes import Shape
from jitcache.artifacts.fetch import Destination
from jitcache.errors import ArgumentError
from jitcache.ops import gemm
from jitcache.ops.attention import HEAD_SIZES
from jitcache.ops.framework.operator import HALVES
from jitcache.ops.framework.rows import ceil_div

ACTIVATIONS = {
    "silu": "silu_and_mul",
    "swish": "silu_and_mul",
    "gelu": "gelu_and_mul",
    "gelu_new": "gelu_tanh_and_mul",
    "gelu_pytorch_tanh": "gelu_tanh_and_mul",
}

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_NOT_COVERED = {  # by a field that only such models have
    "kv_lora_rank": "multi-head latent attention",
    "mamba_d_state": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "swiglu_limit": "a clamped SwiGLU",
    "vision_config": "the vision encoder",
}
_RANKS = (2, 4, 8)
_ACT_ORDER_RUN = 32  # into which `quantized_weight` regroups a rank's share of each group
_VOCABULARY_MULTIPLE = 64  # to which the servers pad the output head
_IS_QUANTISED = re.compile(r"[._](qweight|weight_packed|weight_scale|weight_scale_inv)$")

Settings = dict[str, object]


class Model:
    """A model, from its config.json or its directory. A warning names what is left out, and what cannot be served."""

    def __init__(
        self, path: str, dtype: Sequence[str] | None = None, kv_cache_dtype: Sequence[str] | None = None
    ) -> None:
        caches = kv_cache_dtype or ["auto"]
        if unknown := [each for each in caches if each not in ("auto", *HALVES, *FP8_CACHES)]:
            raise ArgumentError(f"jitcache has no {unknown[0]} KV cache. It has the model's dtype, and fp8.")
        self._config = config = Config(path)
        self._decoder = DECODERS.get(config.family) or _guess(config)
        self._given_dtypes, self._left = dtype, [what for name, what in _NOT_COVERED.items() if config.anywhere(name)]
        self._activation = config.get(str, "hidden_activation", "hidden_act") or self._decoder.activation
        self._head_sizes, self._key_size = self._find_head_sizes(), self._find_key_size()

        checkpoint = config.quantization()
        self._fp8_cache = [checkpoint.has_fp8_cache if each == "auto" else each in FP8_CACHES for each in caches]
        self._layers, self._experts = list(checkpoint.layouts), list[Layout | None](checkpoint.layouts)
        self._find_what_is_quantised(checkpoint.has_exclusions or not (checkpoint.layouts or checkpoint.refusals))

        if self._activation and self._activation not in ACTIVATIONS:
            self._left.append(f"the activation {self._activation}")
        if config.family not in DECODERS:
            self._left.append(f"whatever else a {config.family!r} has, since jitcache knows only its config's fields")
        for refusal in checkpoint.refusals:
            log.warning(f"{config.path}: {refusal}")
        if left := "; ".join(dict.fromkeys(self._left)):
            log.warning(f"{config.path}: nothing is built for {left}. JITCACHE_RECORD finds what a run uses.")

    def _find_head_sizes(self) -> list[int] | None:
        """The sizes that attention takes, or None if they are uncertain."""
        config, decoder = self._config, self._decoder
        if config.anywhere("kv_lora_rank"):
            return []
        if not (usual := _head_size(config, decoder)):
            return None
        layers = config.fields.get("per_layer_config")
        own = [each.get("head_dim") for each in layers.values()] if isinstance(layers, dict) else []
        own = own or [config.get(int, "global_head_dim") or decoder.global_head_dim]
        sizes = list(dict.fromkeys(filter(None, [usual, *own])))
        self._left += [f"attention with heads of {each}" for each in sizes if each not in HEAD_SIZES]
        return [each for each in sizes if each in HEAD_SIZES]

    def _find_key_size(self) -> int | None:
        """The size of a key in the gated delta rule, if the model has one that the operator takes."""
        key, value = (self._config.get(int, f"linear_{each}_head_dim") for each in ("key", "value"))
        key, value = key or self._decoder.linear_head_dim, value or self._decoder.linear_head_dim
        if key and value and not shapes.supports_delta_rule(key, value):
            self._left.append(f"linear attention with states of {value} x {key}")
            return None
        return key

    def _find_what_is_quantised(self, may_have_plain_experts: bool) -> None:
        """Narrow the layouts down to the kinds of layer that have them, as the names of the tensors tell."""
        names = self._config.tensor_names() if self._layers else []
        if quantised := {name.rpartition(".")[0] for name in names if _IS_QUANTISED.search(name)}:
            experts = {name.rpartition(".")[0] for name in names if ".experts." in name}
            if experts:
                may_have_plain_experts = bool(experts - quantised)
                self._experts *= bool(experts & quantised)
                self._layers *= bool(quantised - experts)
        self._experts += [None] * may_have_plain_experts
        has_experts = self._decoder.router or self._config.anywhere("enable_moe_block")
        if has_experts and self._activation not in ("silu", "swish"):
            self._left.append(f"experts with {self._activation}")
        if not has_experts or self._activation not in ("silu", "swish"):
            self._experts = []

    def dtypes(self, sm: int) -> list[str]:
        """List the dtypes that the model may run in. The first is the one that the servers choose."""
        if self._given_dtypes:
            return [dtypes.name_of(each) or str(each) for each in self._given_dtypes]
        stored = {dtypes.name_of(each) for each in self._config.anywhere("dtype", "torch_dtype")}
        if self._config.outer_type in OVERFLOW_FLOAT16:
            return ["float16"] * (stored == {"float16"}) + ["bfloat16"]
        if stored == {"float16"}:
            return ["float16"]
        if sm < shapes.FIRST_WITH_BFLOAT16:
            return ["float16", "bfloat16"]
        return ["bfloat16"] + ["float16"] * (stored != {"bfloat16"})

    def kernels(self, destination: Destination) -> list[Any]:
        """List the kernels that the model can reach on a target. This is a `Selection`."""
        needs = self.needs(destination.target.sm)
        return [each for name, own in needs for each in selecting.of_operator(getattr(ops, name), own)(destination)]

    def needs(self, sm: int) -> list[tuple[str, Settings]]:
        """List the operators that the model can reach on an SM, with their warmup settings."""
        common: Settings = {"dtype": self.dtypes(sm)}
        names = [*self._decoder.norms, *filter(None, [ACTIVATIONS.get(self._activation or "")])]
        if self._config.family == "gemma":  # its first checkpoints say gelu, and mean the approximation
            names.append("gelu_tanh_and_mul")
        found = [(name, common) for name in dict.fromkeys(names)]
        # SGLang keeps its cosines and sines in float32. That setting builds both kinds.
        found.append(("rotary_embedding", common | {"is_neox": list(self._decoder.is_neox), "float32_cache": True}))
        if self._head_sizes != []:
            cache = common | {"fp8_cache": self._fp8_cache}
            sizes: Settings = {"head_size": self._head_sizes} if self._head_sizes else {}
            found += [("flash_attn_varlen_func", cache | sizes), ("reshape_and_cache_flash", cache)]
        if self._key_size:
            found.append(("gated_delta_rule", common | {"key_size": self._key_size}))
        if sm < shapes.FIRST_WITH_CUBLAS_ALONE:
            for dtype in self.dtypes(sm):
                found.append(("linear", {"dtype": dtype, "few_tokens": not shapes.cublas_is_slow(sm, dtype)}))
        found += [("quantized_linear", common | _weight_settings(each)) for each in self._layers]
        logits: Settings = {"dtype": list(dict.fromkeys([*self.dtypes(sm), "float32"]))}  # which some routers widen
        if self._decoder.router == "softmax":
            found.append(("topk_softmax", logits))
        if self._decoder.router == "sigmoid" or (self._decoder.router and self._config.family not in DECODERS):
            found.append(("topk_sigmoid", logits))
        parts = [
            middle // ranks for ranks in _RANKS if (middle := self._middle()) and middle % (ranks * GROUP_MULTIPLE) == 0
        ]
        return found + [("fused_experts", common | _weight_settings(each, parts)) for each in self._experts]

    def _middle(self) -> Any:
        return self._config.get(int, "moe_intermediate_size", "intermediate_size")

    def shapes(self, sm: int, tensor_parallel: int = 1) -> list[Shape]:
        """List one rank's distinct layers, fused as the servers fuse them. Those of unstated sizes are left out."""
        return list(dict.fromkeys(self._shapes(sm, self.dtypes(sm)[0], tensor_parallel)))

    def _shapes(self, sm: int, dtype: str, ranks: int) -> Iterator[Shape]:
        def size(*names: str) -> int:
            return self._config.get(int, *names) or 0

        def share(*names: str) -> int:
            return ceil_div(size(*names), ranks)

        width, heads = size("hidden_size") or self._decoder.hidden_size, share("num_attention_heads")
        if size("num_attention_heads") % ranks:
            raise ArgumentError(f"{ranks} ranks do not divide the model's {size('num_attention_heads')} heads.")
        kv_heads, products = share("num_key_value_heads", "num_attention_heads"), []
        for head_size in (self._head_sizes or ()) if heads else ():
            yield shapes.Attention(dtype, heads, kv_heads, head_size, self._fp8_cache[0])
            queries = heads * (2 if self._decoder.linear_head_dim else 1)  # those hybrids gate the output too
            products += [(width, (queries + 2 * kv_heads) * head_size), (heads * head_size, width)]
        keys, values = share("linear_num_key_heads"), share("linear_num_value_heads")
        if self._key_size and keys and values:
            value_size = size("linear_value_head_dim") or self._key_size
            products += [(width, 2 * (keys * self._key_size + values * value_size)), (values * value_size, width)]
        middles = [share("shared_expert_intermediate_size")] if self._experts else [share("intermediate_size")]
        if self._experts and self._config.anywhere("first_k_dense_replace", "mlp_only_layers"):
            middles.append(share("intermediate_size"))
        products += [pair for each in middles if each for pair in ((width, 2 * each), (each, width))]

        count, top_k = size(*_EXPERT_COUNTS) if self._experts else 0, size("num_experts_per_tok", "moe_k")
        for layout in self._experts if count and top_k and width and self._middle() else ():
            yield shapes.Experts(dtype, count, top_k, width, ceil_div(self._middle(), ranks), *_kind(layout))
        has_linear = sm < shapes.FIRST_WITH_CUBLAS_ALONE
        plain = [None] * (has_linear and shapes.cublas_is_slow(sm, dtype))
        for layout in (self._layers or plain) if width else ():
            yield from (shapes.Linear(dtype, k, n, *_kind(layout)) for k, n in products)
        if has_linear and width and size("vocab_size"):
            padded = ceil_div(size("vocab_size"), _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
            yield shapes.Linear(dtype, width, ceil_div(padded, ranks), *_kind(None))


def _weight_settings(layout: Layout | None, parts: Sequence[int] = ()) -> Settings:
    """Tensor parallelism makes smaller groups: of experts that it cuts into `parts`, and of any layer in act-order."""
    if isinstance(layout, Integer):
        own = gemm.group_multiple(layout.group_size)
        cut = [_ACT_ORDER_RUN] if layout.act_order else [min(own, gemm.group_multiple(each)) for each in parts]
        return {"fp8": False, "bits": layout.bits, "group_multiple": sorted({own, *cut})}
    return {"fp8": True} if isinstance(layout, Fp8) else {"fp8": False, "bits": 16}


def _kind(layout: Layout | None) -> tuple[str, int]:
    if isinstance(layout, Integer):
        return f"{layout.bits}-bit", layout.group_size
    return "FP8" if layout else "16-bit", -1


def _guess(config: Config) -> Decoder:
    """Guess an unknown decoder from its fields. Where they leave a choice open, both options are built."""
    is_rms = any("rms" in name for name in config.fields)
    return Decoder(
        activation=None,
        norms=(*RMS, *DECODERS["gemma"].norms) if is_rms else (*RMS, "layernorm"),
        is_neox=(True, False),
        router="softmax" if config.anywhere(*_EXPERT_COUNTS) else None,
    )


def _head_size(config: Config, decoder: Decoder) -> int | None:
    """The size of a head, or None if that is uncertain, as when an unknown model may have its own default."""
    if stated := config.get(int, "head_dim"):
        return int(stated)
    width, heads = config.get(int, "hidden_size"), config.get(int, "num_attention_heads")
    if config.family not in DECODERS or (config.has_own_defaults and not (width and heads)):
        return None
    if decoder.head_dim and "head_dim" not in config.fields:
        return decoder.head_dim
    return int((width or decoder.hidden_size) // (heads or decoder.num_attention_heads))
