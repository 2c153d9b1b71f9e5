"""A Transformers model on the built-in operators. Importing this module registers their attention."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from jitcache import ops
from jitcache.aot.models import ACTIVATIONS
from jitcache.errors import ArgumentError

NAME = "jitcache"
_BATCHING_NAME = "jitcache_flash"  # with "flash" in the name, continuous batching gives lengths and builds no mask


def patch(model: Any) -> None:
    if model.config.hidden_act not in ACTIVATIONS:
        raise ArgumentError(f"patch has no operator for the activation {model.config.hidden_act!r}.")
    if model.dtype.itemsize != 2:
        raise ArgumentError(
            f"attention needs 16 bits, and this model is {model.dtype}. Load it with dtype=torch.float16."
        )
    model.set_attn_implementation(NAME)
    for module in model.modules():
        if type(module).__name__.endswith(("RMSNorm", "MLP")) and not isinstance(module, _Patched):
            module.__class__ = _patched_class(module.__class__)
            if hasattr(module, "_old_forward"):  # Accelerate's hooks wrap `forward`, and keep the real one here
                module._old_forward = types.MethodType(type(module).forward, module)


class _Patched:
    """The class is what changes, and not the instance, so that copies and replicas use their own weights."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _new_patched, (type(self).__bases__[1],), self.__getstate__()


class _RMSNorm(_Patched):
    def forward(self: Any, hidden_states: Any) -> Any:
        return ops.rmsnorm(hidden_states, self.weight, self.variance_epsilon)


class _MLP(_Patched):
    def forward(self: Any, x: Any) -> Any:
        # The projections stay modules of their own, so that adapters and quantised weights keep working.
        both = torch.cat([self.gate_proj(x), self.up_proj(x)], dim=-1)
        return self.down_proj(getattr(ops, ACTIVATIONS[self.config.hidden_act])(both))


@functools.cache
def _patched_class(original: type) -> type:
    ours = _RMSNorm if original.__name__.endswith("RMSNorm") else _MLP
    return type(original.__name__, (ours, original), {})


def _new_patched(original: type) -> object:
    """Pickles name this function, so that loading one also imports this module."""
    return object.__new__(_patched_class(original))


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the mask's size depends on a value on the device
def _mask(
    batch_size: int,
    q_length: int,
    q_offset: Any,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Any,
    device: Any,
    **_: Any,
) -> Any:
    """Which of the cached and new tokens are real, as (batch, keys). The last of them are the queries."""
    end = int(q_offset) + q_length
    if q_length > 1:
        batch, query = (
            torch.arange(batch_size, device=device)[:, None],
            torch.arange(end - q_length + 1, end, device=device),
        )
        if not mask_function(batch, 0, query, query - 1).all() or mask_function(batch, 0, query - 1, query).any():
            raise ArgumentError("a patched model takes causal masks with padding, not packed sequences or overlays.")
    if attention_mask is None:
        return torch.ones(batch_size, end - kv_offset, dtype=torch.bool, device=device)
    return attention_mask[:, :end][:, kv_offset - end :]  # from the right, so that doing it twice changes nothing


class _Layout(NamedTuple):
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqused_k: Any  # None: the real tokens are gathered first


def _layout(mask: Any, queries: int, rows_per_sequence: int) -> _Layout:
    """Padding on the left alone is skipped in place. Any other needs the real tokens gathered."""
    real = mask.sum(1, dtype=torch.int32)
    if (mask[:, :-1] & ~mask[:, 1:]).any():
        counts = (mask[:, -queries:].sum(1), real)
        return _Layout(*(torch.nn.functional.pad(each.cumsum(0), (1, 0)).int() for each in counts), None)  # type: ignore[call-arg]
    sequence = torch.arange(len(mask) + 1, dtype=torch.int32, device=mask.device)
    padding = torch.nn.functional.pad(mask.shape[1] - real, (0, 1))
    return _Layout(sequence * queries, sequence * rows_per_sequence + padding, real)


def _require_causal(module: Any, is_causal: bool | None) -> None:
    if not (module.is_causal if is_causal is None else is_causal):
        raise ArgumentError("a patched model's attention is causal, but is_causal is False.")


def _window(sliding_window: int | None) -> tuple[int, int] | None:
    return None if sliding_window is None else (sliding_window - 1, 0)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Any, None]:
    if dropout or getattr(mask, "ndim", None) != 2:
        raise ArgumentError("a patched model takes no dropout, and no attention mask but a 2-D one.")
    _require_causal(module, is_causal)
    if torch.compiler.is_compiling():
        return _compiled_attention(query, key, value, mask, scaling, sliding_window), None
    # Every layer gets the same mask, so it keeps the layout that the first one worked out.
    layouts = mask.__dict__.setdefault("_jitcache_layouts", {})
    return _attention(query, key, value, mask, scaling, sliding_window, layouts), None


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "jitcache::masked_attention",
    mutates_args=(),
    schema="(Tensor query, Tensor key, Tensor value, Tensor mask, float? scaling, int? sliding_window) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],  # it reads the mask on the host
)
def _compiled_attention(*arguments: Any) -> Any:
    """It keeps no layout, since compiled code refills the same tensor with the next step's mask."""
    return _attention(*arguments, layouts={}).contiguous()  # type: ignore[misc]


