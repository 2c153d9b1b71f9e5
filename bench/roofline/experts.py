"""`fused_experts`, with each (token, choice) pair on an expert of its own while they last."""

import math
from collections.abc import Iterator, Sequence

import harness
import torch

from jitcache import ops
from roofline.model import Gpu, Planned, blank, cost, plan

EXPERTS, TOP_K, WIDTH, MIDDLE = 128, 8, 2048, 768  # Qwen3-30B-A3B's
SHAPES = (WIDTH, 2 * MIDDLE), (MIDDLE, WIDTH)  # K and N


def launches(gpu: Gpu, tokens: int) -> list[Planned]:
    weights = [blank(EXPERTS, n, k, dtype=torch.float8_e4m3fn) for k, n in SHAPES]
    scales = dict.fromkeys(("w1_scale", "w2_scale"), torch.ones(EXPERTS))
    routing = blank(tokens, TOP_K), blank(tokens, TOP_K, dtype=torch.int32)
    return plan(gpu, lambda: ops.fused_experts(blank(tokens, WIDTH), *weights, *routing, **scales))


def report(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        for tokens in (1, 4, 32):
            planned, active = launches(gpu, tokens), min(TOP_K * tokens, EXPERTS)
            for product, (k, n) in zip([each for each in planned if each.name == "grouped_gemm"], SHAPES, strict=True):
                block_m, block_n = product.params["BlockM"], product.params["BlockN"]
                step = 64 if product.params["TensorCores"] else product.warps * 512 if block_m < 16 else 32
                found = cost(gpu, product, math.ceil(k / step), active * k * n, active * math.ceil(n / block_n))
                counts = f"{found.outside:.0%}", f"{found.issue_us / found.dram_us:.2f}"
                rows.append([gpu.name, tokens, k, f"{block_m}x{block_n}", len(planned), *counts])
    header = ["GPU", "FP8 experts' tokens", "K", "Tile", "Launches", "Outside the loop", "Issue over DRAM time"]
    harness.table(header, rows)
    yield from ()
