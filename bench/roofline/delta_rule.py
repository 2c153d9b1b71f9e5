"""`gated_delta_rule` at K = V = 128. Every instruction is counted, as if no branch skipped any."""

from collections.abc import Iterator, Sequence

import harness
import torch
from support import loop_counts, sass, traffic

from jitcache import ops
from roofline.model import Gpu, Planned, blank, broken, plan

KEY_HEADS, HEADS, SIZE = 16, 32, 128  # Qwen3.5-35B-A3B's
CHUNK = 16  # the tokens that are staged together

MOST_INSTRUCTIONS = 6  # for each element of the state and token


def launch(gpu: Gpu, dtype: torch.dtype) -> Planned:
    keys, values = (blank(1, each, SIZE, dtype=dtype) for each in (KEY_HEADS, HEADS))
    gates, state = blank(1, HEADS, dtype=dtype), blank(1, HEADS, SIZE, SIZE, dtype=torch.float32)
    ends = blank(2, dtype=torch.int32)
    return plan(gpu, lambda: ops.gated_delta_rule(keys, keys, values, gates, gates, state, ends))[0]


def report(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows, elements = [], HEADS * SIZE * SIZE
    for gpu in gpus:
        for dtype in torch.float16, torch.bfloat16:
            planned, passes = launch(gpu, dtype), traffic.delta_rule(2 * CHUNK + 1)
            token, chunk, whole = loop_counts.nested_lengths(sass.disassemble(planned.cubin))
            warps = planned.blocks * planned.warps
            prefill, decode = (32 * warps * each / elements for each in (token + (chunk - token) / CHUNK, whole))
            issue = gpu.us(warps * whole / gpu.multiprocessors / gpu.schedulers) / gpu.dram_us(8 * elements)
            rows.append([gpu.name, dtype, f"{prefill:.2f}", f"{decode:.1f}", f"{issue:.2f}", f"{passes:.2f}"])
            failures = {
                f"takes {prefill:.2f} instructions for each element and token": prefill > MOST_INSTRUCTIONS,
                f"moves its state {passes:.2f} times": passes != 1,
                "uses local memory": planned.local_bytes,
            }
            yield from broken(f"gated_delta_rule in {dtype} on the {gpu.name}", failures)
    counts = "Instructions for each element and token", "At one token", "Issue over DRAM time at one token"
    harness.table(["GPU", "gated_delta_rule", *counts, "Reads and writes of the state"], rows)
