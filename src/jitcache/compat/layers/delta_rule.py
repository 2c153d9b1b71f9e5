"""The linear attention of Qwen3.5 and Qwen3-Next, in the calls that the servers make to their Triton kernels.

As in those, q, k, v, g and beta have a leading batch of one, and states are (slots, value heads, V, K).
"""

from typing import Any

import torch

from jitcache import log, ops
from jitcache.aot.shapes import supports_delta_rule


def can_serve(key_size: int, value_size: int, state_dtype: Any) -> bool:
    """Whether the operator takes such a layer. If not, say that the server's own kernels stay."""
    if supports_delta_rule(key_size, value_size) and state_dtype == torch.float32:
        return True
    problem = f"jitcache has no gated delta rule with states of {value_size} x {key_size} in {state_dtype}"
    log.warn_once(__name__, f"{problem}, so the server keeps its own.")
    return False


def prefill(
    inputs: tuple[Any, ...],
    state: Any,
    starts: Any,
    slots: Any,
    snapshots: Any = None,
    offsets: Any = None,
    **options: Any,
) -> Any:
    """Run whole sequences of q, k, v, g and beta.

    For the prefix cache, row i of `snapshots` gets the state of sequence i after `offsets[i]` of its tokens.
    """
    q, k, v, g, beta = (each[0] for each in inputs)
    starts, slots, out = starts.int(), slots.int(), v.new_zeros(v.shape)
    if snapshots is not None:
        # Each sequence is cut in two. One call skips all the second parts, and the next skips all the first ones.
        cuts = starts[:-1] + torch.minimum(offsets.clamp(min=0), starts.diff()).int()
        starts, skipped = torch.cat([_interleaved(starts[:-1], cuts), starts[-1:]]), torch.full_like(slots, -1)
        ops.gated_delta_rule(q, k, v, g, beta, state, starts, _interleaved(slots, skipped), out=out, **options)
        snapshots.copy_(state[slots])
        slots = _interleaved(skipped, slots)
    ops.gated_delta_rule(q, k, v, g, beta, state, starts, slots, out=out, **options)
    return out[None]


def _interleaved(first: Any, second: Any) -> Any:
    return torch.stack([first, second], 1).flatten()


def decode(
    q: Any, k: Any, v: Any, a: Any, b: Any, state: Any, starts: Any, slots: Any, out: Any = None, **options: Any
) -> Any:
    """Run a few tokens of each sequence, from the raw gates a and b. The rows of a graph's padding are zero."""
    out = v.new_zeros(v.shape) if out is None else out.zero_()
    a, b = (each.reshape(v.shape[1:3]) for each in (a, b))
    ops.gated_delta_rule(q[0], k[0], v[0], a, b, state, starts.int(), slots.int(), out=out[0], **options)
    return out


def decode_packed(qkv: Any, a: Any, b: Any, state: Any, slots: Any, out: Any = None, **options: Any) -> Any:
    """Run one token of each sequence, whose q, k and v lie side by side in a row."""
    _, heads, value_size, key_size = state.shape
    keys = (qkv.shape[1] - heads * value_size) // 2
    parts = zip(qkv[None].split([keys, keys, heads * value_size], 2), (key_size, key_size, value_size), strict=True)
    q, k, v = (part.unflatten(2, (-1, size)) for part, size in parts)
    starts = torch.arange(len(qkv) + 1, dtype=torch.int32, device=qkv.device)
    return decode(q, k, v, a, b, state, starts, slots, out, **options)
