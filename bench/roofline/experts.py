"""`fused_experts` with 4-bit weights in groups of 128, over all of its launches, for seeded and uniform routing."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import harness
import torch
from support import sass

from jitcache import ops
from jitcache.ops import gemm
from jitcache.ops.weights import QuantizedWeight
from roofline.linear import BYTES_PER_WEIGHT
from roofline.model import BUSY, GAP_US, P40, V100, Gpu, Planned, blank, broken, cost, plan


class Layer(NamedTuple):
    name: str
    experts: int
    top_k: int
    width: int
    middle: int


LAYERS = (
    QWEN3_30B := Layer("Qwen3-30B-A3B", 128, 8, 2048, 768),
    Layer("Qwen3.5-35B-A3B", 256, 8, 2048, 512),
    Layer("Mixtral-8x7B", 8, 2, 4096, 14336),
)
TOKENS = 1, 4, 16, 64, 256, 2048

MOST_ISSUE_OVER_DRAM = 1.0  # for Qwen3-30B-A3B at 1 and 4 tokens, on a P40 and a V100
MOST_PADDING = 2.0  # the rows that CUDA cores multiply over the pairs, where that takes longer than the DRAM


class Experts(NamedTuple):
    us: float  # modelled
    issue_us: float  # of all the launches
    weights_us: float  # for the active experts' weights, at the nominal bandwidth
    padding: float  # of the first product
    products: list[Planned]
    launches: int


def launches(gpu: Gpu, layer: Layer, tokens: int) -> list[Planned]:
    def weight(k: int, n: int) -> QuantizedWeight:
        values = blank(layer.experts, n, k // 8, dtype=torch.int32)
        return QuantizedWeight(values, blank(layer.experts, n, math.ceil(k / 128), dtype=torch.float32), None, k, 128)

    weights = weight(layer.width, 2 * layer.middle), weight(layer.middle, layer.width)
    routing = blank(tokens, layer.top_k), blank(tokens, layer.top_k, dtype=torch.int32)
    return plan(gpu, lambda: ops.fused_experts(blank(tokens, layer.width), *weights, *routing))


def shares(layer: Layer, tokens: int) -> list[int]:
    """The tokens of each expert that has any."""
    draw = random.Random(0)
    return list(
        Counter(each for _ in range(tokens) for each in draw.sample(range(layer.experts), layer.top_k)).values()
    )


def issue_us(gpu: Gpu, launch: Planned, blocks: int, instructions: int) -> float:
    return gpu.us(math.ceil(blocks / gpu.multiprocessors) * launch.warps * instructions / gpu.schedulers)


def experts(gpu: Gpu, layer: Layer, tokens: int) -> Experts:
    """Pairs that share an expert are taken to share its weights in L2."""
    planned, counts, pairs = launches(gpu, layer, tokens), shares(layer, tokens), tokens * layer.top_k
    products = [each for each in planned if each.name == "grouped_gemm"]
    sizes = (layer.width, 2 * layer.middle, 2 * layer.middle), (layer.middle, layer.width, 4 * layer.width)
    us = issue = weight_bytes = 0.0
    rows = []
    for product, (k, n, out_bytes) in zip(products, sizes, strict=True):
        block_m, block_n = product.params["BlockM"], product.params["BlockN"]
        tiles, stored = sum(math.ceil(each / block_m) for each in counts), len(counts) * k * n * BYTES_PER_WEIGHT
        blocks, turns = tiles * math.ceil(n / block_n), math.ceil(k / gemm.k_per_turn(product.params, product.warps))
        found = cost(gpu, product, turns, stored + pairs * (2 * k + out_bytes), blocks)
        to_leave = next(index for index, each in enumerate(sass.disassemble(product.cubin)) if each.opcode == "EXIT")
        spare = issue_us(gpu, product, product.blocks - blocks, to_leave + 1)
        us, issue, weight_bytes = us + found.us + spare / BUSY, issue + found.issue_us + spare, weight_bytes + stored
        rows.append(tiles * block_m)
    for other in (each for each in planned if each.name != "grouped_gemm"):
        # These are small, so each is charged for all of its code on every trip of its loop.
        is_sum = other.name == "experts_sum"
        trips = layer.top_k if is_sum else math.ceil(pairs / other.warps / 32)
        own = issue_us(gpu, other, other.blocks, trips * len(sass.disassemble(other.cubin)))
        moved = is_sum * layer.width * (4 * pairs + 2 * tokens)
        us, issue = us + GAP_US + max(own / BUSY, gpu.dram_us(moved) / gpu.attainable), issue + own
    return Experts(us, issue, gpu.dram_us(weight_bytes), rows[0] / pairs, products, len(planned))


def report(gpus: Sequence[Gpu]) -> Iterator[str]:
    rows = []
    for gpu in gpus:
        for layer in LAYERS:
            for tokens in TOKENS:
                found = experts(gpu, layer, tokens)
                ratio, tiles = found.issue_us / found.weights_us, [each.params for each in found.products]
                counts = found.launches, f"{found.padding:.2f}", f"{ratio:.2f}", f"{found.us:.0f}"
                rows.append(
                    [gpu.name, layer.name, tokens, ", ".join(map("{BlockM}x{BlockN}".format_map, tiles)), *counts]
                )
                is_limited = gpu in (P40, V100) and layer == QWEN3_30B and tokens <= 4
                is_arithmetic = ratio > 1 and not tiles[0]["TensorCores"]
                failures = {
                    f"issue for {ratio:.2f} of their DRAM time": is_limited and ratio > MOST_ISSUE_OVER_DRAM,
                    f"multiply {found.padding:.2f} rows for each pair": is_arithmetic and found.padding > MOST_PADDING,
                }
                yield from broken(f"{layer.name}'s experts at {tokens} tokens on the {gpu.name}", failures)
    counts = "Launches", "Rows for each pair", "Issue over DRAM time", "Modelled µs"
    harness.table(["GPU", "4-bit experts", "Tokens", "Tiles", *counts], rows)
