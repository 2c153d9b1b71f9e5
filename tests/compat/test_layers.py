"""The layers that servers share, driven as an adapter drives them."""

from types import SimpleNamespace

import pytest
import torch
from support import checkpoints, references
from support.devices import emulate
from support.numerics import exact, normal

from jitcache import UnsupportedDeviceError, ops
from jitcache.aot.quantization import Fp8, Integer, read_gptq
from jitcache.compat.layers import delta_rule, dense
from jitcache.compat.layers.attention import Batch, PagedAttention
from jitcache.compat.layers.experts import Experts, experts_for
from jitcache.compat.layers.linear import Shard
from jitcache.compat.layers.loading import ExpertsMethod, expert_layouts, fused_layout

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
        Integer("gptq", 64),
        Integer("gptq_v2", 64, act_order=True),
        Integer("awq", -1),
        Integer("gptq", 64, bits=8),
        Integer("compressed-tensors", 64, bits=8),
        Integer("compressed-tensors", 64),
        Integer("compressed-tensors", 64, act_order=True),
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
        size = 64 if layout.group_size > 0 else 256
        stored, matrix = checkpoints.integer(layout.format, weights, size, g_idx, layout.bits)
    shard = Shard(layout, 128, [32], 256, HALF)
    assert_multiplies_by(shard.weight(load(shard, stored, rank=1)), matrix[128:])


@pytest.mark.parametrize("size", [96, 128], ids=["equal groups", "a short last group"])
def test_a_group_size_that_the_shapes_do_not_tell_is_passed_on(size):
    stored, matrix = checkpoints.integer("awq", normal(192, 64, dtype=HALF), size)
    shard = Shard(Integer("awq", size), 192, [64], 192, HALF)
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
    out = experts.apply(SimpleNamespace(**loaded), x, shares, ids, expert_map)
    expected = references.experts(x, matrices["w13"], matrices["w2"], shares, ids, expert_map=expert_map)
    assert references.relative_error(out, expected) < (0.08 if sm == 89 else 0.004)


