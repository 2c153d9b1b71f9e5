"""Attention over a paged cache."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import harness
import torch
from support import loop_counts, sass

from jitcache import ops
from jitcache.ops.attention import keys_in_a_turn
from jitcache.ops.attention_splits import Batch, Block, Division
from roofline.model import BUSY, GAP_US, Cost, Gpu, Planned, blank, broken, cost, plan

PAGE = 16
MERGE_US_PER_SPLIT = 0.3  # an assumption, simulated at 32 splits

MOST_CHAIN, SHORT_KEYS = 6000, 2048  # the longest warp's instructions, in one 16-bit sequence of up to so many keys
LEAST_WAVE_USE = 0.8  # where there are several waves
LONG_KEYS = 32768  # in a whole batch. From there on, the next two hold
MOST_FP8_ISSUE, FP8_GPUS = 1.0, ("P40", "V100")  # issue time over DRAM time
LEAST_DRAM_SHARE = 0.6  # on CUDA cores and in 16 bits, where the model lets a kernel have 70 to 80%
GRAPH_BOUND = 131072  # the max_seqlen_k with which a server captures its graphs


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int

    def __str__(self) -> str:
        return f"{self.queries}/{self.kv} of {self.size}"


class Step(NamedTuple):
    sequences: int
    keys: int
    fp8: bool = False
    bound: int | None = None  # its max_seqlen_k, if that is not `keys`
    queries: int = 1


HEADS = Heads(32, 8, 128), Heads(32, 4, 128), Heads(16, 2, 256)  # Qwen3-8B, Qwen3-30B-A3B, Qwen3.5-35B-A3B
STEPS = (
    *(Step(1, keys) for keys in (256, 1024, 2048, 8192, 32768)),
    *(Step(sequences, keys, bound=GRAPH_BOUND) for sequences, keys in ((1, 256), (1, 2048), (32, 256))),
    *(Step(32, 2048), Step(1, 32768, fp8=True), Step(32, 2048, fp8=True)),
)
# Where issue time misses its target. The table says so, and the report fails if they grow past these figures.
MISSED_FP8_ISSUE = {
    ("V100", HEADS[1], Step(32, 2048, fp8=True)): 1.03,
    ("V100", HEADS[2], Step(32, 2048, fp8=True)): 1.12,
}


def attention(
    gpu: Gpu, sequences: int, queries: int, keys: int, heads: Heads, fp8: bool = False, bound: int | None = None
) -> tuple[Cost, Planned]:
    """The cost with that of any merge, and the first launch."""
    cache = blank(1, PAGE, heads.kv, heads.size, dtype=torch.float8_e4m3fn if fp8 else torch.float16)
    q, table = blank(sequences * queries, heads.queries, heads.size), blank(sequences, keys // PAGE, dtype=torch.int32)
    ends, used = blank(sequences + 1, dtype=torch.int32), blank(sequences, dtype=torch.int32)
    paged = {"seqused_k": used, "block_table": table, "causal": True}
    call = functools.partial(ops.flash_attn_varlen_func, q, cache, cache, queries, ends, bound or keys, **paged)
    first, *merge = plan(gpu, call)

    # As `find_work` does it, in kernels_src/include/attention_scheduler.cuh.
    (blocks, splits, _), step, seen = first.grid, keys_in_a_turn(first.params, first.warps), keys - queries // 2
    division = Division(splits, Block(first.warps, step, first.resident * gpu.multiprocessors))
    share, unit = max(seen / splits, division.least_turns(Batch(sequences, blocks, keys)) * step), max(step, PAGE)
    keys_per_split = math.ceil(share / unit) * unit
    turns, busy = math.ceil(min(keys_per_split, seen) / step), blocks * math.ceil(seen / keys_per_split)

    size = 2 * sequences * keys * heads.kv * heads.size * cache.itemsize
    summing = summing_instructions(first) if first.name == "attention_decode" else 0
    found = cost(gpu, first, turns + summing / first.turn["instructions"], size, busy)
    # The block of an unused split leaves before it has run half of what is outside the loop.
    leaving = gpu.us((first.blocks - busy) * first.warps * first.outside / 2 / gpu.multiprocessors / gpu.schedulers)
    us = found.us + leaving / BUSY + len(merge) * (GAP_US + MERGE_US_PER_SPLIT * splits)
    return found._replace(us=us, outside=found.outside + summing / found.chain), first


def summing_instructions(launch: Planned) -> int:
    """What the two loops of `store_sums` run in its two passes, beyond the one trip that is counted already."""
    size, (inner, outer) = launch.params["D"], _summing_loops(launch.cubin)
    warps = launch.warps // math.ceil(size / 256)
    items = math.ceil(launch.params["BlockM"] * (32 if size > 128 else size // 8) / (32 * warps))
    return 2 * (items * (outer + (warps - 1) * inner) - outer)


@functools.cache
def _summing_loops(cubin: bytes) -> tuple[int, int]:
    """The lengths of the longest inner loop and of the longest outer one."""
    loops = loop_counts.loops_after_main(sass.disassemble(cubin))
    inner = [each for each in loops if any(other.start < each.start < other.stop for other in loops)]
    return max(map(len, inner)), max(map(len, loops))


def report(gpus: Sequence[Gpu], all_heads: Sequence[Heads] = HEADS, steps: Sequence[Step] = STEPS) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        for heads in all_heads:
            for step in steps:
                found, first = attention(gpu, step.sequences, step.queries, step.keys, heads, step.fp8, step.bound)
                what = f"{step.sequences} x {step.keys}" + ", FP8" * step.fp8 + ", in a graph" * bool(step.bound)
                what += f", {step.queries} queries" * (step.queries > 1)
                issue, share = found.issue_us / found.dram_us, found.dram_us / found.us
                missed = " (missed)" * ((gpu.name, heads, step) in MISSED_FP8_ISSUE and issue > MOST_FP8_ISSUE)
                shape = f"{first.grid[0]} x {first.grid[1]} x {first.warps}"
                counts = round(found.chain), f"{found.outside:.0%}", found.waves, f"{found.wave_use:.0%}"
                rows.append(
                    [gpu.name, heads, what, shape, *counts, f"{issue:.2f}{missed}", f"{found.us:.0f}", f"{share:.0%}"]
                )
                yield from broken(
                    f"a decode of {what}, {heads}, on the {gpu.name}", _failures(gpu, heads, step, found, first)
                )
    counts = "Blocks x splits x warps", "Longest warp", "Outside the loop", "Waves", "Wave use", "Issue over DRAM time"
    times = "Modelled µs", "Of the DRAM's bandwidth"
    harness.table(["GPU", "Decode attention's heads", "Sequences x keys", *counts, *times], rows)


def _failures(gpu: Gpu, heads: Heads, step: Step, found: Cost, first: Planned) -> dict[str, object]:
    is_short = step.sequences == 1 and step.keys <= SHORT_KEYS and not step.fp8
    is_long, on_cuda_cores = step.sequences * step.keys >= LONG_KEYS, first.name == "attention_decode"
    issue, share = found.issue_us / found.dram_us, found.dram_us / found.us
    most_issue = MISSED_FP8_ISSUE.get((gpu.name, heads, step), MOST_FP8_ISSUE)
    issue_is_limited = is_long and step.fp8 and gpu.name in FP8_GPUS
    share_is_limited = is_long and on_cuda_cores and not step.fp8
    in_waves = found.waves > 1 and not step.bound  # the host cannot fit waves to lengths that it does not know
    return {
        f"has a warp of {found.chain:.0f} instructions": is_short and found.chain > MOST_CHAIN,
        f"uses {found.wave_use:.0%} of its waves": in_waves and found.wave_use < LEAST_WAVE_USE,
        f"takes {issue:.2f} times its DRAM time to issue": issue_is_limited and issue > most_issue,
        f"reaches {share:.0%} of the DRAM's bandwidth": share_is_limited and share < LEAST_DRAM_SHARE,
        "spills": first.local_bytes and on_cuda_cores,
    }
