"""An attention backend for SGLang. Its pool of (slots, heads, head_size) is viewed as pages."""

from typing import Any, NamedTuple

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool

from jitcache import ops
from jitcache.compat.layers.attention import NO_SCALES, Batch, PagedAttention, supports_head_size
from jitcache.compat.sglang.hooks import Hooks, refuse_options
from jitcache.compat.signatures import refuse
from jitcache.compat.stack import Part
from jitcache.compat.takeover import Takeover
from jitcache.errors import UnsupportedDeviceError

_NAME = "jitcache"
_BACKENDS = _NAME, "triton", "torch_native"  # the other two are SGLang's, and need no nvcc
_PAGE_SIZE = 16
_ALLOWED = {
    "kv_cache_dtype": ("auto", "fp8_e4m3"),
    "speculative_algorithm": (),
    "dllm_algorithm": (),
    "dcp_size": (1,),
    "attn_cp_size": (1,),
    "enable_prefill_cp": (),
    "enable_kv_cache_sharding": (),
    "enable_unified_memory": (),
    "enable_mis": (),
    "enable_two_batch_overlap": (),
    "cuda_graph_backend_prefill": ("disabled",),
}


def install(part: Part, takeover: Takeover) -> None:
    add_attention_backend_choices([_NAME])
    register_attention_backend(_NAME)(_create)
    Hooks(part, takeover).configure(_choose)


def _choose(options: Any) -> dict[str, object]:
    """Make this backend the default. SGLang's graphs for prefill need kernels that nothing replaces."""
    phases = ("prefill_attention_backend", "decode_attention_backend")
    refuse_options(options, **dict.fromkeys(("attention_backend", *phases), _BACKENDS))
    default = options.attention_backend or _NAME
    chosen = {"attention_backend": default, "disable_prefill_cuda_graph": True}
    if all((getattr(options, phase) or default) != _NAME for phase in phases):
        return chosen
    refuse_options(options, **_ALLOWED)
    if (page_size := options.page_size or _PAGE_SIZE) % _PAGE_SIZE:
        raise UnsupportedDeviceError(f"jitcache's attention needs a --page-size that is a multiple of {_PAGE_SIZE}.")
    return chosen | {"page_size": page_size, "disable_hybrid_swa_memory": True}


def _unsupported(runner: Any) -> list[str]:
    """Name what the model and its cache need, and this backend lacks."""
    if runner.use_mla_backend:
        return ["latent keys (MLA)"]
    pool = runner.token_to_kv_pool
    pool = pool.full_kv_pool if type(pool) is HybridLinearKVPool else pool
    if type(pool) is not MHATokenToKVPool:
        return [f"a {type(pool).__name__}"]
    needs = {
        f"a KV cache of {pool.dtype}": pool.dtype not in (runner.dtype, torch.float8_e4m3fn),
        "float32": runner.dtype == torch.float32,
        f"the {pool.kv_cache_layout} layout": pool.kv_cache_layout != "nhd",
        f"pages of {runner.page_size}": runner.page_size % _PAGE_SIZE,
    }
    found = [name for name, is_needed in needs.items() if is_needed]
    for layer in runner.model.modules():
        if isinstance(layer, RadixAttention):
            needs = {
                f"heads of {layer.qk_head_dim}": not supports_head_size(layer.qk_head_dim),
                "values of another size than the keys": layer.v_head_dim != layer.qk_head_dim,
                "an encoder's keys": layer.is_cross_attention,
                f"the type {layer.attn_type.value}": layer.attn_type != AttentionType.DECODER,
                "local chunks": layer.use_irope,
                f"the encoding {layer.pos_encoding_mode}": layer.pos_encoding_mode != "NONE",
                f"a {layer.logit_capping_method} cap": layer.logit_capping_method != "tanh",
                "a temperature that follows the length": layer.xai_temperature_len > 0,
            }
            found += [name for name, is_needed in needs.items() if is_needed]
    return list(dict.fromkeys(found))


def _create(runner: Any) -> "Backend":
    if lacking := _unsupported(runner):
        raise UnsupportedDeviceError(f"jitcache has no attention with {', '.join(lacking)}, as this model needs.")
    return Backend(runner.token_to_kv_pool, runner.req_to_token_pool, runner.page_size, runner.model_config.context_len)


class _Layer(NamedTuple):
    attention: PagedAttention
    page_shape: tuple[int, ...]
    scales: tuple[Any, Any]


class Backend(AttentionBackend):
    def __init__(self, token_to_kv_pool: Any, req_to_token_pool: Any, page_size: int, max_context_len: int) -> None:
        super().__init__()
        self.token_to_kv_pool, self.req_to_token_pool = token_to_kv_pool, req_to_token_pool
        self.page_size, self.max_context_len = page_size, max_context_len
        self._layers: dict[Any, _Layer] = {}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Keep no state, since a graph computes its own metadata."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Describe the step on the device, from the buffers that SGLang refills before each replay."""
        mode, lengths = forward_batch.forward_mode, forward_batch.seq_lens.int()
        if mode.is_decode_or_idle():
            tokens, longest_query, longest = len(lengths), 1, self.max_context_len
            starts = torch.arange(tokens + 1, dtype=torch.int32, device=lengths.device)
        else:
            queries, longest = forward_batch.extend_seq_lens_cpu, int(forward_batch.seq_lens_cpu.max())
            tokens, longest_query = sum(queries), max(queries)
            starts = torch.nn.functional.pad(forward_batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        first_slots = self.req_to_token_pool.req_to_token[:, : longest : self.page_size]
        table = first_slots[forward_batch.req_pool_indices] // self.page_size
        self.forward_metadata = Batch(tokens, longest_query, starts, longest, lengths, table, None, causal=True)

    def _describe(self, layer: Any) -> _Layer:
        """SGLang's window leaves the query's own token out."""
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > -1 else None
        attention = PagedAttention(layer.scaling, window, None, layer.logit_cap)
        has_scales = self.token_to_kv_pool.dtype == torch.float8_e4m3fn and layer.k_scale is not None
        scales = (layer.k_scale.data, layer.v_scale.data) if has_scales else NO_SCALES
        self._layers[layer] = _Layer(attention, (-1, self.page_size, layer.tp_k_head_num, layer.qk_head_dim), scales)
        return self._layers[layer]

    def forward_extend(
        self,
        q: Any,
        k: Any,
        v: Any,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Any = None,
        **others: Any,
    ) -> Any:
        if others:
            refuse("attention", **{name: value is not None for name, value in others.items()})
        attention, page_shape, scales = self._layers.get(layer) or self._describe(layer)
        keys, values = (each.view(page_shape) for each in self.token_to_kv_pool.get_kv_buffer(layer.layer_id))
        if save_kv_cache and k is not None:  # or else the model has written them, or shares another layer's
            ops.reshape_and_cache_flash(k, v, keys, values, forward_batch.out_cache_loc, *scales)
        query = q.view(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = q.new_empty(query.shape)
        return attention.attend(query, keys, values, self.forward_metadata, out, scales, sinks).flatten(1)

    forward_decode = forward_extend
