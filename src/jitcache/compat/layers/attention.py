"""Attention over a paged KV cache."""

import dataclasses
from typing import Any

import torch

from jitcache import ops
from jitcache.ops.attention import HEAD_SIZES

Scales = tuple[Any, Any]  # by which the keys and the values in an FP8 cache are multiplied
NO_SCALES: Scales = None, None


@dataclasses.dataclass
class Batch:
    """The sequences of one step. Queries after the first `num_actual_tokens` are padding."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Any  # (sequences + 1,)
    max_seq_len: int
    seq_lens: Any  # (sequences,), counting the cached tokens and the new ones
    block_table: Any  # (sequences, pages)
    slot_mapping: Any  # where the server writes each new key and value
    causal: bool


def supports_head_size(head_size: int) -> bool:
    return head_size in HEAD_SIZES


class PagedAttention:
    """One layer's attention. A `window` counts the query's own token, and reaches forward too unless it is causal."""

    def __init__(self, scale: float, window: int | None, slopes: list[float] | None, soft_cap: float | None) -> None:
        self.scale, self.logits_soft_cap = float(scale), soft_cap or 0.0
        self.alibi_slopes = None if slopes is None else torch.tensor(slopes, dtype=torch.float32)
        self.sliding_window = (-1, -1) if window is None else (window - 1, 0)

    def attend(
        self, query: Any, keys: Any, values: Any, batch: Batch, out: Any, scales: Scales = NO_SCALES, sinks: Any = None
    ) -> Any:
        """Attend from (tokens, heads, head_size) to caches of (pages, page_size, kv_heads, head_size)."""
        (left, right), count = self.sliding_window, batch.num_actual_tokens
        if sinks is not None:  # SGLang keeps them in bfloat16 whatever the model's dtype
            sinks = sinks.data if sinks.dtype == query.dtype else sinks.data.float()
        is_padded = query.shape[0] > count
        ops.flash_attn_varlen_func(
            query[:count] if is_padded else query,
            keys,
            values,
            max_seqlen_q=batch.max_query_len,
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_k=batch.max_seq_len,
            seqused_k=batch.seq_lens,
            softmax_scale=self.scale,
            causal=batch.causal,
            window_size=(left, right if batch.causal else left),
            softcap=self.logits_soft_cap,
            alibi_slopes=self.alibi_slopes,
            block_table=batch.block_table,
            out=out[:count] if is_padded else out,
            k_descale=scales[0],
            v_descale=scales[1],
            sinks=sinks,
        )
        return out
