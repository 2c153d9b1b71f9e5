"""The layers that servers share, driven as an adapter drives them."""

from types import SimpleNamespace

import pytest
import torch
from support import checkpoints, references
from support.devices import emulate
from support.numerics import exact, normal

from jitcache import UnsupportedDeviceError, ops
from jitcache.compat.layers import quantization
from jitcache.compat.layers.attention import Batch, PagedAttention
from jitcache.compat.layers.experts import Experts
from jitcache.compat.layers.linear import Shard
from jitcache.compat.layers.quantization import FourBit, Fp8

HALF = torch.float16


@pytest.fixture(autouse=True)
def volta(lasting_cache):
    emulate(70)


@pytest.mark.parametrize(
    ("causal", "window", "reach", "slopes", "soft_cap"),
    [
        (True, None, (-1, -1), None, None),
        (True, 3, (2, 0), None, None),
        (False, 3, (2, 2), None, None),
        (False, None, (-1, -1), None, None),
        (True, None, (-1, -1), [0.5, 0.125], None),
        (True, None, (-1, -1), None, 1.5),
    ],
)
def test_attention_follows_the_pages_and_each_option_and_leaves_padding_alone(causal, window, reach, slopes, soft_cap):
    query, out = normal(8, 2, 64, dtype=HALF), torch.zeros(8, 2, 64, dtype=HALF)
    keys, values = (normal(4, 16, 1, 64, dtype=HALF, seed=seed) for seed in (1, 2))
    starts, lengths, table = (torch.tensor(each, dtype=torch.int32) for each in ([0, 5, 6], [20, 9], [[3, 1], [2, 0]]))
    batch = Batch(6, 5, starts, 20, lengths, table, None, causal)
    assert PagedAttention(0.2, window, slopes, soft_cap).attend(query, keys, values, batch, out) is out
    for start, end, length, pages in zip(starts, starts[1:], lengths, table, strict=False):
        k, v = (exact(each[pages].flatten(0, 1)[:length]) for each in (keys, values))
        options = causal, reach, soft_cap or 0, slopes and torch.tensor(slopes)
        expected, _ = references.attention(exact(query[start:end]), k, v, 0.2, *options)
        assert (out[start:end] - expected).abs().max() < 0.005
    assert not out[6:].any()


