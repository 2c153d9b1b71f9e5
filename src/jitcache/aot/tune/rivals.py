"""torch's ways of doing a tuned operator's work. Each function has an operator's name and takes its sample's arguments.

It returns those ways by name, and the bytes that the operator cannot avoid reading and writing. A way makes what it
needs when it is first called, so that one for which there is no memory or no kernel does not stop the others.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensor = Any
Rivals = tuple[Mapping[str, Callable[[], object]], int]


def flash_attn_varlen_func(q: Tensor, k: Tensor, v: Tensor, queries: int, *rest: Any, **_: Any) -> Rivals:
    """torch gets dense keys of 16 bits. Its causal mask starts at the top left, so a few late queries get none."""
    batch, keys, group = len(q) // queries, rest[1], q.shape[1] // k.shape[-2]

    @functools.cache
    def batched() -> list[Tensor]:
        dense = [each.reshape(batch, -1, *each.shape[-2:])[:, :keys].to(q.dtype) for each in (k, v)]
        return [each.transpose(1, 2) for each in (q.unflatten(0, (batch, -1)), *dense)]

    @functools.cache
    def ungrouped() -> list[Tensor]:
        """The only kernel for GPUs before Ampere needs as many heads of keys as of queries."""
        own_q, *cache = batched()
        if queries == keys:
            return [own_q, *(each.repeat_interleave(group, 1) for each in cache)]
        return [own_q.reshape(batch, k.shape[-2], -1, q.shape[2]), *cache]

    def sdpa(backend: Any, operands: Callable[[], list[Tensor]], **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            query, key, value = operands()
            return functional.scaled_dot_product_attention(query, key, value, is_causal=queries == keys, **options)

    ways = {
        "cuDNN": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION, batched, enable_gqa=True),
        "flash": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION, batched, enable_gqa=True),
        "efficient": functools.partial(sdpa, SDPBackend.EFFICIENT_ATTENTION, ungrouped),
    }
    return ways, 2 * batch * keys * k.shape[-2] * k.shape[-1] * k.itemsize + 2 * q.nbytes * (queries > 1)


def fused_experts(x: Tensor, w1: Any, w2: Any, shares: Tensor, ids: Tensor, **scales: Tensor) -> Rivals:
    """The loops are handed their tokens already grouped."""
    groups = {expert: torch.where(ids == expert) for expert in ids.unique().tolist()}
    experts, twice, _ = _stored(w1)[0].shape

    def loop(product: Callable[[Tensor, int, int], Tensor]) -> Tensor:
        out = torch.zeros_like(x)
        for expert, (own, choices) in groups.items():
            gate, up = product(x[own], 0, expert).chunk(2, -1)
            out.index_add_(0, own, product(functional.silu(gate) * up, 1, expert) * shares[own, choices, None])
        return out

    @functools.cache
    def plain(number: int, expert: int) -> Tensor:
        return _in_16_bits(x, *((twice, x.shape[1]), (x.shape[1], twice // 2))[number])

    def in_16_bits(values: Tensor, number: int, expert: int) -> Tensor:
        is_plain = getattr(w1, "dtype", None) == x.dtype
        return functional.linear(values, (w1, w2)[number][expert] if is_plain else plain(number, expert))

    ways = {"16-bit loop": functools.partial(loop, in_16_bits)}
    if "w1_scale" in scales:
        fixed, *factors = (scales[name][:1].clone() for name in ("a1_scale", "w1_scale", "w2_scale"))

        def in_fp8(values: Tensor, number: int, expert: int) -> Tensor:
            weights = (w1, w2)[number][expert]
            rounded = (values / fixed).to(weights.dtype)
            return torch._scaled_mm(rounded, weights.T, fixed, factors[number], out_dtype=x.dtype)

        ways["_scaled_mm loop"] = functools.partial(loop, in_fp8)
    return ways, len(groups) * (_weight_bytes(w1) + _weight_bytes(w2)) // experts


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Rivals:
    return {"linear": lambda: functional.linear(x, weight, bias)}, weight.nbytes


def quantized_linear(x: Tensor, weight: Any, bias: Tensor) -> Rivals:
    plain = functools.cache(lambda: _in_16_bits(x, len(bias), x.shape[1]))
    return {"16-bit linear": lambda: functional.linear(x, plain(), bias)}, _weight_bytes(weight)


def _in_16_bits(like: Tensor, n: int, k: int) -> Tensor:
    return like.new_empty(n, k).normal_(0, k**-0.5)


def _stored(weight: Any) -> tuple[Tensor, Tensor | None]:
    """The values and the scales of a tensor, or of a `QuantizedWeight`."""
    return (weight, None) if isinstance(weight, torch.Tensor) else (weight.values, weight.scales)


def _weight_bytes(weight: Any) -> int:
    """The size in a checkpoint, whose scales have 16 bits."""
    values, scales = _stored(weight)
    return int(values.nbytes + (0 if scales is None else scales.nbytes // 2))
