"""The operators on a GPU, against a device copy and torch's own kernels. Results are checked before timing.

With JITCACHE_EMULATE it runs tiny sizes, which tests this script and measures nothing.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import harness
import references
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitcache import ops

EMULATED = bool(os.environ.get("JITCACHE_EMULATE"))
DEVICE = "cpu" if EMULATED else "cuda"
REPEATS, ROUNDS = (1, 1) if EMULATED else (20, 15)
TARGETS = {
    "elementwise": "90% of a copy at the large sizes",
    "attention": "1x in prefill, and over 1x in decode",
    "experts": "over 1x up to 64 tokens, and 80% of a copy at decode sizes",
}


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    expected: torch.Tensor  # of what `ours` first returns
    theirs: Callable[[], object]
    least_bytes: int = 0  # for the kernels that memory bounds


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(torch.float16)


def elementwise(tokens: int, width: int) -> Iterator[Case]:
    x, residual, out, pair = (
        normal(tokens, width),
        normal(tokens, width),
        normal(tokens, width),
        normal(tokens, 2 * width),
    )
    weight, size, exact = normal(width), f"{tokens} x {width}", x.double()
    yield Case(
        f"rmsnorm {size}",
        lambda: ops.rmsnorm(x, weight, out=out),
        references.rms(exact) * weight,
        lambda: functional.rms_norm(x, [width], weight, 1e-6),
        2 * x.nbytes,
    )
    yield Case(
        f"layernorm {size}",
        lambda: ops.layernorm(x, weight, out=out),
        references.rms(exact - exact.mean(-1, keepdim=True)) * weight,
        lambda: functional.layer_norm(x, [width], weight),
        2 * x.nbytes,
    )
    gate, up = pair.chunk(2, -1)
    yield Case(
        f"silu_and_mul {size}",
        lambda: ops.silu_and_mul(pair, out),
        functional.silu(gate.double()) * up,
        lambda: functional.silu(gate) * up,
        3 * x.nbytes,
    )
    yield Case(
        f"fused_add_rmsnorm {size}",
        lambda: ops.fused_add_rmsnorm(x, residual, weight) or x,
        references.rms(exact + residual) * weight,
        lambda: functional.rms_norm(residual.add_(x), [width], weight, 1e-6),
        4 * x.nbytes,
    )
    heads, angles, positions = normal(tokens, width // 64, 64), normal(tokens, 64), torch.arange(tokens, device=DEVICE)
    yield Case(
        f"rotary_embedding {size}",
        lambda: ops.rotary_embedding(positions, heads, None, 64, angles, True) or heads,
        references.rotate(heads.double(), angles.double(), True),
        lambda: references.rotate(heads, angles, True),
        2 * x.nbytes,
    )
    pages = [normal(tokens, 1, width // 64, 64) for _ in range(2)]
    yield Case(
        f"reshape_and_cache_flash {size}",
        lambda: ops.reshape_and_cache_flash(heads, out.view_as(heads), *pages, positions) or pages[0][:, 0],
        heads.double(),
        lambda: [page.index_copy_(0, positions, heads[:, None]) for page in pages],
        4 * x.nbytes,
    )


def attention(batch: int, queries: int, keys: int, heads: int, kv_heads: int, size: int) -> Case:
    q, k, v = (
        normal(batch * queries, heads, size),
        normal(batch * keys, kv_heads, size),
        normal(batch * keys, kv_heads, size),
    )
    ends = [torch.arange(batch + 1, dtype=torch.int32, device=DEVICE) * length for length in (queries, keys)]
    batched = [each.unflatten(0, (batch, -1)).transpose(1, 2) for each in (q, k, v)]
    last = min(queries, 64)  # the score matrix of a whole long prefill would not fit in float64
    expected, _ = references.attention(q[-last:].double(), k[-keys:].double(), v[-keys:].double(), causal=True)

    def theirs() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(*batched, is_causal=queries > 1, enable_gqa=True)

    def ours() -> torch.Tensor:
        return ops.flash_attn_varlen_func(q, k, v, queries, ends[0], keys, ends[1], causal=True)[-last:]

    phase = "decode" if queries == 1 else "prefill"
    return Case(
        f"{phase} {batch} x {keys}, {heads}/{kv_heads} heads of {size}",
        ours,
        expected,
        theirs,
        2 * k.nbytes * (queries == 1),
    )


def experts(tokens: int, count: int, width: int, middle: int) -> Case:
    """FP8, two experts to a token. The loop over torch._scaled_mm is handed its tokens already grouped."""
    fp8, x = torch.float8_e4m3fn, normal(tokens, width)
    w1, w2 = normal(count, 2 * middle, width).to(fp8), normal(count, width, middle).to(fp8)
    shares, ids = torch.rand(tokens, count, device=DEVICE).topk(2)
    s1, s2 = (torch.full((count,), depth**-0.5, device=DEVICE) for depth in (width, middle))
    fixed = torch.full((1,), 0.05, device=DEVICE)
    scales = {"w1_scale": s1, "w2_scale": s2, "a1_scale": fixed, "a2_scale": fixed}
    groups = {expert: torch.where(ids == expert) for expert in ids.unique().tolist()}

    def product(values: torch.Tensor, weights: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm((values / fixed).to(fp8), weights.T, fixed, scale, out_dtype=x.dtype)

    def theirs() -> torch.Tensor:
        out = torch.zeros_like(x)
        for expert, (own, choices) in groups.items():
            gate, up = product(x[own], w1[expert], s1[expert].clone()).chunk(2, -1)
            result = product(functional.silu(gate) * up, w2[expert], s2[expert].clone())
            out.index_add_(0, own, (result * shares[own, choices, None]).to(x.dtype))
        return out

    expected, least = references.experts(x, w1, w2, shares, ids, **scales), len(groups) * (w1[0].nbytes + w2[0].nbytes)
    return Case(
        f"fused_experts, {tokens} tokens",
        lambda: ops.fused_experts(x, w1, w2, shares, ids, **scales),
        expected,
        theirs,
        least,
    )


def cases(part: str) -> Iterator[Case]:
    if part == "elementwise":
        for shape in [(4, 128)] if EMULATED else [(16, 4096), (16384, 4096), (8192, 8192)]:
            yield from elementwise(*shape)
    elif part == "experts":  # Mixtral-8x7B at 4-way tensor parallel
        shapes = [(3, 4, 64, 32)] if EMULATED else [(tokens, 8, 4096, 3584) for tokens in (1, 4, 16, 64, 256, 2048)]
        yield from (experts(*shape) for shape in shapes)
    elif EMULATED:
        yield from (attention(2, queries, 24, 4, 2, 64) for queries in (24, 1))
    else:
        for size in (64, 128):
            for shape in ((8, 1024, 1024), (2, 4096, 4096), (1, 1, 32768), (16, 1, 4096), (128, 1, 1024)):
                yield attention(*shape, 32, 8, size)


def timer(work: Callable[[], object]) -> Callable[[], float]:
    """Microseconds on the device. A graph keeps the host's time out of it."""
    work()

    def repeat() -> None:
        for _ in range(REPEATS):
            work()

    if not EMULATED:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            repeat()

    def measure() -> float:
        started = time.perf_counter()
        repeat() if EMULATED else (graph.replay(), torch.cuda.synchronize())
        return 1e6 * (time.perf_counter() - started) / REPEATS

    return measure


def measure(case: Case) -> list[object]:
    if not (error := references.relative_error(case.ours(), case.expected)) < 0.005:
        sys.exit(f"{case.name} is wrong: its relative error is {error:.3g}.")
    works = {"ours": case.ours, "theirs": case.theirs}
    if case.least_bytes:
        works["copy"] = functools.partial(torch.Tensor.copy_, *(normal(case.least_bytes // 4) for _ in range(2)))
    times = harness.interleaved({name: timer(work) for name, work in works.items()}, ROUNDS)
    share = f"{100 * times['copy'] / times['ours']:.0f}%" if case.least_bytes else ""
    return [case.name, f"{times['ours']:.1f}", f"{times['theirs'] / times['ours']:.2f}x", share]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(TARGETS))
    part = parser.parse_args().part
    torch.manual_seed(0)
    print("On the emulator: these times mean nothing." if EMULATED else torch.cuda.get_device_name())
    harness.table(["", "µs", "Speed against torch", "Of a copy's bandwidth"], [measure(case) for case in cases(part)])
    print(f"Target: {TARGETS[part]}.")


if __name__ == "__main__":
    main()
