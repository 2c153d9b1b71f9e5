"""For each operator, small problems that reach its aligned and its narrow kernels, and their float64 answers."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jitcache.compiler.gpus import FP8_MMA
from jitcache.emulator.values import Values
from jitcache.ops.framework.operator import AnyOperator
from jitcache.ops.weights import quantized_weight
from jitcache.selftest.lab import Lab

_WIDTHS = (64, 111, 4096)


def _rms(x: Values) -> Values:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def _rmsnorm(shift: int, operator: AnyOperator, lab: Lab) -> None:
    for width in _WIDTHS:
        (input, x), (weight, w) = lab.normal(5, width), lab.normal(width)
        lab.expect(operator(input, weight), _rms(x) * (shift + w))


def _fused_add_rmsnorm(shift: int, operator: AnyOperator, lab: Lab) -> None:
    for width in _WIDTHS:
        (input, x), (residual, r), (weight, w) = lab.normal(5, width), lab.normal(5, width), lab.normal(width)
        operator(input, residual, weight)
        lab.expect(residual, x + r)
        lab.expect(input, _rms(x + r) * (shift + w))


def _layernorm(operator: AnyOperator, lab: Lab) -> None:
    for width in _WIDTHS:
        (input, x), (weight, w), (bias, b) = lab.normal(5, width), lab.normal(width), lab.normal(width)
        lab.expect(operator(input, weight, bias), _rms(x - x.mean(-1, keepdims=True)) * w + b, slack=1e-5)


def _residual_norm(operator: AnyOperator, lab: Lab) -> None:
    for width in _WIDTHS:
        (input, x), (residual, r), (weight, w) = lab.normal(5, width), lab.normal(5, width), lab.normal(width)
        out, total, means, _ = operator(input, residual, weight, is_rms=True)
        for result, expected in ((out, _rms(x + r) * w), (total, x + r), (means, (x + r).mean(-1))):
            lab.expect(result, expected)


def _gated(gate: Callable[[Values], Values], operator: AnyOperator, lab: Lab) -> None:
    for width in _WIDTHS:
        input, x = lab.normal(5, 2 * width)
        lab.expect(operator(input), x[:, :width] * gate(x[:, :width]) * x[:, width:])


def _rotary_embedding(operator: AnyOperator, lab: Lab) -> None:
    positions = np.array([3, 0, 7])
    for size, is_neox in ((64, True), (6, False)):
        (query, x), (cache, table) = lab.normal(3, 2, size), lab.normal(8, size)
        operator(lab.upload(positions, "int64"), query, None, size, cache, is_neox)
        cosine, sine = np.split(table[positions, None], 2, axis=-1)
        a, b = np.split(x, 2, axis=-1) if is_neox else (x[..., ::2], x[..., 1::2])
        turned = np.stack([a * cosine - b * sine, b * cosine + a * sine], axis=-2 if is_neox else -1)
        lab.expect(query, turned.reshape(x.shape))


def _reshape_and_cache_flash(operator: AnyOperator, lab: Lab) -> None:
    for size in (64, 6):
        (key, k), (value, v) = lab.normal(3, 2, size), lab.normal(3, 2, size)
        (key_cache, keys), (value_cache, values) = lab.normal(2, 16, 2, size), lab.normal(2, 16, 2, size)
        operator(key, value, key_cache, value_cache, lab.upload(np.array([17, -1, 2]), "int64"))
        keys[[1, 0], [1, 2]], values[[1, 0], [1, 2]] = k[[0, 2]], v[[0, 2]]
        lab.expect(key_cache, keys)
        lab.expect(value_cache, values)


def _attention(operator: AnyOperator, lab: Lab) -> None:
    for queries, keys in ((40, 70), (1, 300)):  # a prefill, and a decode that is split
        (query, q), (key, k), (value, v) = lab.normal(queries, 4, 64), lab.normal(keys, 1, 64), lab.normal(keys, 1, 64)
        ends = [lab.upload(np.array([0, length]), "int32") for length in (queries, keys)]
        out = operator(query, key, value, queries, ends[0], keys, ends[1], causal=True)
        weights = np.exp(q @ k[:, 0].T / 8) * np.tri(queries, keys, keys - queries)[:, None]
        lab.expect(out, weights @ v[:, 0] / weights.sum(-1, keepdims=True), slack=1e-2)


def _topk_softmax(operator: AnyOperator, lab: Lab) -> None:
    for experts in (8, 160):
        logits, x = lab.normal(5, experts)
        weights, ids = operator(logits, 3)
        best = np.argsort(-x, kind="stable")[:, :3]
        lab.expect(ids, best)
        lab.expect(weights, np.take_along_axis(np.exp(x) / np.exp(x).sum(-1, keepdims=True), best, -1))


def _fused_experts(operator: AnyOperator, lab: Lab) -> None:
    ids, shares = np.array([[0, 2], [2, 1], [2, 0]]), np.full((3, 2), 0.5)
    routing = lab.upload(shares, "float32"), lab.upload(ids, "int32")
    for dtype in (lab.dtype, "float8_e4m3fn"):
        input = lab.upload(lab.rounded(lab.random.standard_normal((3, 64)) / 8, dtype))
        (w1, first), (w2, second) = lab.normal(3, 96, 64, dtype=dtype), lab.normal(3, 64, 48, dtype=dtype)
        sizes = {} if dtype == lab.dtype else {"w1_scale": 3, "w2_scale": 3, "a1_scale": 1, "a2_scale": 1}
        scales = {name: lab.upload(np.ones(size), "float32") for name, size in sizes.items()}
        gate, up = np.split(np.einsum("mk,mtnk->mtn", lab.download(input), first[ids]), 2, axis=-1)
        middle = lab.rounded(gate / (1 + np.exp(-gate)) * up, lab.dtype)
        if FP8_MMA in lab.device.caps.features:
            middle = lab.rounded(middle, dtype)
        expected = np.einsum("mtn,mtkn,mt->mk", middle, second[ids], shares)
        lab.expect(operator(input, w1, w2, *routing, **scales), expected, slack=0.1)


def _quantized_linear(operator: AnyOperator, lab: Lab) -> None:
    k, n, group_of = 1024, 8, np.arange(1024) % 8
    words = lab.random.integers(1 << 31, size=(n, k // 8))
    levels = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(n, k)
    (scale, s), (weight, w) = lab.normal(n, 8), lab.normal(n, k, dtype="float8_e4m3fn")
    packed = {"weight_packed": lab.upload(words, "int32"), "weight_g_idx": lab.upload(group_of, "int32")}
    for loaded, matrix in (
        (quantized_weight("compressed-tensors", None, weight_scale=scale, **packed), (levels - 8) * s[:, group_of]),
        (quantized_weight("fp8", weight=weight, weight_scale=lab.upload(np.array([4]), "float32")), 4 * w),
    ):
        for tokens in (1, 9):  # a GEMV, and a GEMM that is split along K
            input = lab.upload(lab.random.standard_normal((tokens, k)) / 256)
            lab.expect(operator(input, loaded), lab.download(input) @ matrix.T, slack=0.01)


def _gelu_tanh_gate(x: Values) -> Values:
    return (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


CASES: dict[str, Callable[[AnyOperator, Lab], None]] = {
    "rmsnorm": functools.partial(_rmsnorm, 0),
    "gemma_rmsnorm": functools.partial(_rmsnorm, 1),
    "fused_add_rmsnorm": functools.partial(_fused_add_rmsnorm, 0),
    "gemma_fused_add_rmsnorm": functools.partial(_fused_add_rmsnorm, 1),
    "layernorm": _layernorm,
    "residual_norm": _residual_norm,
    "silu_and_mul": functools.partial(_gated, lambda x: 1 / (1 + np.exp(-x))),
    "gelu_and_mul": functools.partial(_gated, lambda x: np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
    "gelu_tanh_and_mul": functools.partial(_gated, _gelu_tanh_gate),
    "rotary_embedding": _rotary_embedding,
    "reshape_and_cache_flash": _reshape_and_cache_flash,
    "flash_attn_varlen_func": _attention,
    "topk_softmax": _topk_softmax,
    "fused_experts": _fused_experts,
    "quantized_linear": _quantized_linear,
}
