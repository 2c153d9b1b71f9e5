"""`fused_experts` on 4-bit and 8-bit weights."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import checkpoints, references, spy
from support.devices import on
from support.launchers import only_in_c
from support.numerics import normal

import jitcache
from jitcache import ArgumentError
from jitcache.ops import fused_experts
from jitcache.ops.framework.plan import Planner
from jitcache.runtime import devices

SMS = (60, 61, 70, 75, 80, 89, 90, 120)


class Stack(NamedTuple):
    weight: object
    matrices: torch.Tensor  # (experts, N, K)


def stack(device, experts, k, n, format="gptq", group_size=64, bits=4, act_order=False, dtype=torch.float16):
    """Experts that all differ, in their scales, their zero points and their order."""
    layers = []
    for seed in range(k, k + experts):
        weights = (normal(k, n, seed=seed) + normal(n, seed=seed)) * normal(n, seed=seed + 1).sigmoid() * k**-0.5
        g_idx = (normal(k, seed=seed).argsort() // group_size).int() if act_order else None
        layers.append(checkpoints.integer(format, weights.to(dtype), group_size, g_idx, bits))
    tensors, matrices = checkpoints.stacked(layers)
    tensors = {name: device.put(each) for name, each in tensors.items()}
    return Stack(jitcache.quantized_weight(format, group_size, bits, **tensors), matrices.mT)


def stacks(device, experts, width, middle, **kind):
    return stack(device, experts, width, 2 * middle, **kind), stack(device, experts, middle, width, **kind)


def routed(tokens, experts, width, top_k=2, dtype=torch.float16, seed=0):
    shares, ids = normal(tokens, experts, seed=seed + 5).softmax(-1).topk(top_k)
    return normal(tokens, width, dtype=dtype, seed=seed), shares, ids


def call(device, both, x, shares, ids, **keywords):
    options = {name: device.put(each) if torch.is_tensor(each) else each for name, each in keywords.items()}
    return fused_experts(device.put(x), both[0].weight, both[1].weight, device.put(shares), device.put(ids), **options)


def assert_right(out, both, x, shares, ids, **keywords):
    expected = references.experts(x, both[0].matrices, both[1].matrices, shares, ids, round_middle=False, **keywords)
    assert references.relative_error(out.cpu(), expected) < 0.005


def check(device, both, *inputs, **keywords):
    assert_right(call(device, both, *inputs, **keywords), both, *inputs, **keywords)


@on(*SMS)
@settings(max_examples=3)
@given(
    st.data(),
    st.sampled_from([("awq", 4), ("gptq", 4), ("compressed-tensors", 8)]),
    st.sampled_from([(64, 32, 64), (136, 72, 64), (80, 48, 16), (200, 24, 96)]),
    st.sampled_from([1, 3, 11, 37]),
)
def test_any_format_sizes_and_options_with_a_padded_batch(device, data, kind, sizes, tokens):
    """A graph's spare tokens hold NaN, and ids that are -1 or left over from an earlier step."""
    (format, bits), (width, middle, group_size) = kind, sizes
    dtype = torch.bfloat16 if device.sm in (60, 75, 89, 120) else torch.float16
    act_order = format != "awq" and data.draw(st.booleans())
    both = stacks(
        device, 3, width, middle, format=format, group_size=group_size, bits=bits, act_order=act_order, dtype=dtype
    )
    keywords = {"gate_first": data.draw(st.booleans())}
    if data.draw(st.booleans()):
        keywords["expert_map"] = torch.tensor([2, -1, 0, 1], dtype=torch.int32)
    spare = data.draw(st.sampled_from([0, 3]))
    x, shares, ids = routed(tokens + spare, 3, width, data.draw(st.integers(1, 3)), dtype)
    x[tokens:], ids[tokens + 1 :] = torch.nan, -1
    out = call(device, both, x, shares, ids, **keywords)
    assert_right(out[:tokens], both, x[:tokens], shares[:tokens], ids[:tokens], **keywords)
    assert not out[tokens + 1 :].any()


@on(61)
def test_the_small_tiles_are_right_at_any_share_of_the_tokens(device):
    """Tuning may choose any of them. One expert has no tokens, one has one, and one more than any of these holds."""
    both, (x, shares, ids) = stacks(device, 4, 64, 32), routed(13, 4, 64, top_k=1)
    ids[:], ids[7], ids[2:4] = 3, 0, 2
    candidates = fused_experts.candidates(dtype="float16", fp8=False, bits=4, group_multiple=64)[0]
    caps = devices.host().device().caps
    runnable = [each for each in candidates if not each.unsupported_reason(caps) and each.params["BlockM"] <= 8]
    assert {each.params["BlockM"] for each in runnable} == {1, 4, 8}
    for variant in runnable:
        with mock.patch.object(Planner, "choose", return_value=variant):
            jitcache.configure()  # which drops the plans that C remembers
            check(device, both, x, shares, ids)


