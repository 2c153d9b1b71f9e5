"""`quantized_linear` with 4-bit weights in groups of 128."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import harness
import torch

from jitcache import ops
from jitcache.ops import gemm
from jitcache.ops.weights import QuantizedWeight
from roofline.model import GAP_US, P100, Cost, Gpu, Planned, blank, broken, cost, plan

SHAPES = {"4096 square": (4096, 4096), "Qwen3-4B's down": (9728, 2560), "Llama 70B's QKV": (8192, 10240)}  # K and N
TOKENS = 1, 2, 8, 16, 17, 32, 33, 64, 65, 256
BYTES_PER_WEIGHT = 17 / 32  # with its share of a scale

MOST_STEP = 1.6  # the cost of one more token, over the cost without it
MOST_ISSUE_OVER_DRAM = 1.3  # at one token on a P100


class Linear(NamedTuple):
    cost: Cost  # of the launch that multiplies, with the time of the others added
    product: Planned
    launches: int


def linear(gpu: Gpu, tokens: int, k: int, n: int) -> Linear:
    weight = QuantizedWeight(blank(n, k // 8, dtype=torch.int32), blank(n, k // 128, dtype=torch.float32), None, k, 128)
    launches = plan(gpu, lambda: ops.quantized_linear(blank(tokens, k), weight))
    (product,) = (each for each in launches if each.name == "quantized_linear")
    splits, step = product.grid[1], gemm.k_per_turn(product.params, product.warps)
    partial_bytes = 8 * splits * tokens * n * (splits > 1)  # written and read
    # Half of the scaled inputs' workspace is for the remainders beside outliers, which the model takes to be absent.
    scaled_bytes = tokens * gemm.prescaled_row(k)[1] // 2 * gemm.is_prescaled(product.params)
    moved = k * n * BYTES_PER_WEIGHT + (scaled_bytes or 2 * tokens * k) + 2 * tokens * n + partial_bytes
    found = cost(gpu, product, math.ceil(min(gemm.k_per_split(k, splits), k) / step), moved)
    others_us = GAP_US * (len(launches) - 1)
    if scaled_bytes:
        others_us += gpu.dram_us(2 * tokens * k + scaled_bytes) / gpu.attainable
    return Linear(found._replace(us=found.us + others_us), product, len(launches))


def report(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        for name, (k, n) in SHAPES.items():
            found = {tokens: linear(gpu, tokens, k, n) for tokens in TOKENS}
            for tokens, (own, product, launches) in found.items():
                ratio = own.issue_us / gpu.dram_us(k * n * BYTES_PER_WEIGHT)
                step = own.us / found[tokens - 1].cost.us if tokens - 1 in found else 0
                tile = "{BlockM}x{BlockN}".format(**product.params)
                counts = f"{own.outside:.0%}", f"{ratio:.2f}", f"{own.wave_use:.0%}", f"{own.us:.0f}"
                rows.append([gpu.name, name, tokens, tile, launches, *counts, f"{step:.2f}" if step else ""])
                failures = {
                    f"costs {step:.2f} times one token fewer": gpu.sm < 80 and step > MOST_STEP,
                    f"issues for {ratio:.2f} of its DRAM time": (gpu, tokens) == (P100, 1)
                    and ratio > MOST_ISSUE_OVER_DRAM,
                }
                yield from broken(f"{name} at {tokens} tokens on the {gpu.name}", failures)
    counts = "Outside the loop", "Issue over DRAM time", "Wave use", "Modelled µs", "Over one token fewer"
    harness.table(["GPU", "4-bit linear", "Tokens", "Tile", "Launches", *counts], rows)
