"""The operators in plain float64 torch. The tests and the benchmarks both check against these."""

import torch


def rms(x: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rotate(x: torch.Tensor, angles: torch.Tensor, is_neox: bool) -> torch.Tensor:
    """`x` is (..., heads, head_size), and `angles` each token's row of the cache."""
    cosine, sine = angles.unsqueeze(-2).chunk(2, -1)
    turned, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    a, b = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
    both = torch.stack([a * cosine - b * sine, b * cosine + a * sine], -2 if is_neox else -1)
    return torch.cat([both.flatten(-2), rest], -1)


def attention(q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None):
    """One sequence's output and log-sum-exp."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = (torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))).to(q.device)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = window[0], 0 if causal else window[1]
    scores = scores.masked_fill(((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0)), -torch.inf)
    lse = scores.logsumexp(-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v), lse.where(lse > -torch.inf, torch.inf)
