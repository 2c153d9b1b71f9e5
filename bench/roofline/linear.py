"""`quantized_linear` with 4-bit weights in groups of 128."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import harness
import torch
from support import sass

from jitcache import ops
from jitcache.ops import gemm
from jitcache.ops.weights import QuantizedWeight
from roofline.model import BUSY, GAP_US, P40, P100, Cost, Gpu, Planned, blank, broken, cost, plan

SHAPES = {"4096 square": (4096, 4096), "Qwen3-4B's down": (9728, 2560), "Llama 70B's QKV": (8192, 10240)}  # K and N
PROMPT_TOKENS = 2048
TOKENS = 1, 2, 8, 16, 17, 32, 33, 64, 65, 256, PROMPT_TOKENS
BYTES_PER_WEIGHT = 17 / 32  # with its share of a scale

MOST_STEP = 1.6  # the cost of one more token, over the cost without it
MOST_ISSUE_OVER_DRAM = 1.3  # at one token on a P100
MOST_DP2A_INSTRUCTIONS = 42  # for 4096 useful FLOP of a prompt on sm_61


class Linear(NamedTuple):
    cost: Cost  # of the launch that multiplies, with the time of the others added
    product: Planned
    launches: int
    instructions: float  # of all the warps that scale the input or multiply


def linear(gpu: Gpu, tokens: int, k: int, n: int) -> Linear:
    """The cost of a call whose input has no outlier that would make `dp2a` repeat a step."""
    scales = blank(n, math.ceil(k / 128), dtype=torch.float32)
    weight = QuantizedWeight(blank(n, k // 8, dtype=torch.int32), scales, None, k, 128)
    launches = {each.name: each for each in plan(gpu, lambda: ops.quantized_linear(blank(tokens, k), weight))}
    product, input_bytes = launches["quantized_linear"], 2 * tokens * k
    others_us, instructions = GAP_US * (len(launches) - 1), 0
    if scaling := launches.get("scale_inputs"):
        scaled_bytes = tokens * gemm.prescaled_row(k)[1] // 2  # the other half is for the remainders beside outliers
        instructions = scaling.blocks * scaling.warps * len(sass.disassemble(scaling.cubin))  # at most: it has no loop
        issue_us = gpu.us(instructions / gpu.multiprocessors / gpu.schedulers)
        others_us += max(gpu.dram_us(input_bytes + scaled_bytes) / gpu.attainable, issue_us / BUSY)
        input_bytes = scaled_bytes

    splits = product.grid[1]
    turns = math.ceil(min(gemm.k_per_split(k, splits), k) / gemm.k_per_turn(product.params, product.warps))
    partial_bytes = 8 * splits * tokens * n * (splits > 1)  # written and read
    found = cost(gpu, product, turns, k * n * BYTES_PER_WEIGHT + input_bytes + 2 * tokens * n + partial_bytes)
    instructions += product.blocks * product.warps * found.chain
    return Linear(found._replace(us=found.us + others_us), product, len(launches), instructions)


def report(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        for name, (k, n) in SHAPES.items():
            found = {tokens: linear(gpu, tokens, k, n) for tokens in TOKENS}
            for tokens, (own, product, launches, instructions) in found.items():
                ratio, per_flop = (
                    own.issue_us / gpu.dram_us(k * n * BYTES_PER_WEIGHT),
                    2048 * instructions / (tokens * k * n),
                )
                step = own.us / found[tokens - 1].cost.us if tokens - 1 in found else 0
                tile = "{BlockM}x{BlockN}".format(**product.params)
                counts = f"{per_flop:.1f}", f"{own.outside:.0%}", f"{ratio:.2f}", f"{own.wave_use:.0%}", f"{own.us:.0f}"
                rows.append([gpu.name, name, tokens, tile, launches, *counts, f"{step:.2f}" if step else ""])
                is_slow_gemv = (gpu, tokens) == (P100, 1) and ratio > MOST_ISSUE_OVER_DRAM
                is_slow_dp2a = (gpu, tokens) == (P40, PROMPT_TOKENS) and per_flop > MOST_DP2A_INSTRUCTIONS
                failures = {
                    f"costs {step:.2f} times one token fewer": gpu.sm < 80 and step > MOST_STEP,
                    f"issues for {ratio:.2f} of its DRAM time": is_slow_gemv,
                    f"takes {per_flop:.1f} instructions for 4096 FLOP": is_slow_dp2a,
                    "spills": product.local_bytes,
                }
                yield from broken(f"{name} at {tokens} tokens on the {gpu.name}", failures)
    counts = "Instructions for 4096 useful FLOP", "Outside the loop", "Issue over DRAM time", "Wave use", "Modelled µs"
    harness.table(["GPU", "4-bit linear", "Tokens", "Tile", "Launches", *counts, "Over one token fewer"], rows)