def integer_experts(first, second, ranks, rank):
    """Make a rank's layer of two experts of 64 x 96, with a loader that cuts tensors as the servers' do."""

    def cut(param, tensor, weight_name, shard_id, expert_id):
        dim, target = int((shard_id == "w2") != param.is_transposed), param.data[expert_id]
        target = target if shard_id == "w2" else target.chunk(2, dim)[shard_id == "w3"]
        assert tensor.chunk(ranks, dim)[rank].shape == target.shape
        target.copy_(tensor.chunk(ranks, dim)[rank])

    method, layer = ExpertsMethod(), torch.nn.Module()
    method.ours = experts_for(first, second, ranks)
    method.create_weights(layer, 2, 64, 96 // ranks, HALF, weight_loader=cut)
    return method, layer


def load_projection(layer, layout, expert, shard_id, order_seed=0):
    k, n = (96, 64) if shard_id == "w2" else (64, 96)
    weights = (
        normal(k, n, dtype=HALF, seed=3 * expert + int(shard_id[1])) * torch.linspace(0.05, 0.3, k)[:, None].half()
    )
    size = layout.group_size if layout.group_size > 0 else k
    g_idx = (normal(k, seed=expert + order_seed).argsort() // size).int()
    stored, matrix = checkpoints.integer(layout.format, weights, size, g_idx if layout.act_order else None, layout.bits)
    unused = {"gptq": {"g_idx": g_idx}, "compressed-tensors": {"weight_shape": torch.tensor([n, k])}}
    for name, tensor in (unused.get(layout.format, {}) | stored).items():
        param = getattr(layer, f"{'w2' if shard_id == 'w2' else 'w13'}_{name}")
        param.weight_loader(param, tensor, name, shard_id=shard_id, expert_id=expert)
    return matrix.T


@pytest.mark.parametrize(
    ("first", "second", "ranks"),
    [
        (Integer("awq", 64), None, 1),
        (Integer("awq", 64), None, 3),  # the last group is short
        (Integer("gptq", 32), None, 2),  # a group straddles the ranks
        (Integer("gptq", 32, act_order=True), None, 3),
        (Integer("compressed-tensors", 32, act_order=True), None, 3),
        (Integer("compressed-tensors", 32), Integer("compressed-tensors", -1, bits=8), 3),
    ],
    ids=str,
)
def test_the_ranks_of_integer_experts_add_up_to_the_whole_layer(first, second, ranks):
    layouts = {"w1": first, "w3": first, "w2": second or first}
    x, shares, ids = normal(1, 64, dtype=HALF, seed=7), normal(1, 2, seed=8).softmax(1), torch.tensor([[1, 0]]).int()
    total = 0
    for rank in range(ranks):
        method, layer = integer_experts(first, second or first, ranks, rank)
        stored = [{name: load_projection(layer, each, e, name) for name, each in layouts.items()} for e in (0, 1)]
        method.process_weights_after_loading(layer)
        assert not list(layer.parameters())
        total += method.ours.apply(layer, x, shares, ids).double()
    w13, w2 = [torch.cat([each["w1"], each["w3"]]) for each in stored], [each["w2"] for each in stored]
    assert references.relative_error(total, references.experts(x, w13, w2, shares, ids)) < 0.004


def test_experts_that_differ_from_their_settings_are_refused_as_they_load():
    layout = Integer("gptq", 32, act_order=True)
    method, layer = integer_experts(layout, layout, 1, 0)
    with pytest.raises(UnsupportedDeviceError, match=r"w13_qzeros is \(1, 12\), where .* make it \(2, 12\)"):
        load_projection(layer, Integer("gptq", 64), 0, "w1")
    for seed, name in enumerate(("w1", "w3")):
        load_projection(layer, layout, 0, name, order_seed=seed)
    with pytest.raises(UnsupportedDeviceError, match="different act-orders"):
        method.process_weights_after_loading(layer)


def test_overrides_follow_the_checkpoints_own_names_for_fused_layers():
    config = {
        "bits": 4,
        "group_size": 64,
        "dynamic": {r"+:.*\.(down|q|k|v)_proj": {"bits": 8}, ".*up_proj": {"bits": 8}},
    }
    fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}

    def read(name):
        return read_gptq(config, name)

    assert [fused_layout(read, f"layers.0.{name}", fused).bits for name in ("qkv_proj", "o_proj")] == [8, 4]
    with pytest.raises(UnsupportedDeviceError, match=r"mlp\.gate_proj and mlp\.up_proj with different"):
        fused_layout(read, "mlp.gate_up_proj", fused)
    del config["dynamic"][".*up_proj"]
    assert [each.bits for each in expert_layouts(read, "mlp.experts")] == [4, 8]


@pytest.mark.parametrize(
    ("sm", "dtype", "layers", "head_of_many"),
    [(61, HALF, True, True), (60, HALF, False, False), (70, HALF, False, False), (70, torch.bfloat16, True, True)],
)
def test_16_bit_products_are_ours_only_where_cublas_is_slow(sm, dtype, layers, head_of_many):
    few, many, weight = (torch.empty(rows, 16, dtype=dtype) for rows in (8, 9, 32))
    assert dense.is_ours(sm, few, weight, is_head=True)
    assert dense.is_ours(sm, few, weight, is_head=False) == layers
    assert dense.is_ours(sm, many, weight, is_head=True) == head_of_many
    assert not dense.is_ours(sm, few.float(), weight.float(), is_head=True)


def delta_rule_inputs(tokens):
    q, k, v = (normal(1, tokens, heads, 32, dtype=HALF, seed=seed) for seed, heads in enumerate((1, 1, 2)))
    return q, k, v, -normal(1, tokens, 2, seed=3).abs() / 4, normal(1, tokens, 2, seed=4).sigmoid()


def transformers_rule(inputs, state):
    """Return the outputs of one sequence, and its last state. Transformers' state is transposed."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    q, k, *others = (each.float() for each in inputs)
    keys = (each.repeat_interleave(2, 2) for each in (q, k))
    options = {"initial_state": state.mT[None], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, last = torch_recurrent_gated_delta_rule(*keys, *others, **options)
    return out, last[0].mT


def test_a_prefill_keeps_a_snapshot_from_the_middle_of_each_sequence():
    inputs, before, snapshots = delta_rule_inputs(9), normal(4, 2, 32, 32, seed=5), torch.empty(2, 2, 32, 32)
    state, (starts, slots, offsets) = before.clone(), map(torch.tensor, ([0, 5, 9], [3, 1], [2, -64]))
    out = delta_rule.prefill(inputs, state, starts, slots, snapshots, offsets, use_qk_l2norm=True)
    for start, end, slot in zip(starts, starts[1:], slots, strict=False):
        expected, last = transformers_rule([each[:, start:end] for each in inputs], before[slot])
        torch.testing.assert_close(out[:, start:end].float(), expected, atol=2e-3, rtol=2e-3)
        torch.testing.assert_close(state[slot], last, atol=1e-4, rtol=1e-4)
    _, midway = transformers_rule([each[:, :2] for each in inputs], before[3])
    torch.testing.assert_close(snapshots[0], midway, atol=1e-4, rtol=1e-4)


def test_a_packed_decode_takes_raw_gates_and_zeroes_its_padding():
    (q, k, v, a, b), before = delta_rule_inputs(2), normal(3, 2, 32, 32, seed=5)
    qkv, state, out = torch.cat([each[0].flatten(1) for each in (q, k, v)], 1), before.clone(), v * torch.nan
    gates = {"A_log": normal(2, seed=6), "dt_bias": normal(2, seed=7)}
    delta_rule.decode_packed(
        qkv, a[0], b[0], state, torch.tensor([2, 0]), out, first_slot=1, use_qk_l2norm=True, **gates
    )
    g = -gates["A_log"].exp() * torch.nn.functional.softplus(a + gates["dt_bias"])
    expected, last = transformers_rule([each[:, :1] for each in (q, k, v, g, b.sigmoid())], before[2])
    torch.testing.assert_close(out.float(), torch.cat([expected, 0 * expected], 1), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(state, torch.stack([before[0], before[1], last]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Shard(Integer("awq", 128), 192, [32], 384, HALF).parameters(), "groups of 128 do not divide"),
        (lambda: Shard(Fp8("s", "block", False), 128, [64, 64], 128, HALF).parameters(), "do not divide a shard"),
        (lambda: experts_for(Integer("awq", 128), None, 1), "mix integer, FP8 or 16-bit"),
        (lambda: integer_experts(Integer("awq", 32), Integer("awq", 32), 4, 0), "a rank's experts of 24"),
        (lambda: Experts(Fp8("s", "block", False)).allocate(2, 128, 64, HALF), "a rank's experts of 64"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(call, message):
    with pytest.raises(UnsupportedDeviceError, match=message):
        call()