def load(shard, stored, rank=0):
    """Fill a rank's parameters from whole tensors, cutting those that follow K."""
    loaded = {name: spec.allocate() for name, spec in shard.parameters().items()}
    for name, spec in shard.parameters().items():
        if name != "weight_shape":
            tensor, dim = stored[name], spec.dims.find("k")
            tensor = tensor if dim < 0 else tensor.chunk(shard.full_k // shard.k, dim)[rank]
            assert (tensor.shape, tensor.dtype) == (spec.shape, spec.dtype)
            loaded[name].copy_(tensor)
    return loaded


def assert_multiplies_by(weight, matrix):
    x = normal(2, len(matrix), dtype=HALF, seed=5)
    assert references.relative_error(ops.quantized_linear(x, weight), x.double() @ matrix) < 0.002


@pytest.mark.parametrize(
    "layout",
    [
        FourBit("gptq", 64),
        FourBit("gptq_v2", 64, act_order=True),
        FourBit("awq", -1),
        FourBit("compressed-tensors", 64),
        FourBit("compressed-tensors", 64, act_order=True),
        Fp8("weight_scale", "channel", False),
        Fp8("weight_scale_inv", "block", False),
    ],
    ids=str,
)
def test_the_second_of_two_ranks_multiplies_by_its_half_of_k(layout):
    weights = normal(256, 32, dtype=HALF) * torch.linspace(0.5, 2, 256, dtype=HALF)[:, None]
    if isinstance(layout, Fp8):
        stored, matrix = checkpoints.fp8(weights, layout.scaled_by)
    else:
        g_idx = torch.arange(256, dtype=torch.int32) % 4 if layout.act_order else None
        stored, matrix = checkpoints.four_bit(layout.format, weights, 64 if layout.group_size > 0 else 256, g_idx)
    shard = Shard(layout, 128, [32], 256, HALF)
    assert_multiplies_by(shard.weight(load(shard, stored, rank=1)), matrix[128:])


def test_a_group_size_that_the_shapes_do_not_tell_is_passed_on():
    stored, matrix = checkpoints.four_bit("awq", normal(192, 64, dtype=HALF), 96)
    shard = Shard(FourBit("awq", 96), 192, [64], 192, HALF)
    assert_multiplies_by(shard.weight(load(shard, stored)), matrix)


@pytest.mark.parametrize("widths", [[16, 32], [48]], ids=["stored apart", "stored fused"])
def test_fused_projections_keep_their_own_fp8_scales(widths):
    parts = [checkpoints.fp8(normal(128, n, dtype=HALF) * n / 16, "tensor") for n in widths]
    shard = Shard(Fp8("weight_scale", "tensor", True), 128, [16, 32], 128, HALF)
    loaded = {name: spec.allocate() for name, spec in shard.parameters().items()}
    loaded["weight"].copy_(torch.cat([stored["weight"] for stored, _ in parts]))
    for index, (stored, _) in enumerate(parts):
        loaded["weight_scale"][index], loaded["input_scale"][index] = stored["weight_scale"], 1
    assert_multiplies_by(shard.weight(loaded), torch.cat([matrix for _, matrix in parts], 1))


@pytest.mark.parametrize(
    ("layout", "sm"),
    [
        (None, 70),
        (Fp8("weight_scale", "tensor", True), 89),  # which multiplies in FP8, and so uses the input scales
        (Fp8("weight_scale", "channel", False), 70),
        (Fp8("weight_scale_inv", "block", False), 70),
    ],
    ids=str,
)
def test_a_rank_computes_its_own_experts(layout, sm):
    emulate(sm)
    experts, matrices = Experts(layout), {}
    loaded = experts.allocate(2, 128, 128, HALF)
    for seed, (name, expert) in enumerate([("w13", 0), ("w13", 1), ("w2", 0), ("w2", 1)]):
        parts = [normal(128, 128, dtype=HALF, seed=seed + 9 * i) / (8 << i) for i in range(2 if name == "w13" else 1)]
        stored = [checkpoints.fp8(each, layout.scaled_by) if layout else ({"weight": each.T}, each) for each in parts]
        matrices.setdefault(name, []).append(torch.cat([matrix.T.double() for _, matrix in stored]))
        for field in stored[0][0]:
            target = loaded[f"{name}_{field}"][expert]
            target.copy_(torch.cat([torch.atleast_1d(tensors[field]) for tensors, _ in stored]).view(target.shape))
    for name in loaded.keys() & {"w13_input_scale", "w2_input_scale"}:
        loaded[name].copy_(torch.tensor([1e-4, 0.05]))  # the smaller would saturate
    experts.prepare(loaded)
    x, shares = normal(24, 128, dtype=HALF, seed=7), normal(24, 2, seed=8).softmax(1)
    ids, expert_map = torch.tensor([[0, 2], [1, 2]] * 12).int(), torch.tensor([-1, 1, 0]).int()
    out = experts.apply(x, loaded["w13_weight"], loaded["w2_weight"], shares, ids, expert_map)
    expected = references.experts(x, matrices["w13"], matrices["w2"], shares, ids, expert_map=expert_map)
    assert references.relative_error(out, expected) < (0.08 if sm == 89 else 0.004)


def scheme(type, num_bits, **fields):
    usual = {"strategy": "group", "group_size": 32, "actorder": None, "symmetric": True, "block_structure": None}
    return SimpleNamespace(type=type, num_bits=num_bits, **usual | fields)


def test_settings_are_read():
    gptq = {"bits": 4, "desc_act": True, "group_size": 128}
    assert quantization.read_gptq(gptq) == FourBit("gptq", 128, act_order=True)
    assert quantization.read_gptq(gptq | {"group_size": -1, "checkpoint_format": "gptq_v2"}) == FourBit("gptq_v2", -1)
    assert quantization.read_fp8(None, "static") == Fp8("weight_scale", "tensor", True)
    assert quantization.read_fp8([128, 128], "dynamic") == Fp8("weight_scale_inv", "block", False)
    read = quantization.read_compressed_tensors
    assert read(scheme("int", 4, actorder="group"), None, "") == FourBit("compressed-tensors", 32, True, False)
    static = SimpleNamespace(dynamic=False)
    assert read(scheme("float", 8, strategy="channel"), static, "") == Fp8("weight_scale", "channel", True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantization.read_gptq({"bits": 8}), "8-bit GPTQ"),
        (lambda: quantization.read_gptq({"bits": 4, "checkpoint_format": "marlin"}), "format 'marlin'"),
        (lambda: quantization.read_fp8([64, 64], "dynamic"), "FP8 blocks of"),
        (lambda: quantization.read_compressed_tensors(scheme("int", 8), None, "q_proj"), "8-bit int scheme of q_proj"),
        (lambda: Shard(FourBit("awq", 128), 192, [32], 384, HALF).parameters(), "groups of 128 do not divide"),
        (lambda: Shard(Fp8("s", "block", False), 128, [64, 64], 128, HALF).parameters(), "do not divide a shard"),
        (lambda: Experts(FourBit("awq", 128)), "4-bit experts"),
        (lambda: Experts(Fp8("s", "block", False)).allocate(2, 128, 64, HALF), "a rank's experts of 64"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(call, message):
    with pytest.raises(UnsupportedDeviceError, match=message):
        call()