_compiled_attention.register_fake(lambda query, *rest: query.new_empty(query.transpose(1, 2).shape))


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    scaling: float | None,
    sliding_window: int | None,
    layouts: dict[tuple[int, int], _Layout],
) -> Any:
    (batch, heads, queries, size), (_batch, kv_heads, capacity, _size) = query.shape, key.shape
    shape = (queries, kv_heads * capacity)
    layout = layouts[shape] = layouts.get(shape) or _layout(mask, *shape)
    keys, query = mask.shape[1], query.transpose(1, 2)
    if layout.seqused_k is None:
        q, (k, v) = query[mask[:, -queries:]], (each.transpose(1, 2)[:, :keys][mask] for each in (key, value))
    else:
        # (batch, heads, keys, size) is read in place as packed tokens, each sequence starting at its own first head.
        packed = ((batch - 1) * kv_heads * capacity + capacity, kv_heads, size), (size, capacity * size, 1)
        q, (k, v) = query.reshape(-1, heads, size), (each.contiguous().as_strided(*packed) for each in (key, value))
    out = ops.flash_attn_varlen_func(
        q,
        k,
        v,
        queries,
        layout.cu_seqlens_q,
        keys,
        layout.cu_seqlens_k,
        layout.seqused_k,
        softmax_scale=scaling,
        causal=True,
        window_size=_window(sliding_window),
    )
    if layout.seqused_k is None:
        return query.new_zeros(query.shape).index_put_((mask[:, -queries:],), out)
    return out.view(batch, queries, heads, size)


def _deferred_mask(**arguments: Any) -> Callable[[], Any]:
    """A step of continuous batching needs no mask, but another call to the same model does."""
    return functools.partial(_mask, **arguments)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # each step's lengths would make it recompile
def _attend_batch(module: Any, query: Any, key: Any, value: Any, mask: Any, **step: Any) -> tuple[Any, None]:
    """A step of continuous batching, whose requests are packed into one row."""
    if "write_index" not in step:
        return _attend(module, query, key, value, mask() if callable(mask) else mask, **step)
    _require_causal(module, step.get("is_causal"))
    k, v, cu_seqlens_k, max_seqlen_q, max_seqlen_k = _cached_tokens(module.layer_idx, key, value, step)
    out = ops.flash_attn_varlen_func(
        query[0].transpose(0, 1),
        k,
        v,
        max_seqlen_q,
        step["cu_seq_lens_q"].int(),
        max_seqlen_k,
        cu_seqlens_k.int(),
        softmax_scale=step.get("scaling"),
        causal=True,
        window_size=_window(step.get("sliding_window")),
    )
    return out[None], None


def _cached_tokens(layer: int, key: Any, value: Any, step: dict[str, Any]) -> tuple[Any, Any, Any, int, int]:
    """Every request's k and v, packed, then cu_seqlens_k, max_seqlen_q and max_seqlen_k."""
    if "max_seqlen_q" in step:  # Transformers 5.17, which leaves it to us to pick this layer's lengths
        k, v = step["cache"].update(key, value, layer, step["read_index"], step["write_index"])
        lengths, longest = step["cu_seq_lens_k"], step["max_seqlen_k"]
        if isinstance(lengths, dict):
            layer_type = "sliding_attention" if step.get("sliding_window") else "full_attention"
            lengths, longest = lengths[layer_type], longest[layer_type]
        return k, v, lengths, step["max_seqlen_q"], longest
    if "cache" in step:  # in 5.27 the layer has made this call, which also picks its lengths in `step`
        key, value = step["cache"].update(key, value, layer, step)
    k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
    return k, v, step["cu_seq_lens_k"], step["max_length_q"], step["max_length_k"]


def _switch_to_batching(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
    """Transformers has no hook here. It would replace an attention that it does not know, or refuse it."""
    if model.config._attn_implementation not in (NAME, _BATCHING_NAME):
        _their_switch_to_batching(manager, model, *arguments, **keywords)
        return
    model.config._attn_implementation = _BATCHING_NAME  # set_attn_implementation would try to import flash-attn
    manager._original_attn_impl = NAME  # which the manager restores when it stops
    manager._create_batch_processor = types.MethodType(_create_batch_processor, manager)


def _create_batch_processor(manager: Any) -> Any:
    """Wait until its buffers are zeroed. Transformers 5.17 fills them from another stream, and may lose that race."""
    processor = type(manager)._create_batch_processor(manager)
    if manager.model.device.type == "cuda":
        torch.cuda.synchronize(manager.model.device)
    return processor


# A release without this method keeps its own ways, and the rest of the patch still works.
_their_switch_to_batching: Any = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
if _their_switch_to_batching:
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_to_batching
AttentionInterface.register(_BATCHING_NAME, _attend_batch)
AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
AttentionMaskInterface.register(_BATCHING_NAME, _deferred_mask)
