"""The calls at which a layer is tuned: one for each bucket, as the sizes that its sample in the registry takes."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from jitcache.aot.shapes import FEW_TOKENS, Attention, Experts, Linear, Shape, cublas_is_slow

_MOST_OUTPUTS = 1 << 27  # elements. Only an output head would pass this, and it sees one token of each sequence.
_MOST_CACHED_KEYS = 1 << 17  # of a whole batch
_MOST_SEQUENCES = 64
_FEWEST_KEYS, _FEWEST_QUERIES = 512, 32  # of attention's first buckets, the latter in a prefill

Mode = Literal["missing", "all", "none"]  # which buckets are timed


class Limits(NamedTuple):
    tokens: int  # of one step
    context: int  # the keys of one sequence


class Workload(NamedTuple):
    operator: str
    dtype: str
    calls: list[tuple[Any, ...]]


def usual_shapes(dtype: str) -> list[Shape]:
    """Layers for a report where no model is named: those of Qwen3-8B, and the experts of Qwen3-30B-A3B."""
    return [
        Linear(dtype, 4096, 4096, "4-bit", 128),
        Linear(dtype, 4096, 24576, "4-bit", 128),
        Linear(dtype, 4096, 4096, "16-bit"),
        Experts(dtype, 128, 8, 2048, 768, "4-bit", 128),
        Attention(dtype, 32, 8, 128),
    ]


def of(shape: Shape, sm: int, limits: Limits) -> Workload:
    calls: list[tuple[Any, ...]]
    match shape:
        case Linear(dtype, k, n, "16-bit"):
            most = min(limits.tokens, _MOST_OUTPUTS // n if cublas_is_slow(sm, dtype) else FEW_TOKENS)
            operator, calls = "linear", [(tokens, k, n) for tokens in _ladder(1, max(most, 1), 2)]
        case Linear(_, k, n, kind, group_size):
            operator = "quantized_linear"
            calls = [(tokens, k, n, kind, group_size) for tokens in _ladder(1, limits.tokens, 2)]
        case Experts(_, experts, top_k, width, middle, kind, group_size):
            operator, sizes = "fused_experts", (experts, width, middle, kind, top_k, group_size)
            calls = [(tokens, *sizes) for tokens in _ladder(1, limits.tokens, 2)]
        case Attention(_, heads, kv_heads, size, fp8):
            operator, cache = "flash_attn_varlen_func", "FP8" if fp8 else "16-bit"
            calls = [(*lengths, heads, kv_heads, size, batch, cache) for *lengths, batch in _attention_batches(limits)]
    return Workload(operator, shape.dtype, calls)


def _attention_batches(limits: Limits) -> Iterator[tuple[int, int, int]]:
    """The queries and keys of each sequence, and the sequences: decodes, whole prompts, and a long prompt's chunks."""
    for sequences in _ladder(1, min(limits.tokens, _MOST_SEQUENCES), 4):
        longest = min(limits.context, _MOST_CACHED_KEYS // sequences)
        yield from ((1, keys, sequences) for keys in _ladder(_FEWEST_KEYS, longest, 4))
    for queries in _ladder(_FEWEST_QUERIES, min(limits), 4) if min(limits) > 1 else ():
        yield queries, queries, 1
        if 4 * queries <= limits.context:
            yield queries, min(limits.context, _MOST_CACHED_KEYS), 1


def _ladder(first: int, last: int, factor: int) -> list[int]:
    """A geometric series from `first`, which ends at exactly `last`."""
    steps = []
    while first < last:
        steps.append(first)
        first *= factor
    return [*steps, last]
