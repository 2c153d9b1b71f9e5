"""Attention over a paged cache."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import harness
import torch

from jitcache import ops
from roofline.model import GAP_US, Cost, Gpu, Planned, blank, broken, cost, plan

PAGE = 16
MERGE_US_PER_SPLIT = 0.3  # an assumption, simulated at 32 splits

MOST_CHAIN, SHORT_KEYS = 6000, 2048  # the longest warp's instructions, in one sequence of up to so many keys
LEAST_WAVE_USE = 0.8  # where there are several waves


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int


HEADS = Heads(32, 8, 128), Heads(32, 4, 128), Heads(16, 2, 256)  # Qwen3-8B, Qwen3-30B-A3B, Qwen3.5-35B-A3B
DECODES = (1, 256), (1, 2048), (1, 8192), (1, 32768), (32, 2048)  # sequences and keys


def attention(gpu: Gpu, sequences: int, queries: int, keys: int, heads: Heads) -> tuple[Cost, Planned]:
    """The cost with that of any merge, and the first launch."""
    cache = blank(keys // PAGE, PAGE, heads.kv, heads.size)
    q, table = blank(sequences * queries, heads.queries, heads.size), blank(sequences, keys // PAGE, dtype=torch.int32)
    ends, used = blank(sequences + 1, dtype=torch.int32), blank(sequences, dtype=torch.int32)
    paged = {"seqused_k": used, "block_table": table, "causal": True}
    first, *merge = plan(gpu, lambda: ops.flash_attn_varlen_func(q, cache, cache, queries, ends, keys, **paged))
    if first.name == "attention":
        step = first.params["BlockN"]
    else:
        step = first.warps * 4 * max(256 // first.params["D"], 1) // math.ceil(heads.size / 256)
    splits = first.grid[1]
    turns = math.ceil((keys - queries / 2) / splits / step)
    found = cost(gpu, first, turns, sequences * keys * heads.kv * heads.size * 4)
    return found._replace(us=found.us + len(merge) * (GAP_US + MERGE_US_PER_SPLIT * splits)), first


def report(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        for heads in HEADS:
            for sequences, keys in DECODES:
                found, first = attention(gpu, sequences, 1, keys, heads)
                shape = "{}/{} of {}".format(*heads)
                counts = round(found.chain), f"{found.outside:.0%}", found.waves, f"{found.wave_use:.0%}"
                times = f"{found.us:.0f}", f"{found.dram_us / found.us:.0%}"
                rows.append([gpu.name, shape, sequences, keys, first.blocks, *counts, *times])
                is_short = sequences == 1 and keys <= SHORT_KEYS
                failures = {
                    f"has a warp of {found.chain:.0f} instructions": is_short and found.chain > MOST_CHAIN,
                    f"uses {found.wave_use:.0%} of its waves": found.waves > 1 and found.wave_use < LEAST_WAVE_USE,
                }
                yield from broken(f"a decode of {sequences} x {keys} keys, {shape}, on the {gpu.name}", failures)
    counts = "Longest warp", "Outside the loop", "Waves", "Wave use", "Modelled µs", "Of the DRAM's bandwidth"
    harness.table(["GPU", "Decode attention's heads", "Sequences", "Keys", "Blocks", *counts], rows)
