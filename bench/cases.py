"""The problems that operators are timed on: their own samples at real sizes, with torch's ways of doing the same."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from support import references
from support.samples import TensorFactory
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitcache import ops
from jitcache.ops.registry import BUILTINS

DEVICE = "cpu" if os.environ.get("JITCACHE_EMULATE") else "cuda"

Tensor = torch.Tensor
Rivals = tuple[Mapping[str, Callable[[], object]], int]  # by name; and the bytes that must move, if memory bounds it


class Case(NamedTuple):
    name: str
    ours: Callable[[], Tensor]
    expected: Sequence[Tensor]  # of what `ours` returns: any one of them is right
    peers: Mapping[str, Callable[[], object]]
    least_bytes: int
    overwritten: Sequence[Tensor]  # inputs that must be put back before each run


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


def flash_attn_varlen_func(q: Tensor, k: Tensor, v: Tensor, queries: int, *rest: Any, **_: Any) -> Rivals:
    batched = [each.unflatten(0, (len(q) // queries, -1)).transpose(1, 2) for each in (q, k, v)]

    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(*batched, is_causal=queries > 1, enable_gqa=True)

    peers = {"cuDNN": lambda: sdpa(SDPBackend.CUDNN_ATTENTION), "flash": lambda: sdpa(SDPBackend.FLASH_ATTENTION)}
    return peers, 2 * k.nbytes * (queries == 1)


def fused_experts(x: Tensor, w1: Tensor, w2: Tensor, shares: Tensor, ids: Tensor, **scales: Tensor) -> Rivals:
    """The loop over torch._scaled_mm is handed its tokens already grouped."""
    groups = {expert: torch.where(ids == expert) for expert in ids.unique().tolist()}
    fixed, first_scale, second_scale = (scales[name][:1].clone() for name in ("a1_scale", "w1_scale", "w2_scale"))

    def product(values: Tensor, weights: Tensor, scale: Tensor) -> Tensor:
        return torch._scaled_mm((values / fixed).to(weights.dtype), weights.T, fixed, scale, out_dtype=x.dtype)

    def loop() -> Tensor:
        out = torch.zeros_like(x)
        for expert, (own, choices) in groups.items():
            gate, up = product(x[own], w1[expert], first_scale).chunk(2, -1)
            result = product(functional.silu(gate) * up, w2[expert], second_scale)
            out.index_add_(0, own, result * shares[own, choices, None])
        return out

    return {"_scaled_mm loop": loop}, len(groups) * (w1[0].nbytes + w2[0].nbytes)


def quantized_linear(x: Tensor, weight: Any, bias: Tensor) -> Rivals:
    """A checkpoint's scales have 16 bits."""
    plain = torch.randn(len(bias), x.shape[1], device=x.device).half()
    return {
        "float16 linear": lambda: functional.linear(x, plain, bias)
    }, weight.values.nbytes + weight.scales.nbytes // 2


def case(rivals: Callable[..., Rivals], *sizes: Any) -> Case:
    """`rivals` has the name and the parameters of an operator."""
    name, make, expected = rivals.__name__, TensorFactory(place=DEVICE), []
    sample = BUILTINS[name].sample(make, *sizes)
    for make.multiplies_fp8 in (False, True) if rivals is fused_experts else (False,):  # its variants differ in that
        expected.append(sample.reference()[0])
    return Case(
        f"{name} {' x '.join(map(str, sizes))}",
        lambda: sample.outputs(getattr(ops, name))[0],
        expected,
        *rivals(*sample.arguments, **sample.keywords),
        [sample.arguments[each] for each in sample.written],
    )


def _problems(part: str, small: bool) -> Iterator[tuple[Any, ...]]:
    if part == "elementwise":
        for tokens, width in [(4, 128)] if small else [(16, 4096), (16384, 4096), (8192, 8192)]:
            yield from ((each, tokens, width) for each in (rmsnorm, layernorm, silu_and_mul, fused_add_rmsnorm))
            yield rotary_embedding, tokens, width // 128, width // 128, 64, True
            yield reshape_and_cache_flash, tokens, width // 64, 64
            yield topk_softmax, tokens, max(width // 32, 8), 8  # a router has far fewer outputs than inputs
    elif small:
        rivals = {"attention": flash_attn_varlen_func, "experts": fused_experts, "linear": quantized_linear}[part]
        sizes = {"attention": [(24, 24, 2, 1, 128), (1, 260, 2, 1, 64)], "experts": [(3, 2, 64, 32, True)]}
        yield from ((rivals, *each) for each in sizes.get(part, [(1, 128, 16, "4-bit"), (1, 128, 16, "FP8")]))
    elif part == "experts":
        yield from ((fused_experts, tokens, *BUILTINS["fused_experts"].real[0]) for tokens in (1, 4, 16, 64, 256, 2048))
    elif part == "linear":  # Qwen3-4B's gate and up, and its down
        shapes = [(tokens, *sizes) for sizes in ((2560, 19456), (9728, 2560)) for tokens in (1, 16, 128, 2048)]
        yield from ((quantized_linear, *shape, kind) for shape in shapes for kind in ("4-bit", "FP8"))
    else:
        for size in (64, 128):
            for batch, *lengths in ((8, 1024, 1024), (2, 4096, 4096), (1, 1, 32768), (16, 1, 4096), (128, 1, 1024)):
                yield flash_attn_varlen_func, *lengths, 32, 8, size, batch


def of(part: str, small: bool) -> Iterator[Callable[[], Case]]:
    """Each case is made when its turn comes, so that it shares no array with another."""
    return (functools.partial(case, *each) for each in _problems(part, small))
