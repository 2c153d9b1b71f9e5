import functools
import itertools
import random
from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import checkpoints, spy
from support.devices import on
from support.numerics import HALVES, normal
from support.variants import forcing

import jitcache
from jitcache import ArgumentError, dtypes
from jitcache.compiler.gpus import DeviceCaps
from jitcache.ops import gemm
from jitcache.ops.framework.plan import Gpu, Operand
from jitcache.ops.framework.variants import reachable
from jitcache.runtime import devices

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


def integers(device, bits, k, n, group_size, dtype=torch.float16, dead=()):
    """Random weights with zero points, and the matrix that they stand for. Its rows in `dead` are zero."""
    generator, groups, group_of = torch.Generator().manual_seed(k), -(-k // group_size), torch.arange(k) // group_size
    levels, zeros = (torch.randint(1 << bits, (count, n), generator=generator) for count in (k, groups))
    scales = (normal(groups, n, seed=5).exp() / k**0.5 / 2**bits).to(dtype)
    levels[list(dead)] = zeros[group_of[list(dead)]]
    tensors = {"qweight": checkpoints.pack(levels, 0, bits=bits), "qzeros": checkpoints.pack(zeros, 1, bits=bits)}
    tensors = {name: device.put(each) for name, each in (tensors | {"scales": scales}).items()}
    weight = jitcache.quantized_weight("gptq_v2", group_size, bits, **tensors)
    return weight, (levels - zeros[group_of]).double() * scales[group_of]


def variants(weights, dtype=torch.float16):
    """The variants that a call can take on this device, with those that only tuning picks from among the GEMVs."""
    caps, (product, *_) = (
        devices.host().device().caps,
        quantized_linear.candidates(dtype=dtypes.name_of(dtype), **weights.settings),
    )
    return [each for each in product if each in reachable(product, caps) or each.answers_to("one warp")]


def check_every_tile(device, weights, weight, matrix, wanted=lambda variant: True):
    """The tokens and N leave the last tiles part full. The tile for single elements has a test of its own."""
    for variant in filter(wanted, variants(weights)[:-1]):
        x = normal(gemm.tile_of(variant)[0] + 1, len(matrix), dtype=torch.float16)
        with forcing(variant), spy.launches() as seen:
            assert_right(quantized_linear(device.put(x), weight), x.double() @ matrix)
        assert variant.kernel.source.entry in [each.kernel for each in seen]


@on(60, 61, 70, 75, 80, 120)
def test_every_tile_for_nibbles(device):
    check_every_tile(device, gemm.Weights(bits=4), *integers(device, 4, 328, 136, 128))


@on(61, 75, 80, 89)
def test_every_tile_for_fp8(device):
    format, tensors, matrix = layer("block", 336, 136)
    check_every_tile(device, gemm.Weights(fp8=True, bits=8), load(device, format, tensors), matrix)


@on(61, 75, 80)
@pytest.mark.parametrize(("bits", "group_size"), [(4, 48), (8, 16)])
def test_bytes_and_small_groups_in_each_form_of_the_product(device, bits, group_size):
    def wanted(variant):
        return gemm.tile_of(variant)[0] == 16 or (
            device.sm == 61 and variant.label in ("GEMV, 1 token", "dp2a, 32 tokens")
        )

    check_every_tile(device, gemm.Weights(False, bits, 16), *integers(device, bits, 1048, 24, group_size), wanted)


@on(*SMS, 90)
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_odd_shapes_in_a_graph_whose_batch_is_padded(device, bits, seed=0):
    """The graph is replayed for fewer tokens than it was captured with, and the rest of its input is NaN."""
    draw = random.Random(f"{device.sm} {bits} {seed}")
    dtype, padded = draw.choice(HALVES), draw.choice([1, 2, 4, 8, 16, 24, 40, 72])
    if bits == 16:
        k, n = draw.choice([37, 8, 264, 1096]), draw.randint(1, 150)
        operator, matrix = jitcache.ops.linear, normal(k, n, dtype=dtype, seed=1).double()
        weight = device.put(matrix.T.to(dtype))
    else:
        k, n, operator = 8 * draw.randint(1, 290), 8 * draw.randint(1, 20), quantized_linear
        weight, matrix = integers(device, bits, k, n, draw.choice([16, 32, 48, 64, 96, 128, 256]), dtype)
    x, bias = device.put(torch.zeros(1, padded, k, dtype=dtype)), normal(n, dtype=dtype, seed=2)
    out = device.put(torch.zeros(1, padded, n + 1, dtype=dtype))
    call = functools.partial(operator, x, weight, device.put(bias), out[..., :n])
    call()
    replay, tokens = device.capture(call), draw.randint((padded + 1) // 2, padded)
    x.fill_(nan)[0, :tokens] = real = normal(tokens, k, dtype=dtype)
    replay()
    assert_right(out[0, :tokens, :n], real.double() @ matrix + bias)
    assert not out[..., n].any()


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


DP2A_CASES = [
    ("dp2a, 16", 4, 128, torch.float16),
    ("dp2a, 16", 8, 32, torch.bfloat16),
    ("after scaling", 4, 128, torch.float16),
    ("after scaling", 8, 256, torch.bfloat16),
]


def by_dp2a(device, label, bits, x, weight):
    """The product by the variant with this label."""
    weights = gemm.Weights(False, bits, gemm.group_multiple(weight.group_size))
    found = [each for each in variants(weights, x.dtype) if each.answers_to(label)]
    if not found:
        pytest.skip("this GPU has tensor cores for it, or lacks dp2a")
    with forcing(found[0]):
        return quantized_linear(device.put(x), weight).cpu()


@on(61)
@pytest.mark.parametrize(("label", "bits", "group_size", "dtype"), DP2A_CASES)
def test_an_outlier_costs_its_neighbours_no_precision(device, label, bits, group_size, dtype):
    """The outliers' own weights are zero, so only their neighbours count. Each row has a range of its own."""
    dead = [3, 70, 150, 151, 200, 300]
    x, (weight, matrix) = normal(19, 328, dtype=dtype), integers(device, bits, 328, 136, group_size, dtype, dead)
    sizes = [60, 200, 3000, 30000, 1e30 if dtype == torch.bfloat16 else 6e4]
    x[:5, dead], x[-1, 70] = torch.tensor(sizes, dtype=dtype)[:, None], -6e4
    x[5], x[6], x[7] = 0, x[6] * 2e-3, x[7] * 1e3
    out, expected = by_dp2a(device, label, bits, x, weight), x.double() @ matrix
    assert not out[5].any()
    for row in set(range(len(x))) - {5}:
        assert_right(out[row], expected[row])


@on(60, 61)
def test_a_gemv_keeps_its_bound_from_the_least_input_to_the_largest_outlier(device):
    weight, matrix = integers(device, 4, 4096, 16, 128, dead=[3, 700])
    beside_outliers = normal(1, 4096, dtype=torch.float16).index_fill(1, torch.tensor([3, 700]), 6e4)
    for x in (beside_outliers, normal(1, 4096, dtype=torch.float16) * 1e-3, torch.full_like(beside_outliers, 1e3)):
        assert_right(quantized_linear(device.put(x), weight), x.double() @ matrix)


@on(61)
@pytest.mark.parametrize(("label", "bits", "group_size", "dtype"), DP2A_CASES)
def test_infinities_and_nans_reach_their_own_rows_alone(device, label, bits, group_size, dtype):
    x, (weight, matrix) = normal(19, 328, dtype=dtype), integers(device, bits, 328, 136, group_size, dtype, [9])
    x[0, 40], x[1, 327], x[2, 9], x[3, 130], x[4, 0], x[4, 200] = inf, -inf, inf, nan, inf, inf
    x[0, 300] = x[5, 41] = 3e4
    out, expected = by_dp2a(device, label, bits, x, weight), (x.double()[:, :, None] * matrix).sum(1)
    torch.testing.assert_close(out[:5].double(), expected[:5], equal_nan=True)
    assert_right(out[5:], expected[5:])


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


@on(89)
def test_16_bit_weights_that_do_not_fit_the_input_are_refused_by_name(device):
    x, weight = (device.put(normal(count, 64, dtype=torch.float16)) for count in (2, 16))
    for arguments, message in [
        ((x[:, :32], weight), r"input must have the shape \(2, 64\)"),
        ((x, weight.view(torch.bfloat16)), "weight must be float16, not bfloat16"),
        ((x, weight[0]), "weight has the shape .* too few dimensions"),
        ((x[:, :16], weight.T), "weight must be contiguous in its last dimension"),
        ((x[:, :0], weight[:, :0]), "nothing to sum over"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            jitcache.ops.linear(*arguments)
    assert jitcache.ops.linear(x, weight[:0]).shape == (2, 0)


@pytest.mark.parametrize("sm", [60, 61, 70, 75, 80])
def test_few_tokens_warms_what_up_to_8_tokens_select_and_no_larger_tile(sm):
    gpu, chosen = Gpu(DeviceCaps.of(sm), 40, lambda launch: 4), set()
    for tokens, (k, n) in itertools.product(range(1, 9), [(64, 64), (4096, 151936), (37, 5)]):
        shapes = {0: (tokens, k), 1: (n, k), 3: (tokens, n)}
        x, weight, out = (Operand(at, "float16", 2, (a, b), (b, 1), a * b) for at, (a, b) in shapes.items())
        chosen.add(jitcache.ops.linear.plan(gpu, x, weight, None, out).launches[0].kernel)
    product, _ = jitcache.ops.linear.candidates(dtype="float16", few_tokens=True)
    assert chosen == {each.kernel for each in reachable(product, gpu.caps)}
