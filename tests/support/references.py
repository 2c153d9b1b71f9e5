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


def attention(q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, sinks=None):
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
    if sinks is not None:  # one more key, whose value is zero
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
        v = torch.cat([v, v.new_zeros(1, *v.shape[1:])])
    lse = scores.logsumexp(-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v), lse.where(lse > -torch.inf, torch.inf)


def topk_softmax(logits: torch.Tensor, topk: int, renormalize: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    ids = logits.argsort(dim=-1, descending=True, stable=True)[:, :topk]
    weights = logits.softmax(-1).gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


def quantise(x: torch.Tensor, fixed: torch.Tensor | None, group: int | None) -> torch.Tensor:
    """Through e4m3 and back, with a fixed scale, or else one for each row or each group of its columns."""
    parts = []
    for part in x.float().split(group or x.shape[-1], -1):
        scale = part.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448 if fixed is None else fixed
        parts.append((part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale)
    return torch.cat(parts, -1)


def dequantise(weights: torch.Tensor, scale: torch.Tensor | None, blockwise: bool) -> torch.Tensor:
    """Of one expert."""
    if blockwise:
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: weights.shape[0], : weights.shape[1]]
    return weights.double() * (1 if scale is None else scale if blockwise else scale.reshape(-1, 1))


def experts(
    x,
    w1,
    w2,
    shares,
    ids,
    w1_scale=None,
    w2_scale=None,
    a1_scale=None,
    a2_scale=None,
    block_shape=None,
    expert_map=None,
    gate_first=True,
    round_middle=True,
    fp8_inputs=(False, False),
):
    """`fp8_inputs` says which products round their input to FP8. `round_middle` rounds between them to x's dtype."""
    out, ids = (
        torch.zeros(x.shape, dtype=torch.float64, device=x.device),
        ids if expert_map is None else expert_map[ids],
    )

    def product(values, weights, weight_scale, input_scale, is_rounded, expert):
        if weight_scale is None:
            return values.double() @ weights[expert].double().T
        values = quantise(values, input_scale, block_shape and 128) if is_rounded else values.double()
        return values @ dequantise(weights[expert], weight_scale[expert], bool(block_shape)).T

    for expert in range(len(w1)):
        tokens, choices = torch.where(ids == expert)
        gate, up = product(x[tokens], w1, w1_scale, a1_scale, fp8_inputs[0], expert).chunk(2, -1)[
            :: 1 if gate_first else -1
        ]
        middle = torch.nn.functional.silu(gate) * up
        result = product(middle.to(x.dtype) if round_middle else middle, w2, w2_scale, a2_scale, fp8_inputs[1], expert)
        out.index_add_(0, tokens, result * shares[tokens, choices, None])
    return out


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected).abs().mean() / expected.abs().mean().clamp(min=1e-30))
