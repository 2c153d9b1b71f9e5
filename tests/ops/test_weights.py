"""`quantized_weight` reads each format, and refuses the rest by name. tests/stacks/writers has the real writers."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import checkpoints
from support.devices import on
from support.numerics import normal

import jitcache
from jitcache import ArgumentError
from jitcache.ops import quantized_linear
from jitcache.ops.weights import QuantizedWeight

FORMATS = [("awq", 4), *((format, bits) for format in ("gptq", "gptq_v2", "compressed-tensors") for bits in (4, 8))]


def layer(format, k, n, group_size=32, bits=4, act_order=False):
    g_idx = (normal(k, seed=4).argsort() // group_size).int() if act_order else None
    return checkpoints.integer(format, normal(k, n, dtype=torch.float16), group_size, g_idx, bits)


def load(device, format, tensors, *sizes):
    return jitcache.quantized_weight(format, *sizes, **{name: device.put(each) for name, each in tensors.items()})


def assert_holds(device, weight, matrix):
    """Read back every weight, by multiplying the identity."""
    out = quantized_linear(device.put(torch.eye(len(matrix), dtype=torch.float16)), weight)
    torch.testing.assert_close(out.cpu().double(), matrix, rtol=1e-3, atol=1e-6)


@on(80)
@pytest.mark.parametrize(("format", "bits"), FORMATS)
@settings(max_examples=3)
@given(st.sampled_from([(48, 16), (56, 48), (40, 40), (72, 32)]), st.sampled_from([8, 24]), st.booleans())
def test_every_weight_is_read_back_at_any_group_size(device, format, bits, grouping, n, act_order):
    k, group_size = grouping
    tensors, matrix = layer(format, k, n, group_size, bits, act_order and format != "awq")
    assert_holds(device, load(device, format, tensors, group_size, bits), matrix)


@on(80)
@pytest.mark.parametrize(
    ("bits", "zeros", "words"),
    [(4, [0, 0, 5, 15, 1, 8, 8, 0], [0xF770E3EF]), (8, [0, 0, 5, 255, 1, 128, 0, 0], [0xFE03FEFF, 0xFEFF7F00])],
)
def test_a_gptq_zero_point_of_0_borrows_from_its_neighbours(device, bits, zeros, words):
    """GPTQModel stores these zero points as these words."""
    levels = torch.arange(32 * 8).view(32, 8) % 13
    tensors = {"qweight": checkpoints.pack(levels, 0, bits=bits), "qzeros": torch.tensor([words]).int()}
    weight = load(device, "gptq", tensors | {"scales": torch.ones(1, 8)}, None, bits)
    assert_holds(device, weight, (levels - torch.tensor(zeros)).double())


@on(61, 80)
@pytest.mark.parametrize(("k", "group_size"), [(192, 128), (896, 256), (136, 128)])
def test_a_short_last_group_is_read_as_stated_and_never_guessed(device, k, group_size):
    (tensors, matrix), g_idx = layer("gptq", k, 16, group_size), torch.arange(k, dtype=torch.int32) // group_size
    for weight in (load(device, "gptq", tensors, group_size), load(device, "gptq", tensors | {"g_idx": g_idx})):
        for x in (normal(tokens, k, dtype=torch.float16) for tokens in (1, 9)):
            expected = x.double() @ matrix
            assert (quantized_linear(device.put(x), weight).cpu() - expected).norm() < 0.002 * expected.norm()
    with pytest.raises(ArgumentError, match="Pass group_size="):
        load(device, "gptq", tensors)


@on(80)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_tensor_parallel_shard_of_an_act_order_layer(device, bits):
    """The shard has all the scales, and an uneven share of each group."""
    tensors, matrix = layer("gptq", 128, 16, 64, bits, act_order=True)
    tensors |= {"qweight": tensors["qweight"].chunk(2)[1], "g_idx": tensors["g_idx"][64:]}
    assert_holds(device, load(device, "gptq", tensors, None, bits), matrix[64:])


@on(80)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("symmetric", "strategy"), [(True, "group"), (False, "group"), (True, "channel")])
def test_it_agrees_with_compressed_tensors(device, symmetric, strategy, bits):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    weights, group_size = normal(24, 64, dtype=torch.float16), 16 if strategy == "group" else None
    arguments = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy=strategy, group_size=group_size)
    scheme, groups = QuantizationScheme(targets=["Linear"], weights=arguments), weights.view(24, -1, group_size or 64)
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    stored = PackedQuantizationCompressor.compress(
        {"weight": weights, "weight_scale": scale, "weight_zero_point": zero_point}, scheme
    )
    matrix = PackedQuantizationCompressor.decompress(stored, scheme)["weight"].double().T
    assert_holds(device, load(device, "compressed-tensors", stored, None, bits), matrix)


@on(61, 70, 80)
def test_a_weight_that_was_pickled_in_the_released_layout_still_multiplies(device):
    """That layout has five fields, and a zero point in just the last four bits of each float32 scale."""
    levels, zeros, scales, matrix = checkpoints.rounded(normal(64, 8), 32)
    values = checkpoints.pack(levels.T, 1, order=[0, 2, 4, 6, 1, 3, 5, 7])
    both = (scales.view(torch.int32) & ~15 | zeros.int()).view(torch.float32).T
    stored = pickle.loads(pickle.dumps(tuple.__new__(QuantizedWeight, (values, both, None, 64, 32))))
    weight = stored._replace(values=device.put(stored.values), scales=device.put(stored.scales))
    for x in (normal(tokens, 64, dtype=torch.float16) for tokens in (1, 20)):
        expected = x.double() @ matrix
        assert (quantized_linear(device.put(x), weight).cpu() - expected).norm() < 0.002 * expected.norm()


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@on(89)
@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gptq", {"format": "gtpq"}, "'gtpq' is not one of .* Did you mean 'gptq'"),
        ("gptq", {"qzeros": None}, "gptq needs qzeros"),
        ("awq", {"g_idx": words(64)}, "awq has no tensor 'g_idx'"),
        ("gptq", {"format": "awq"}, "groups along K = 8|qweight must have the shape"),
        ("gptq", {"qzeros": words(2, 4), "g_idx": words(32)}, "not 16 channels of 4 bits"),
        ("gptq", {"scales": torch.ones(2, 32), "qzeros": words(2, 8)}, "It fits 8-bit weights: pass bits=8"),
        ("gptq", {"scales": torch.ones(2, 32), "qzeros": words(2, 3)}, "It fits 3-bit weights: there are no kernels"),
        ("gptq", {"bits": 2}, "kernels for gptq weights of 4 or 8 bits, not bits=2"),
        ("gptq", {"bits": 4.0}, "not bits=4.0"),
        ("awq", {"bits": 8}, "kernels for awq weights of 4 bits, not bits=8"),
        ("awq", {"qweight": words(16, 8), "qzeros": words(16, 1), "scales": torch.ones(16, 8)}, "GEMV layouts"),
        ("gptq", {"scales": torch.ones(8, 16)}, "8 groups along K = 64 do not each have a multiple of 16"),
        ("gptq", {"group_size": 64}, "group_size=64 makes 1 group along K = 64, but the scales are for 2"),
        ("gptq", {"group_size": 2**32 + 32}, "makes 1 group"),
        ("gptq", {"group_size": 0}, "group_size must be a positive integer, or -1"),
        ("gptq", {"group_size": 32.0}, "group_size must be a positive integer, or -1"),
        ("block", {"group_size": 128}, "fp8 takes no group_size"),
        ("gptq", {"g_idx": words(64) + 2}, "g_idx must have 64 numbers from 0 to 1"),
        ("gptq", {"g_idx": words(0)}, "g_idx must have 64 numbers from 0 to 1"),
        ("gptq", {"g_idx": words(64).long()}, "g_idx must be a contiguous int32"),
        ("gptq", {"qweight": words(3, 8, 16)}, r"scales must have the shape \(3, any, 16\)"),
        ("gptq", {"qweight": words(3, 8, 16), "g_idx": words(64)}, "g_idx must have 3 x 64 numbers"),
        ("gptq", {"qweight": words(0, 8, 16)}, "neither one layer nor a stack of experts"),
        ("compressed-tensors", {"weight_shape": torch.tensor([16, 32])}, "not 32 columns of 4 bits. .* pass bits=8"),
        ("compressed-tensors", {"weight_shape": torch.tensor([8, 64])}, r"must be \[16, K\]"),
        ("channel", {"weight_scale": torch.ones(3)}, r"weight_scale must have one element, the shape \(16, 1\)"),
        ("channel", {"weight": torch.ones(16, 64)}, "weight must be float8_e4m3fn"),
        ("channel", {"weight": torch.ones(2, 16, 64)}, "FP8 experts need no repacking"),
        ("channel", {"weight_scale": None}, "needs either weight_scale or weight_scale_inv"),
    ],
)
def test_a_layer_that_it_cannot_take_is_refused_by_name(device, kind, change, message):
    is_fp8 = kind in ("block", "channel")
    tensors, _ = checkpoints.fp8(normal(64, 16), kind) if is_fp8 else layer(kind, 64, 16)
    given = {name: device.put(each) if torch.is_tensor(each) else each for name, each in (tensors | change).items()}
    with pytest.raises(ArgumentError, match=message):
        jitcache.quantized_weight(**{"format": "fp8" if is_fp8 else kind} | given)
