"""The problems that operators are timed on, each with its float64 answer and torch's ways of doing the same."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from support import checkpoints, references
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitcache import ops, quantized_weight

DEVICE = "cpu" if os.environ.get("JITCACHE_EMULATE") else "cuda"


class Case(NamedTuple):
    name: str
    ours: Callable[[], torch.Tensor]
    expected: torch.Tensor  # of what `ours` returns
    peers: Mapping[str, Callable[[], object]]
    least_bytes: int = 0  # for the kernels that memory bounds
    overwritten: Sequence[torch.Tensor] = ()  # inputs that must be put back before each run
    also_right: Sequence[torch.Tensor] = ()  # what other variants give


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(torch.float16)


def rmsnorm(tokens: int, width: int) -> Case:
    x, weight = normal(tokens, width), normal(width)
    return Case(
        f"rmsnorm {tokens} x {width}",
        lambda: ops.rmsnorm(x, weight),
        references.rms(x.double()) * weight,
        {"rms_norm": lambda: functional.rms_norm(x, [width], weight, 1e-6)},
        2 * x.nbytes,
    )


def layernorm(tokens: int, width: int) -> Case:
    x, weight = normal(tokens, width), normal(width)
    return Case(
        f"layernorm {tokens} x {width}",
        lambda: ops.layernorm(x, weight),
        references.rms(x.double() - x.double().mean(-1, keepdim=True)) * weight,
        {"layer_norm": lambda: functional.layer_norm(x, [width], weight)},
        2 * x.nbytes,
    )


def silu_and_mul(tokens: int, width: int) -> Case:
    pair = normal(tokens, 2 * width)
    gate, up = pair.chunk(2, -1)
    return Case(
        f"silu_and_mul {tokens} x {width}",
        lambda: ops.silu_and_mul(pair),
        functional.silu(gate.double()) * up,
        {"silu, mul": lambda: functional.silu(gate) * up},
        3 * gate.nbytes,
    )


def fused_add_rmsnorm(tokens: int, width: int) -> Case:
    x, residual, weight = normal(tokens, width), normal(tokens, width), normal(width)
    return Case(
        f"fused_add_rmsnorm {tokens} x {width}",
        lambda: ops.fused_add_rmsnorm(x, residual, weight) or x,
        references.rms(x.double() + residual) * weight,
        {"add_, rms_norm": lambda: functional.rms_norm(residual.add_(x), [width], weight, 1e-6)},
        4 * x.nbytes,
        [x, residual],
    )


def rotary_embedding(tokens: int, width: int) -> Case:
    heads, angles, positions = normal(tokens, width // 64, 64), normal(tokens, 32), torch.arange(tokens, device=DEVICE)
    cache = torch.cat([angles.cos(), angles.sin()], -1)
    return Case(
        f"rotary_embedding {tokens} x {width}",
        lambda: ops.rotary_embedding(positions, heads, None, 64, cache, True) or heads,
        references.rotate(heads.double(), cache.double(), True),
        {"elementwise ops": lambda: references.rotate(heads, cache, True)},
        2 * heads.nbytes,
        [heads],
    )


def reshape_and_cache_flash(tokens: int, width: int) -> Case:
    new, slots = [normal(tokens, width // 64, 64) for _ in range(2)], torch.arange(tokens, device=DEVICE)
    pages = [normal(tokens, 1, width // 64, 64) for _ in range(2)]
    return Case(
        f"reshape_and_cache_flash {tokens} x {width}",
        lambda: ops.reshape_and_cache_flash(*new, *pages, slots) or pages[0][:, 0],
        new[0].double(),
        {"index_copy_": lambda: [pages[i].index_copy_(0, slots, new[i][:, None]) for i in range(2)]},
        4 * new[0].nbytes,
        pages,
    )


def topk_softmax(tokens: int, width: int) -> Case:
    """Eight experts for each token. A router has far fewer outputs than inputs."""
    logits = normal(tokens, max(width // 32, 8))
    return Case(
        f"topk_softmax {tokens} x {logits.shape[1]}",
        lambda: ops.topk_softmax(logits, 8)[0],
        references.topk_softmax(logits.double(), 8)[0],
        {"softmax, topk": lambda: logits.softmax(-1, torch.float32).topk(8)},
    )


def attention(batch: int, queries: int, keys: int, heads: int, kv_heads: int, size: int) -> Case:
    q = normal(batch * queries, heads, size)
    k, v = (normal(batch * keys, kv_heads, size) for _ in range(2))
    ends = [torch.arange(batch + 1, dtype=torch.int32, device=DEVICE) * length for length in (queries, keys)]
    batched = [each.unflatten(0, (batch, -1)).transpose(1, 2) for each in (q, k, v)]
    last = min(queries, 64)  # the score matrix of a whole long prefill would not fit in float64
    expected, _ = references.attention(q[-last:].double(), k[-keys:].double(), v[-keys:].double(), causal=True)

    def sdpa(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(*batched, is_causal=queries > 1, enable_gqa=True)

    return Case(
        f"{'decode' if queries == 1 else 'prefill'} {batch} x {keys}, {heads}/{kv_heads} heads of {size}",
        lambda: ops.flash_attn_varlen_func(q, k, v, queries, ends[0], keys, ends[1], causal=True)[-last:],
        expected,
        {"cuDNN": lambda: sdpa(SDPBackend.CUDNN_ATTENTION), "flash": lambda: sdpa(SDPBackend.FLASH_ATTENTION)},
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
    first_scale, second_scale = s1[:1].clone(), s2[:1].clone()

    def product(values: torch.Tensor, weights: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm((values / fixed).to(fp8), weights.T, fixed, scale, out_dtype=x.dtype)

    def loop() -> torch.Tensor:
        out = torch.zeros_like(x)
        for expert, (own, choices) in groups.items():
            gate, up = product(x[own], w1[expert], first_scale).chunk(2, -1)
            result = product(functional.silu(gate) * up, w2[expert], second_scale)
            out.index_add_(0, own, (result * shares[own, choices, None]).to(x.dtype))
        return out

    return Case(
        f"fused_experts, {tokens} tokens",
        lambda: ops.fused_experts(x, w1, w2, shares, ids, **scales),
        references.experts(x, w1, w2, shares, ids, **scales),
        {"_scaled_mm loop": loop},
        len(groups) * (w1[0].nbytes + w2[0].nbytes),
        also_right=[references.experts(x, w1, w2, shares, ids, **scales, fp8_inputs=(True, True))],
    )


def linear(format: str, tokens: int, k: int, n: int) -> Case:
    x, weights = normal(tokens, k), normal(k, n) * k**-0.5
    tensors, matrix = (
        checkpoints.fp8(weights, "channel") if format == "fp8" else checkpoints.four_bit(format, weights, 128)
    )
    loaded, plain = quantized_weight(format, **tensors), matrix.T.contiguous().half()
    return Case(
        f"quantized_linear, {format}, {tokens} x {k} x {n}",
        lambda: ops.quantized_linear(x, loaded),
        x.double() @ matrix,
        {"float16 matmul": lambda: torch.matmul(x, plain.T)},
        sum(each.nbytes for each in tensors.values()),
    )


def of(part: str, small: bool) -> Iterator[Callable[[], Case]]:
    """Each case is made when its turn comes, so that it shares no array with another."""
    if part == "elementwise":
        makers = (rmsnorm, layernorm, silu_and_mul, fused_add_rmsnorm, rotary_embedding, reshape_and_cache_flash)
        makers += (topk_softmax,)
        shapes = [(4, 128)] if small else [(16, 4096), (16384, 4096), (8192, 8192)]
    elif part == "experts":  # Mixtral-8x7B at 4-way tensor parallel
        makers = (experts,)
        shapes = [(3, 2, 64, 32)] if small else [(tokens, 8, 4096, 3584) for tokens in (1, 4, 16, 64, 256, 2048)]
    elif part == "linear":  # Qwen3-4B's gate and up, and its down
        makers = (functools.partial(linear, "gptq"), functools.partial(linear, "fp8"))
        shapes = [(tokens, *sizes) for sizes in ((2560, 19456), (9728, 2560)) for tokens in (1, 16, 128, 2048)]
        shapes = [(1, 128, 16)] if small else shapes
    else:
        makers = (attention,)
        lengths = ((8, 1024, 1024), (2, 4096, 4096), (1, 1, 32768), (16, 1, 4096), (128, 1, 1024))
        shapes = [(*each, 32, 8, size) for size in (64, 128) for each in lengths]
        shapes = [(1, 24, 24, 2, 1, 128), (1, 1, 260, 2, 1, 64)] if small else shapes
    return (functools.partial(make, *shape) for shape in shapes for make in makers)
