"""Quantised layers as checkpoints store them, each with the (K, N) float64 matrix that it stands for."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

Layer = tuple[dict[str, torch.Tensor], torch.Tensor]


def pack(values: torch.Tensor, dim: int, order: list[int] | None = None, bits: int = 4) -> torch.Tensor:
    """Pack as many as fit in each int32, along `dim`."""
    words = values.long().movedim(dim, -1).unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (words << torch.arange(0, 32, bits, device=words.device)).sum(-1).int().movedim(-1, dim).contiguous()


class Rounded(NamedTuple):
    levels: torch.Tensor  # (K, N)
    zeros: torch.Tensor  # (groups, N), as are the scales
    scales: torch.Tensor
    matrix: torch.Tensor


def rounded(weights: torch.Tensor, group_size: int, g_idx: torch.Tensor | None = None, bits: int = 4) -> Rounded:
    """Round (K, N) weights to the nearest level of their group. The last may be short. Scales have their dtype."""
    group_of = torch.arange(len(weights), device=weights.device) // group_size if g_idx is None else g_idx.long()
    groups, top = weights[group_of.argsort()].float().split(group_size), 2**bits - 1
    low = torch.stack([each.amin(0) for each in groups]).clamp(max=0)
    high = torch.stack([each.amax(0) for each in groups]).clamp(min=1e-4)
    scales = ((high - low) / top).to(weights.dtype)
    zeros = (-low / scales).round().clamp(0, top)
    levels = (weights / scales[group_of] + zeros[group_of]).round().clamp(0, top)
    return Rounded(levels, zeros, scales, (levels - zeros[group_of]).double() * scales[group_of])


def integer(
    format: str, weights: torch.Tensor, group_size: int, g_idx: torch.Tensor | None = None, bits: int = 4
) -> Layer:
    """Round (K, N) weights, and pack them as the format does."""
    levels, zeros, scales, matrix = rounded(weights, group_size, g_idx, bits)
    packed = functools.partial(pack, order=_AWQ_ORDER if format == "awq" else None, bits=bits)
    if format == "compressed-tensors":
        tensors = {"weight_packed": packed(levels.T, 1), "weight_scale": scales.T}
        tensors["weight_zero_point"] = packed(zeros.T, 0)
    else:
        tensors = {"qweight": packed(levels, int(format == "awq")), "qzeros": packed(zeros, 1), "scales": scales}
    if format == "gptq":
        tensors["qzeros"] -= packed(torch.ones_like(zeros), 1)  # from whole words, as GPTQModel does
    if g_idx is not None:
        tensors["weight_g_idx" if format == "compressed-tensors" else "g_idx"] = g_idx
    return tensors, matrix


def stacked(layers: Sequence[Layer]) -> Layer:
    """Stack layers as experts."""
    tensors, matrices = zip(*layers, strict=True)
    return {name: torch.stack([each[name] for each in tensors]) for name in tensors[0]}, torch.stack(matrices)


def fp8(weights: torch.Tensor, scaled_by: str) -> Layer:
    """With a scale for the "tensor", or for each "channel" or "block"."""
    k, n = weights.shape
    extent = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}[scaled_by]
    scale = torch.nn.functional.max_pool2d(weights.T.float().abs()[None], extent, ceil_mode=True)[0] / 448
    spread = scale.repeat_interleave(extent[0], 0).repeat_interleave(extent[1], 1)[:n, :k]
    rounded = (weights.T / spread).to(torch.float8_e4m3fn).contiguous()
    name = "weight_scale_inv" if scaled_by == "block" else "weight_scale"
    return {"weight": rounded, name: scale.reshape(()) if scaled_by == "tensor" else scale}, (
        rounded.double() * spread
    ).T