@on(61, 70)
def test_a_few_tokens_among_many_experts_are_not_sorted_and_have_no_padding(device):
    both, inputs = stacks(device, 40, 64, 32), routed(4, 40, 64, top_k=3)
    inputs[2][1] = inputs[2][0]
    check(device, both, *inputs)
    x, shares, ids = map(device.put, inputs)
    with spy.planned() as planned:
        fused_experts(x, both[0].weight, both[1].weight, shares, ids, out=x)
    assert [each.kernel.source.call.params.get("BlockM") for each in planned] == [1, 1, None]


@on(61)
def test_the_two_products_may_differ_in_bits_groups_order_and_tiles(device):
    """The unaligned input takes another tile than the second product, so the pairs are sorted twice."""
    both = stack(device, 3, 64, 96), stack(device, 3, 48, 64, group_size=16, bits=8, act_order=True)
    x, shares, ids = routed(21, 3, 65)
    arguments = device.put(x)[:, 1:], both[0].weight, both[1].weight, device.put(shares), device.put(ids)
    assert_right(out := fused_experts(*arguments), both, x[:, 1:], shares, ids)
    with only_in_c():
        assert torch.equal(fused_experts(*arguments), out)


@on(80)
def test_a_tensor_parallel_shard_of_act_order_experts(device):
    """Each expert's shard of the down projection has a different share of each group."""
    layers = [
        checkpoints.integer("gptq", normal(128, 32, dtype=torch.float16, seed=seed) / 8, 64, g_idx.int())
        for seed, g_idx in enumerate([normal(128).argsort() // 64, torch.arange(128) // 64, torch.arange(128) % 2])
    ]
    tensors, matrices = checkpoints.stacked(layers)
    tensors |= {"qweight": tensors["qweight"][:, 8:], "g_idx": tensors["g_idx"][:, 64:]}
    weight = jitcache.quantized_weight("gptq", 64, **{name: device.put(each) for name, each in tensors.items()})
    both = stack(device, 3, 32, 128), Stack(weight, matrices[:, 64:].mT)
    for tokens in (1, 9):
        check(device, both, *routed(tokens, 3, 32))


@on(80)
def test_tensors_are_read_through_transposed_views(device):
    """The servers load compressed-tensors' experts with K first."""
    layers = [checkpoints.integer("compressed-tensors", normal(64, 16, seed=seed), 32) for seed in range(2)]
    tensors, _ = checkpoints.stacked(layers)
    dense = jitcache.quantized_weight(
        "compressed-tensors", **{name: device.put(each) for name, each in tensors.items()}
    )
    views = {name: device.put(each.mT).mT for name, each in tensors.items()}
    viewed = jitcache.quantized_weight("compressed-tensors", **views, weight_shape=torch.tensor([[16, 64]] * 2))
    assert torch.equal(viewed.values, dense.values)
    assert torch.equal(viewed.scales, dense.scales)


@on(70)
@pytest.mark.parametrize("tokens", [1, 12])
def test_a_graph_is_replayed_with_other_tokens_and_routing(device, tokens):
    both, (x, shares, ids) = stacks(device, 4, 64, 64, act_order=True), map(device.put, routed(tokens, 4, 64))
    arguments = x, both[0].weight, both[1].weight, shares, ids
    out = fused_experts(*arguments)
    replay = device.capture(lambda: fused_experts(*arguments, out=out))
    for there, each in zip((x, shares, ids), other := routed(tokens, 4, 64, seed=9), strict=True):
        there.copy_(each)
    replay()
    assert_right(out, both, *other)


@on(80)
def test_torch_compile_traces_it_in_one_graph(device):
    both, inputs = stacks(device, 3, 64, 32), routed(5, 3, 64)
    x, shares, ids = map(device.put, inputs)
    layer = torch.compile(lambda *given: fused_experts(*given, out=given[0]), fullgraph=True, backend="eager")
    assert_right(layer(x, both[0].weight, both[1].weight, shares, ids), both, *inputs)


@on(89)
def test_weights_that_do_not_fit_are_refused_by_name(device):
    (w1, _), (w2, _) = stacks(device, 2, 64, 32)
    x, shares, ids = map(device.put, routed(3, 2, 64))
    one_layer = w2._replace(values=w2.values[0], scales=w2.scales[0])
    for arguments, keywords, message in [
        ((x, w1, x), {}, "w2 must come from jitcache.quantized_weight"),
        ((x, w1, one_layer), {}, "w2 is one layer's"),
        ((x, w1, w2), {"w1_scale": shares}, "scales and block_shape go with float8_e4m3fn weights"),
        ((x, w1, w2), {"block_shape": [128, 128]}, "holds its own scales"),
        ((x, w1, w1), {}, "and w2 2 of K = 64 and N = 64"),
        ((x[:, :56], w1, w2), {}, "for hidden_states of width 56"),
        ((x, w1, stack(device, 3, 32, 64).weight), {}, "w1 has 2 experts .* and w2 3"),
        ((x, w1.values, w2.values), {"w1_scale": w1.scales}, "w1 must be float16 or float8_e4m3fn, not int32"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fused_experts(*arguments, shares, ids, **keywords)
    with pytest.raises(ArgumentError, match="experts"):
        jitcache.ops.quantized_linear(x, w1)
