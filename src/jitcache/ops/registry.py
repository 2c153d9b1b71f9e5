"""One record for each built-in operator: its module, and a sample call with its float64 reference.

`jitcache.ops`, `selftest`, the tests' sweeps and the benchmark all follow from it. A sample gets its arrays from a
factory, and its reference uses only what NumPy and torch share, so this module imports neither.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

_FP8 = "float8_e4m3fn"


class Factory(Protocol):
    """Makes arrays on a device. A dtype of None is the one that is being tried."""

    xp: Any  # NumPy or torch
    multiplies_fp8: bool  # the device has FP8 tensor cores

    def normal(self, *shape: int, dtype: str | None = None, scale: float = 1) -> Any: ...

    def words(self, *shape: int) -> Any:
        """Random bits, as int32."""

    def array(self, values: Sequence[Any], dtype: str) -> Any: ...

    def exact(self, array: Any) -> Any:
        """A copy that `xp` can compute with, in float64 or int64."""

    def rounded(self, values: Any, dtype: str | None = None) -> Any: ...


class Sample(NamedTuple):
    arguments: Sequence[Any]
    reference: Callable[[], Sequence[Any]]  # gives what `outputs` should hold; call it before the operator
    keywords: Mapping[str, Any] = {}
    written: Sequence[int] = ()  # the arguments that hold the results, if the operator returns none
    slack: float = 1e-6  # the absolute error that is allowed beyond an ulp

    def outputs(self, operator: Callable[..., Any]) -> Sequence[Any]:
        """Call the operator."""
        result = operator(*self.arguments, **self.keywords)
        return result if type(result) is tuple else [self.arguments[each] for each in self.written] or [result]


class Builtin(NamedTuple):
    module: str
    sample: Callable[..., Sample]  # takes a Factory, the number of tokens, and further sizes
    small: Sequence[tuple[Any, ...]]  # tokens and sizes that reach its aligned and its narrow kernels
    real: Sequence[tuple[Any, ...]]  # the sizes of real models, for any number of tokens


def _inverse_rms(x: Any) -> Any:
    return ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5


def _rmsnorm(shift: int, make: Factory, tokens: int, width: int) -> Sample:
    input, weight = make.normal(tokens, width), make.normal(width)
    return Sample((input, weight), lambda: [(x := make.exact(input)) * _inverse_rms(x) * (shift + make.exact(weight))])


def _fused_add_rmsnorm(shift: int, make: Factory, tokens: int, width: int) -> Sample:
    arguments = make.normal(tokens, width), make.normal(tokens, width), make.normal(width)

    def reference() -> Sequence[Any]:
        x, residual, weight = map(make.exact, arguments)
        return (total := x + residual) * _inverse_rms(total) * (shift + weight), total

    return Sample(arguments, reference, written=(0, 1))


def _layernorm(make: Factory, tokens: int, width: int) -> Sample:
    arguments = make.normal(tokens, width), make.normal(width), make.normal(width)

    def reference() -> Sequence[Any]:
        x, weight, bias = map(make.exact, arguments)
        return [(centred := x - x.mean(-1, keepdims=True)) * _inverse_rms(centred) * weight + bias]

    return Sample(arguments, reference, slack=1e-5)


def _residual_norm(make: Factory, tokens: int, width: int) -> Sample:
    arguments = make.normal(tokens, width), make.normal(tokens, width), make.normal(width)

    def reference() -> Sequence[Any]:
        x, residual, weight = map(make.exact, arguments)
        scale = _inverse_rms(total := x + residual)
        return total * scale * weight, total, total.mean(-1), scale[:, 0]

    return Sample(arguments, reference, {"is_rms": True})


def _silu(xp: Any, x: Any) -> Any:
    return x / (1 + xp.exp(-x))


def _gelu(xp: Any, x: Any) -> Any:
    erfc = getattr(xp, "erfc", None) or xp.vectorize(math.erfc)
    return x * erfc(-x / math.sqrt(2)) / 2


def _gelu_tanh(xp: Any, x: Any) -> Any:
    return x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _gated(activation: Callable[[Any, Any], Any], make: Factory, tokens: int, width: int) -> Sample:
    input = make.normal(tokens, 2 * width)
    return Sample([input], lambda: [activation(make.xp, (x := make.exact(input))[:, :width]) * x[:, width:]])


def _rotary_embedding(make: Factory, tokens: int, heads: int, kv_heads: int, size: int, is_neox: bool) -> Sample:
    positions, cache = make.array(range(tokens, 0, -1), "int64"), make.normal(tokens + 1, size)
    query, key = make.normal(tokens, heads * size), make.normal(tokens, kv_heads * size)

    def turned(array: Any) -> Any:
        x, angles = make.exact(array).reshape(tokens, -1, size), make.exact(cache)[make.exact(positions), None]
        cosine, sine = angles[..., : size // 2], angles[..., size // 2 :]
        a, b = (x[..., : size // 2], x[..., size // 2 :]) if is_neox else (x[..., ::2], x[..., 1::2])
        pairs = make.xp.stack([a * cosine - b * sine, b * cosine + a * sine], -2 if is_neox else -1)
        return pairs.reshape(tokens, -1)

    return Sample((positions, query, key, size, cache, is_neox), lambda: [turned(query), turned(key)], written=(1, 2))


def _reshape_and_cache_flash(make: Factory, tokens: int, heads: int, size: int) -> Sample:
    """The first token is padding."""
    pages = tokens // 16 + 2
    new, caches = ([make.normal(*leading, heads, size) for _ in "kv"] for leading in ([tokens], [pages, 16]))
    slots = make.array([-1, *range(16, tokens + 15)], "int64")

    def reference() -> Sequence[Any]:
        results = [make.exact(each) for each in caches]
        for result, each in zip(results, new, strict=True):
            result.reshape(-1, heads, size)[make.exact(slots)[1:]] = make.exact(each)[1:]
        return results

    return Sample((*new, *caches, slots), reference, written=(2, 3))


def _attention(
    make: Factory, queries: int, keys: int, heads: int, kv_heads: int, size: int, batch: int = 1, cache: str = ""
) -> Sample:
    """`cache` is "16-bit" or "FP8" for keys in pages of 16. Without it they are packed."""
    pages = -(-keys // 16)
    leading, dtype = (batch * pages, 16) if cache else (batch * keys,), _FP8 if cache == "FP8" else None
    arrays = [make.normal(batch * queries, heads, size)]
    arrays += [make.normal(*leading, kv_heads, size, dtype=dtype) for _ in "kv"]
    ends = [make.array(range(0, batch * length + 1, length), "int32") for length in (queries, keys)]

    def reference() -> Sequence[Any]:
        q, k, v = (make.exact(each).reshape(batch, -1, *each.shape[-2:]) for each in arrays)
        k, v = k[:, :keys], v[:, :keys]
        places = make.exact(make.array(range(keys), "int64"))
        is_seen, outs, sums = places <= places[-queries:, None], [], []
        for head in range(heads):  # all the scores of a long prefill would not fit
            shared = head * kv_heads // heads
            weights = make.xp.exp(q[:, :, head] @ k[:, :, shared].swapaxes(1, 2) * size**-0.5) * is_seen
            sums.append(weights.sum(-1))
            outs.append(weights @ v[:, :, shared] / sums[-1][..., None])
        return make.xp.stack(outs, 2).reshape(-1, heads, size), make.xp.log(make.xp.stack(sums)).reshape(heads, -1)

    keywords: dict[str, Any] = {"causal": True, "return_softmax_lse": True}
    if cache:
        table = [range(each * pages, (each + 1) * pages) for each in range(batch)]
        keywords |= {"seqused_k": make.array([keys] * batch, "int32"), "block_table": make.array(table, "int32")}
    return Sample((*arrays, queries, ends[0], keys, None if cache else ends[1]), reference, keywords, slack=1e-2)


def _gated_delta_rule(make: Factory, tokens: int, key_heads: int, heads: int, size: int, batch: int = 1) -> Sample:
    total = batch * tokens
    vectors = [make.normal(total, each, size, scale=size**-0.5) for each in (key_heads, key_heads, heads)]
    decays = make.array([[-(1 + (row + head) % 5) / 32 for head in range(heads)] for row in range(total)], "float32")
    arrays = *vectors, decays, make.normal(total, heads, scale=0.25)
    state = make.normal(batch, heads, size, size, dtype="float32")

    def reference() -> Sequence[Any]:
        q, k, v, g, beta = (make.exact(each).reshape(batch, tokens, *each.shape[1:]) for each in arrays)
        shared, own, outs = [head * key_heads // heads for head in range(heads)], make.exact(state), []
        for at in range(tokens):
            own, key = own * make.xp.exp(g[:, at, :, None, None]), k[:, at][:, shared, None]
            own = own + (beta[:, at, :, None] * (v[:, at] - (own * key).sum(-1)))[..., None] * key
            outs.append((own * q[:, at][:, shared, None]).sum(-1) * size**-0.5)
        return [make.xp.stack(outs, 1).reshape(total, heads, size)]

    return Sample((*arrays, state, make.array(range(0, total + 1, tokens), "int32")), reference, slack=1e-5)


def _topk_softmax(make: Factory, tokens: int, experts: int, topk: int) -> Sample:
    logits = make.normal(tokens, experts)

    def reference() -> Sequence[Any]:
        x, rows = make.exact(logits), make.exact(make.array(range(tokens), "int64"))[:, None]
        # Ties go to the lower id. No two logits of 16 or 32 bits are as close as these nudges.
        best = (make.exact(make.array(range(experts), "float32")) * 1e-15 - x).argsort(-1)[:, :topk]
        return (weights := make.xp.exp(x[rows, best])) / weights.sum(-1, keepdims=True), best

    return Sample((logits, topk), reference, {"renormalize": True})


def _topk_sigmoid(make: Factory, tokens: int, experts: int, topk: int) -> Sample:
    logits, bias = make.normal(tokens, experts), make.normal(experts, dtype="float32")

    def reference() -> Sequence[Any]:
        scores = 1 / (1 + make.xp.exp(-make.exact(logits)))
        best = (-scores - make.exact(bias)).argsort(-1)[:, :topk]
        return scores[make.exact(make.array(range(tokens), "int64"))[:, None], best], best

    return Sample((logits, topk), reference, {"bias": bias})


_BITS = {"4-bit": 4, "act-order": 4, "8-bit": 8}


def _integers(make: Factory, shape: Sequence[int], bits: int, group_size: int) -> dict[str, Any]:
    """Random weights of this shape, with K last, as compressed-tensors stores them."""
    *leading, k = shape
    groups = -(-k // group_size) if group_size > 0 else 1
    scales = make.normal(*leading, groups, scale=k**-0.5 / 2 ** (bits - 1))
    return {"weight_packed": make.words(*leading, k * bits // 32), "weight_scale": scales}


def _dequantized(make: Factory, packed: Any, scales: Any, bits: int, group_of: Sequence[int]) -> Any:
    """The (N, K) matrix that exact copies of those arrays stand for."""
    fields = [packed >> shift & 2**bits - 1 for shift in range(0, 32, bits)]
    return (make.xp.stack(fields, -1).reshape(len(packed), -1) - 2 ** (bits - 1)) * scales[:, group_of]


def _groups(k: int, group_size: int) -> list[int]:
    return [each // group_size if group_size > 0 else 0 for each in range(k)]


def _fused_experts(
    make: Factory, tokens: int, experts: int, width: int, middle: int, kind: str, top_k: int = 2, group_size: int = 128
) -> Sample:
    """`kind` is "16-bit", "FP8", "4-bit" or "8-bit". The tokens' experts are spread evenly, and not in order."""
    from jitcache.ops.weights import quantized_weight

    firsts, gap = [token * 2654435761 >> 16 for token in range(1, tokens + 1)], max((experts - 1) // top_k, 1)
    later = [[1 + (first // experts + gap * each) % (experts - 1) for each in range(top_k - 1)] for first in firsts]
    chosen = [[(first + each) % experts for each in (0, *rest)] for first, rest in zip(firsts, later, strict=True)]
    shapes, input_scale, fp8, bits = ((2 * middle, width), (width, middle)), 2**-4, kind == "FP8", _BITS.get(kind)
    if bits:
        stored = [_integers(make, (experts, *shape), bits, group_size) for shape in shapes]
        weights = [quantized_weight("compressed-tensors", group_size, bits, **each) for each in stored]
    else:
        weights = [
            make.normal(experts, n, k, dtype=_FP8) if fp8 else make.normal(experts, n, k, scale=k**-0.5)
            for n, k in shapes
        ]
    input, routing = make.normal(tokens, width), (make.normal(tokens, top_k), make.array(chosen, "int32"))
    scales = {f"w{number}_scale": [k**-0.5] * experts for number, (_, k) in enumerate(shapes, 1)}
    scales |= {"a1_scale": [input_scale], "a2_scale": [input_scale]}

    def of_expert(array: Any, expert: int) -> Any:
        """Copy just one where the array can be indexed, since all of a real layer's would not fit."""
        return make.exact(array[expert]) if hasattr(array, "__getitem__") else make.exact(array)[expert]

    def product(values: Any, number: int, expert: int) -> Any:
        k = shapes[number][1]
        if bits:
            packed, factors = (of_expert(each, expert) for each in stored[number].values())
            return values @ _dequantized(make, packed, factors, bits, _groups(k, group_size)).T
        if fp8 and make.multiplies_fp8 and tokens > 1:
            values = make.rounded(values / input_scale, _FP8) * input_scale
        return values @ of_expert(weights[number], expert).T * (k**-0.5 if fp8 else 1)

    def reference() -> Sequence[Any]:
        x, shares, ids = map(make.exact, (input, *routing))
        out = 0 * x
        for expert in sorted({each for row in chosen for each in row}):
            own, choices = make.xp.where(ids == expert)
            both = product(x[own], 0, expert)
            between = make.rounded(_silu(make.xp, both[:, :middle]) * both[:, middle:])
            out[own] += product(between, 1, expert) * shares[own, choices][:, None]
        return [out]

    keywords = {name: make.array(each, "float32") for name, each in scales.items() if fp8}
    return Sample((input, *weights, *routing), reference, keywords, slack=0.03)


def _linear(make: Factory, tokens: int, k: int, n: int) -> Sample:
    arguments = make.normal(tokens, k), make.normal(n, k, scale=k**-0.5), make.normal(n)

    def reference() -> Sequence[Any]:
        x, weight, bias = map(make.exact, arguments)
        return [x @ weight.T + bias]

    return Sample(arguments, reference, slack=1e-4)


def _quantized_linear(make: Factory, tokens: int, k: int, n: int, kind: str, group_size: int = 128) -> Sample:
    """`kind` is "FP8", "4-bit", "8-bit" or "act-order"."""
    from jitcache.ops.weights import quantized_weight

    input, bias, bits, group_of = make.normal(tokens, k), make.normal(n), _BITS.get(kind), _groups(k, group_size)
    if bits:
        stored, order = _integers(make, (n, k), bits, group_size), None
        if kind == "act-order":
            group_of = [each % (k // group_size) for each in range(k)]
            order = make.array(group_of, "int32")
        weight = quantized_weight("compressed-tensors", group_size, bits, **stored, weight_g_idx=order)
    else:
        stored = {"weight": make.normal(n, k, dtype=_FP8)}
        stored["weight_scale"] = make.normal(n, 1, dtype="float32", scale=k**-0.5)
        weight = quantized_weight("fp8", **stored)

    def reference() -> Sequence[Any]:
        values, factors = map(make.exact, stored.values())
        matrix = _dequantized(make, values, factors, bits, group_of) if bits else values * factors
        return [make.exact(input) @ matrix.T + make.exact(bias)]

    return Sample((input, weight, bias), reference, slack=0.01)


_ROWS = [(3, 64), (5, 111), (5, 4096)], [(128,), (4096,), (16384,)]
_GATED = [(3, 32), (5, 111), (5, 4096)], _ROWS[1]
_HEAD_SIZES = 64, 128, 256

BUILTINS = {  # in the order that commands list them
    "rmsnorm": Builtin("norm", partial(_rmsnorm, 0), *_ROWS),
    "gemma_rmsnorm": Builtin("norm", partial(_rmsnorm, 1), *_ROWS),
    "fused_add_rmsnorm": Builtin("norm", partial(_fused_add_rmsnorm, 0), *_ROWS),
    "gemma_fused_add_rmsnorm": Builtin("norm", partial(_fused_add_rmsnorm, 1), *_ROWS),
    "layernorm": Builtin("norm", _layernorm, *_ROWS),
    "silu_and_mul": Builtin("activation", partial(_gated, _silu), *_GATED),
    "gelu_and_mul": Builtin("activation", partial(_gated, _gelu), *_GATED),
    "gelu_tanh_and_mul": Builtin("activation", partial(_gated, _gelu_tanh), *_GATED),
    "residual_norm": Builtin("norm", _residual_norm, *_ROWS),
    "rotary_embedding": Builtin(
        "rotary",
        _rotary_embedding,
        [(3, 2, 1, 64, True), (3, 2, 1, 6, False)],
        [(32, 8, size, True) for size in _HEAD_SIZES],
    ),
    "reshape_and_cache_flash": Builtin(
        "kv_cache", _reshape_and_cache_flash, [(3, 2, 8), (3, 2, 6)], [(32, size) for size in _HEAD_SIZES]
    ),
    "flash_attn_varlen_func": Builtin(  # a decode, one that every GPU splits, and a prefill
        "attention",
        _attention,
        [(2, 300, 4, 2, 64), (1, 1500, 8, 1, 64), (40, 70, 4, 1, 64)],
        [(4096, 32, 8, size) for size in _HEAD_SIZES],
    ),
    "gated_delta_rule": Builtin(  # Qwen3.5-35B-A3B's heads
        "delta_rule", _gated_delta_rule, [(3, 1, 2, 32), (2, 1, 1, 160)], [(16, 32, 128)]
    ),
    "topk_softmax": Builtin("router", _topk_softmax, [(3, 8, 2), (5, 160, 3)], [(8, 8), (384, 8)]),
    "topk_sigmoid": Builtin("router", _topk_sigmoid, [(3, 8, 2), (5, 160, 3)], [(128, 8), (256, 8)]),
    "fused_experts": Builtin(  # Mixtral-8x7B at 4-way tensor parallel
        "experts",
        _fused_experts,
        [(3, 2, 32, 16, "16-bit"), (3, 3, 64, 48, "FP8"), (1, 3, 64, 32, "4-bit")],
        [(8, 4096, 3584, "FP8")],
    ),
    "linear": Builtin(  # a GEMM that is split along K, a GEMV, and odd sizes; Qwen3-4B's gate and up
        "linear_layers", _linear, [(9, 1024, 16), (1, 1024, 16), (3, 37, 5)], [(2560, 19456)]
    ),
    "quantized_linear": Builtin(  # a GEMM that is split along K, and a GEMV; Qwen3-4B's gate and up
        "linear_layers",
        _quantized_linear,
        [(tokens, 1024, 16, kind) for kind in ("act-order", "FP8") for tokens in (9, 1)],
        [(2560, 19456, "4-bit")],
    ),
}
