"""Quantised layers as checkpoints store them, each with the (K, N) float64 matrix that it stands for."""

import torch

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

Layer = tuple[dict[str, torch.Tensor], torch.Tensor]


def pack(nibbles: torch.Tensor, dim: int, order: list[int] | None = None) -> torch.Tensor:
    """Eight to an int32 along `dim`."""
    eights = nibbles.long().movedim(dim, -1).unflatten(-1, (-1, 8))[..., order or slice(None)]
    return (eights << torch.arange(0, 32, 4, device=eights.device)).sum(-1).int().movedim(-1, dim).contiguous()


def four_bit(format: str, weights: torch.Tensor, group_size: int, g_idx: torch.Tensor | None = None) -> Layer:
    """Round (K, N) weights to the nearest of 16 levels in each group. The scales have the weights' dtype."""
    group_of = torch.arange(len(weights), device=weights.device) // group_size if g_idx is None else g_idx.long()
    grouped = weights[group_of.argsort()].float().unflatten(0, (-1, group_size))
    low, high = grouped.amin(1).clamp(max=0), grouped.amax(1).clamp(min=1e-4)
    scales = ((high - low) / 15).to(weights.dtype)
    zeros = (-low / scales).round().clamp(0, 15)
    levels = (weights / scales[group_of] + zeros[group_of]).round().clamp(0, 15)
    if format == "compressed-tensors":
        tensors = {"weight_packed": pack(levels.T, 1), "weight_scale": scales.T, "weight_zero_point": pack(zeros.T, 0)}
    elif format == "awq":
        tensors = {"qweight": pack(levels, 1, _AWQ_ORDER), "qzeros": pack(zeros, 1, _AWQ_ORDER), "scales": scales}
    else:
        tensors = {"qweight": pack(levels, 0), "qzeros": pack(zeros, 1), "scales": scales}
        tensors["qzeros"] -= 0x11111111 * (format == "gptq")  # from whole words, as GPTQModel does
    if g_idx is not None:
        tensors["weight_g_idx" if format == "compressed-tensors" else "g_idx"] = g_idx
    return tensors, (levels - zeros[group_of]).double() * scales[group_of]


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
