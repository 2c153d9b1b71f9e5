from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import checkpoints
from support.devices import on
from support.numerics import HALVES, normal

import jitcache
from jitcache import ArgumentError
from jitcache.ops import linear_layers
from jitcache.ops.weights import QuantizedWeight

quantized_linear = jitcache.get("quantized_linear")
SMS = (60, 61, 70, 75, 80, 89, 120)
FOUR_BIT = ("gptq", "gptq_v2", "awq", "compressed-tensors")
BOUNDS = {torch.float16: 0.002, torch.bfloat16: 0.008}


def layer(kind, k, n, dtype=torch.float16, group_size=32, act_order=False):
    """The format, the checkpoint's tensors, and the matrix that they stand for."""
    weights = (normal(k, n, seed=1) * normal(n, seed=2).exp() * normal(k, 1, seed=3).exp() / k**0.5).to(dtype)
    if kind not in FOUR_BIT:
        return "fp8", *checkpoints.fp8(weights, kind)
    g_idx = (normal(k, seed=4).argsort() // group_size).int() if act_order else None
    return kind, *checkpoints.integer(kind, weights, group_size, g_idx)


def load(device, format, tensors, group_size=None):
    return jitcache.quantized_weight(format, group_size, **{name: device.put(each) for name, each in tensors.items()})


def assert_right(out, expected):
    assert out.shape == expected.shape
    assert (out.cpu().double() - expected).norm() < BOUNDS[out.dtype] * expected.norm()


def check(device, x, format, tensors, matrix):
    assert_right(quantized_linear(device.put(x), load(device, format, tensors)), x.double() @ matrix)


@on(*SMS[1:])
@pytest.mark.parametrize("kind", ["gptq", "block"])
def test_every_tile(device, kind, monkeypatch):
    """A number of tokens for each tile; N and the tokens leave the last tile part full."""
    monkeypatch.setattr(linear_layers, "_LARGE_TOKENS", 100)
    for tokens, k, n in [(1, 4352, 24), (3, 384, 24), (13, 1152, 8), (27, 1216, 136), (70, 192, 72), (120, 192, 120)]:
        check(device, normal(tokens, k, dtype=torch.float16), *layer(kind, k, n, group_size=64))


@on(61, 80, 120)
@settings(max_examples=10)
@given(st.data(), st.sampled_from(HALVES), st.sampled_from([*FOUR_BIT, "tensor", "channel", "block"]))
def test_any_format_sizes_and_strides(device, data, dtype, kind):
    k, group_size = data.draw(st.sampled_from([(96, 32), (192, 96), (40, 40), (1280, 128)]))
    act_order, n = kind != "awq" and data.draw(st.booleans()), data.draw(st.sampled_from([8, 136]))
    format, tensors, matrix = layer(kind, k, n, dtype, group_size, act_order)
    leading, offset = data.draw(st.sampled_from([(), (2, 7)])), data.draw(st.sampled_from([0, 1, 8]))
    x, bias = normal(*leading, k + offset, dtype=dtype), normal(n, dtype=dtype)
    out = device.put(torch.zeros(*leading, n + offset, dtype=dtype))
    weight = load(device, format, tensors, group_size if kind in FOUR_BIT else None)
    quantized_linear(device.put(x)[..., offset:], weight, device.put(bias), out[..., offset:])
    assert_right(out[..., offset:], x[..., offset:].double() @ matrix + bias)
    assert not out[..., :offset].any()


def integers(device, bits, k, n, group_size, dtype=torch.float16, dead=()):
    """Random weights in the repacked layout, and the matrix that they stand for. The rows in `dead` are zero."""
    random, groups = torch.Generator().manual_seed(k), -(-k // group_size)
    levels, zeros = (torch.randint(1 << bits, (n, count), generator=random) for count in (k, groups))
    scales, group_of = (normal(n, groups, seed=5).exp() / k**0.5 / 2**bits).to(dtype), torch.arange(k) // group_size
    levels[:, dead] = zeros[:, group_of[list(dead)]]
    padded = torch.nn.functional.pad(levels, (0, -k % (128 // bits)))
    shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28])
    values = padded.byte() if bits == 8 else (padded.view(n, -1, 8) << shifts).sum(-1).int()
    with_zeros = (scales.float().view(torch.int32) | zeros.int()).view(torch.float32)
    weight = QuantizedWeight(device.put(values), device.put(with_zeros), None, k, group_size)
    return weight, ((levels - zeros[:, group_of]).double() * scales[:, group_of]).T


@on(60, 61, 70, 75, 80)
@pytest.mark.parametrize(("bits", "group_size"), [(4, 48), (8, 16)])
def test_bytes_and_small_groups_with_a_short_last_one(device, bits, group_size):
    for dtype, tokens in [(torch.float16, 1), (torch.float16, 13), (torch.bfloat16, 27)]:
        x, (weight, matrix) = normal(tokens, 1048, dtype=dtype), integers(device, bits, 1048, 24, group_size, dtype)
        assert_right(quantized_linear(device.put(x), weight), x.double() @ matrix)


# A tile for few tokens, one for more, and with groups of 128 the one whose inputs are scaled beforehand.
DP2A_CASES = [
    (4, 128, 13, torch.float16),
    (8, 32, 40, torch.bfloat16),
    (4, 128, 100, torch.float16),
    (8, 256, 100, torch.bfloat16),
]


@on(61)
@pytest.mark.parametrize(("bits", "group_size", "tokens", "dtype"), DP2A_CASES)
def test_an_outlier_costs_its_neighbours_no_precision(device, bits, group_size, tokens, dtype, monkeypatch):
    """The outliers' own weights are zero, so only their neighbours count. Each row has a range of its own."""
    monkeypatch.setattr(linear_layers, "_LARGE_TOKENS", 100)
    dead = [3, 70, 150, 151, 200, 300]
    x, (weight, matrix) = normal(tokens, 328, dtype=dtype), integers(device, bits, 328, 136, group_size, dtype, dead)
    sizes = [60, 200, 3000, 30000, 1e30 if dtype == torch.bfloat16 else 6e4]
    x[:5, dead], x[-1, 70] = torch.tensor(sizes, dtype=dtype)[:, None], -6e4
    x[5], x[6], x[7] = 0, x[6] * 2e-3, x[7] * 1e3
    out, expected = quantized_linear(device.put(x), weight), x.double() @ matrix
    assert not out[5].any()
    for row in set(range(tokens)) - {5}:
        assert_right(out[row], expected[row])


@on(61)
@pytest.mark.parametrize(("bits", "group_size", "tokens", "dtype"), DP2A_CASES)
def test_infinities_and_nans_reach_their_own_rows_alone(device, bits, group_size, tokens, dtype, monkeypatch):
    monkeypatch.setattr(linear_layers, "_LARGE_TOKENS", 100)
    x, (weight, matrix) = normal(tokens, 328, dtype=dtype), integers(device, bits, 328, 136, group_size, dtype, [9])
    x[0, 40], x[1, 327], x[2, 9], x[3, 130], x[4, 0], x[4, 200] = inf, -inf, inf, nan, inf, inf
    x[0, 300] = x[5, 41] = 3e4
    out, expected = quantized_linear(device.put(x), weight).cpu(), (x.double()[:, :, None] * matrix).sum(1)
    torch.testing.assert_close(out[:5].double(), expected[:5], equal_nan=True)
    assert_right(out[5:], expected[5:])


@on(60, 61, 70, 75, 80)
@settings(max_examples=8)
@given(st.data(), st.sampled_from([1, 13, 70]), st.sampled_from([8, 37, 1096]), st.integers(1, 150))
def test_16_bit_weights_of_any_shape(device, data, tokens, k, n):
    dtype = torch.float16 if device.sm in (61, 70) else torch.bfloat16
    x, weight, bias = (normal(*shape, dtype=dtype, seed=len(shape) + n) for shape in [(1, tokens, k), (n, k), (n,)])
    out, has_bias = device.put(torch.zeros(1, tokens, n + 1, dtype=dtype)), data.draw(st.booleans())
    jitcache.ops.linear(device.put(x), device.put(weight), device.put(bias) if has_bias else None, out[..., :n])
    assert_right(out[..., :n], x.double() @ weight.double().T + bias * has_bias)
    assert not out[..., n].any()


@on(61, 75, 80)
@pytest.mark.parametrize("kind", ["awq", "channel"])
def test_bfloat16_keeps_its_range(device, kind):
    for tokens in (1, 20):
        check(device, normal(tokens, 64, dtype=torch.bfloat16) * 1e20, *layer(kind, 64, 16, torch.bfloat16))


@on(*SMS)
def test_every_e4m3_weight_is_exact_and_nan_stays_nan(device):
    weight = torch.zeros(256, 32, dtype=torch.uint8).scatter_(
        1, torch.arange(256)[:, None] % 32, torch.arange(256).byte()[:, None]
    )
    weight = weight.view(torch.float8_e4m3fn)
    loaded = load(device, "fp8", {"weight": weight, "weight_scale": torch.ones(1)})
    for dtype, tokens in [(torch.float16, 1), (torch.float16, 16), (torch.bfloat16, 16)]:
        out = quantized_linear(device.put(torch.ones(tokens, 32, dtype=dtype)), loaded)
        torch.testing.assert_close(out[-1].cpu().float(), weight.float().sum(1), rtol=0, atol=0, equal_nan=True)


@on(80)
def test_a_graph_replays_act_order_and_split_k_with_other_input(device):
    format, tensors, matrix = layer("gptq", 1024, 16, act_order=True)
    x, weight = device.put(normal(9, 1024, dtype=torch.float16)), load(device, format, tensors)
    out = quantized_linear(x, weight)
    replay = device.capture(lambda: quantized_linear(x, weight, out=out))
    x.copy_(other := normal(9, 1024, dtype=torch.float16, seed=7))
    replay()
    assert_right(out, other.double() @ matrix)
    assert quantized_linear(x[:0], weight).shape == (0, 16)


@on(89)
def test_a_call_that_does_not_fit_the_weight_is_refused_by_name(device):
    weight, x = load(device, *layer("awq", 64, 16)[:2]), device.put(normal(2, 64, dtype=torch.float16))
    for arguments, message in [
        ((x[:, :32], weight), "input must have the shape"),
        ((x, x), "weight must come from jitcache.quantized_weight"),
        ((x, weight, x[0]), "bias must have the shape"),
        ((device.put(normal(2, 64)), weight), "input must be float16 or bfloat16"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            quantized_linear(*arguments)
