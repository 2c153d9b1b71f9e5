"""The problems that operators are timed on, and torch's ways of doing those that `warmup --tune` leaves alone."""

from collections.abc import Iterator
from typing import Any

import torch
from support import references
from torch.nn import functional

from jitcache.aot.tune import rivals
from jitcache.aot.tune.rivals import Rivals
from jitcache.ops.registry import BUILTINS

Tensor = torch.Tensor


def rmsnorm(x: Tensor, weight: Tensor) -> Rivals:
    return {"rms_norm": lambda: functional.rms_norm(x, weight.shape, weight, 1e-6)}, 2 * x.nbytes


def layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> Rivals:
    return {"layer_norm": lambda: functional.layer_norm(x, weight.shape, weight, bias)}, 2 * x.nbytes


def silu_and_mul(pair: Tensor) -> Rivals:
    gate, up = pair.chunk(2, -1)
    return {"silu, mul": lambda: functional.silu(gate) * up}, 3 * gate.nbytes


def fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> Rivals:
    return {"add_, rms_norm": lambda: functional.rms_norm(residual.add_(x), weight.shape, weight, 1e-6)}, 4 * x.nbytes


def rotary_embedding(positions: Tensor, query: Tensor, key: Tensor, size: int, cache: Tensor, is_neox: bool) -> Rivals:
    def rotate() -> list[Tensor]:
        angles = cache[positions]
        return [references.rotate(each.unflatten(1, (-1, size)), angles, is_neox) for each in (query, key)]

    return {"elementwise ops": rotate}, 2 * (query.nbytes + key.nbytes)


def reshape_and_cache_flash(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Rivals:
    def copy() -> list[Tensor]:
        return [cache.flatten(0, 1).index_copy_(0, slots[1:], new[1:]) for cache, new in ((keys, key), (values, value))]

    return {"index_copy_": copy}, 4 * key[1:].nbytes


def topk_softmax(logits: Tensor, topk: int, **_: Any) -> Rivals:
    return {"topk, softmax": lambda: logits.topk(topk).values.softmax(-1, torch.float32)}, 0


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, *_: Any) -> Rivals:
    """Only a decode has a rival, since torch has no kernel for the recurrence."""

    def step() -> Tensor:
        query, key = (each.float().repeat_interleave(v.shape[1] // k.shape[1], 1)[..., None] for each in (q, k))
        state.mul_(g.exp()[..., None, None])
        state.addcmul_(beta[..., None, None] * (v[..., None] - state @ key), key.mT)
        return (state @ query * k.shape[2] ** -0.5).to(v.dtype)

    return {"elementwise ops": step} if len(q) == len(state) else {}, 2 * (state.nbytes + q.nbytes + v.nbytes)


def _elementwise(small: bool) -> Iterator[tuple[Any, ...]]:
    for tokens, width in [(4, 128)] if small else [(16, 4096), (16384, 4096), (8192, 8192)]:
        yield from ((each, tokens, width) for each in (rmsnorm, layernorm, silu_and_mul, fused_add_rmsnorm))
        yield rotary_embedding, tokens, width // 128, width // 128, 64, True
        yield reshape_and_cache_flash, tokens, width // 64, 64
        yield topk_softmax, tokens, max(width // 32, 8), 8  # a router has far fewer outputs than inputs


def _attention(small: bool) -> Iterator[tuple[Any, ...]]:
    if small:
        sizes = [(24, 24, 2, 1, 128), (1, 260, 2, 1, 64), (1, 40, 2, 1, 64, 1, "FP8")]
    else:
        batches = (8, 1024, 1024), (2, 4096, 4096), (1, 1, 32768), (16, 1, 4096), (128, 1, 1024)
        sizes = [(*lengths, 32, 8, size, batch) for size in (64, 128) for batch, *lengths in batches]
        sizes += [(*lengths, 32, 8, 128, batch, "FP8") for batch, *lengths in batches[1:4]]
    return ((rivals.flash_attn_varlen_func, *each) for each in sizes)


def _experts(small: bool) -> Iterator[tuple[Any, ...]]:
    """A quarter of a layer of Mixtral-8x7B, and a whole one of Qwen3-30B-A3B."""
    layers = (
        [(2, 64, 32, "FP8"), (2, 128, 128, "4-bit")]
        if small
        else [(8, 4096, 3584, "FP8"), (128, 2048, 768, "4-bit", 8)]
    )
    counts = [3] if small else [1, 4, 16, 64, 256, 2048]
    return ((rivals.fused_experts, tokens, *layer) for layer in layers for tokens in counts)


def _linear(small: bool) -> Iterator[tuple[Any, ...]]:
    """Qwen3-4B's gate and up, and its down."""
    for sizes in [(128, 16)] if small else [(2560, 19456), (9728, 2560)]:
        for tokens in [1] if small else [1, 16, 128, 2048]:
            yield from ((rivals.quantized_linear, tokens, *sizes, kind) for kind in ("4-bit", "8-bit", "FP8"))
            yield rivals.linear, tokens, *sizes


def _delta_rule(small: bool) -> Iterator[tuple[Any, ...]]:
    heads = (1, 2, 32) if small else BUILTINS["gated_delta_rule"].real[0]
    batches = [(1, 2), (3, 1)] if small else [(1, 1), (1, 64), (2048, 1)]
    return ((gated_delta_rule, tokens, *heads, batch) for tokens, batch in batches)


# Each gives its problems: the function for an operator's rivals, which has its name, and then its sample's sizes.
PARTS = {
    "elementwise": _elementwise,
    "attention": _attention,
    "experts": _experts,
    "linear": _linear,
    "delta_rule": _delta_rule,
}
