"""Whole steps of 4-bit dense models, beside llama.cpp's published figures."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import harness

from roofline.attention import Heads, attention
from roofline.linear import linear
from roofline.model import BUSY, GAP_US, P40, Gpu, broken

SMALL_LAUNCHES = 7  # in a layer: two norms, two for Q and K, rotary, the cache's write and SiLU


class Model(NamedTuple):
    name: str
    layers: int
    width: int
    middle: int
    heads: Heads
    vocabulary: int


MODELS = (
    QWEN3_8B := Model("Qwen3-8B", 36, 4096, 12288, Heads(32, 8, 128), 151936),
    Model("Llama-3.2-3B", 28, 3072, 8192, Heads(24, 8, 128), 128256),
    Model("Qwen2.5-14B", 48, 5120, 13824, Heads(40, 8, 128), 152064),
)
PROMPT = 1, 2048, 2048  # sequences, queries and keys
STEPS = (1, 1, 256), (1, 1, 32768), *((batch, 1, 512) for batch in (8, 16, 32, 64)), PROMPT

# Tokens a second for Qwen3-8B on a P40. Those of the linear layers alone are llama.cpp's, scaled to this model's size.
LEAST_PROMPT_RATE = 1000
LEAST_LINEAR_RATES = {16: 434, 32: 544, 64: 718}


class Step(NamedTuple):
    """Modelled microseconds."""

    linear: float
    attention: float
    small: float
    head: float  # checkpoints leave it in 16 bits


def step(gpu: Gpu, model: Model, sequences: int, queries: int, keys: int) -> Step:
    tokens, width, middle = sequences * queries, model.width, model.middle
    q, kv = model.heads.queries * model.heads.size, model.heads.kv * model.heads.size
    shapes = (width, q + 2 * kv), (q, width), (width, 2 * middle), (middle, width)
    small_bytes = 2 * tokens * (8 * width + 4 * (q + kv) + 4 * kv + 3 * middle)
    head_bytes = head_flop = 2 * model.vocabulary * width
    flop_per_clock = (gpu.mma_flop_per_clock or 64 * gpu.schedulers) * gpu.multiprocessors * BUSY
    return Step(
        model.layers * sum(linear(gpu, tokens, k, n).cost.us for k, n in shapes),
        model.layers * attention(gpu, sequences, queries, keys, model.heads)[0].us,
        model.layers * (SMALL_LAUNCHES * GAP_US + gpu.dram_us(small_bytes) / gpu.attainable),
        max(gpu.dram_us(head_bytes) / gpu.attainable, gpu.us(sequences * head_flop / flop_per_clock)),
    )


def report(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        for model in MODELS:
            for sizes in STEPS:
                parts, tokens = step(gpu, model, *sizes), sizes[0] * sizes[1]
                rate, linear_rate = tokens * 1e6 / sum(parts), tokens * 1e6 / parts.linear
                times = [f"{each / 1e3:.1f}" for each in parts]
                rows.append([gpu.name, model.name, *sizes, *times, f"{rate:.0f}", f"{linear_rate:.0f}"])
                failures = {
                    f"reads only {rate:.0f} tokens a second": sizes == PROMPT and rate < LEAST_PROMPT_RATE,
                    f"has linear layers of {linear_rate:.0f} a second": linear_rate < LEAST_LINEAR_RATES.get(tokens, 0),
                }
                if (gpu, model) == (P40, QWEN3_8B):
                    yield from broken(f"{model.name} at {tokens} tokens on the {gpu.name}", failures)
    times = "Linear ms", "Attention ms", "Small ms", "Head ms", "Modelled tokens a second", "Of the linear layers alone"
    harness.table(["GPU", "4-bit model", "Sequences", "Queries", "Keys", *times], rows)
