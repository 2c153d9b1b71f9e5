"""Against Transformers' recurrent form, which computes in float32."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import traffic
from support.devices import SMS, on
from support.numerics import HALVES, assert_close, normal
from support.samples import SAMPLES, ints
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from jitcache import ArgumentError, ops

UNWRITTEN = 7


def inputs(tokens, key_heads=1, heads=2, key_size=32, value_size=32, dtype=torch.float16, seed=0):
    """q, k, v, g and beta."""
    keys, gates = (tokens, key_heads, key_size), (tokens, heads)
    q, k, v, g, beta = (
        normal(*shape, seed=seed + index)
        for index, shape in enumerate([keys, keys, (*gates, value_size), gates, gates])
    )
    return q.to(dtype), (k * key_size**-0.5).to(dtype), v.to(dtype), -g.abs() / 4, beta.sigmoid().to(dtype)


def reference(arrays, state, normalizes=False):
    """One sequence's result and its last state. Transformers keeps the state transposed."""
    repeats = arrays[2].shape[1] // arrays[0].shape[1]
    q, k, *rest = (each.cpu().float()[None] for each in arrays)
    q, k = (each.repeat_interleave(repeats, 2) for each in (q, k))
    out, last = torch_recurrent_gated_delta_rule(q, k, *rest, state.cpu().mT[None], True, normalizes)
    return out[0], last[0].mT


def assert_right(out, state, expected):
    assert_close(out, expected[0], rtol=torch.finfo(out.dtype).eps, atol=2e-5)
    assert_close(state, expected[1], rtol=1e-5, atol=2e-5)


@on(*SMS, 70)
@settings(max_examples=3)
@given(st.data(), st.sampled_from(HALVES), st.booleans())
def test_any_sizes_strides_and_slots_in_a_padded_batch(device, data, dtype, normalizes):
    key_heads, group, key_size, value_size = data.draw(
        st.sampled_from([(1, 3, 96, 32), (2, 1, 128, 64), (1, 1, 160, 96), (1, 2, 256, 32)])
    )
    lengths = [*data.draw(st.permutations([1, 0, data.draw(st.sampled_from([2, 16, 19]))])), 2]
    ends, slots, heads = [0, *itertools.accumulate(lengths)], [3, 1, 0, -1], key_heads * group
    arrays = inputs(ends[-1] + 1, key_heads, heads, key_size, value_size, dtype)
    packed = device.put(torch.cat([arrays[0][:, 0, :1], *(each.flatten(1) for each in arrays[:3])], 1))
    parts = packed[:, 1:].split([each[0].numel() for each in arrays[:3]], 1)
    views = [part.view(each.shape) for part, each in zip(parts, arrays, strict=False)]
    before = normal(4, heads + 1, value_size, key_size)
    pages, out = device.put(before), device.put(torch.full_like(arrays[2], UNWRITTEN))
    table = ints(device, [[slot, 2] for slot in slots])
    gates = map(device.put, arrays[3:])
    ops.gated_delta_rule(*views, *gates, pages[:, 1:], ints(device, ends), table[:, 0], None, normalizes, out)

    for slot, first, end in zip(slots[:3], ends, ends[1:], strict=False):
        if first < end:
            expected = reference([each[first:end] for each in arrays], before[slot, 1:], normalizes)
            assert_right(out[first:end], pages[slot, 1:], expected)
            before[slot, 1:] = pages[slot, 1:].cpu()
    assert torch.equal(pages.cpu(), before)
    assert (out[ends[3] :] == UNWRITTEN).all()


@on(61)
def test_a_prompt_in_one_call_gives_the_bits_of_its_tokens_one_by_one(device):
    arrays, states = [device.put(each) for each in inputs(35, heads=1)], device.put(torch.zeros(2, 1, 32, 32))
    whole = ops.gated_delta_rule(*arrays, states[:1], ints(device, [0, 35]))
    one = ints(device, [0, 1])
    steps = [ops.gated_delta_rule(*(each[at : at + 1] for each in arrays), states[1:], one) for at in range(35)]
    assert torch.equal(whole, torch.cat(steps))
    assert torch.equal(states[0], states[1])


@on(70)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_raw_gates_are_activated_even_where_they_saturate(device, dtype):
    q, k, v, _, _ = inputs(3, dtype=torch.bfloat16)
    a, b = torch.tensor([[[0.5, -1], [200, -200], [-8, 3]], [[0.25, 2], [200, -200], [-1, 0]]], dtype=dtype)
    logs, bias = torch.tensor([0.5, -2], dtype=dtype), torch.tensor([1, -1], dtype=torch.bfloat16)
    state = device.put(before := normal(1, 2, 32, 32))
    raw = {"A_log": device.put(logs), "dt_bias": device.put(bias)}
    out = ops.gated_delta_rule(*map(device.put, (q, k, v, a, b)), state, ints(device, [0, 3]), **raw)
    g = -logs.float().exp() * torch.nn.functional.softplus(a.float() + bias)
    assert_right(out, state[0], reference((q, k, v, g, b.float().sigmoid()), before[0]))


@on(61)
def test_a_speculative_step_starts_from_the_last_accepted_token_and_keeps_each_state(device):
    arrays, state = inputs(7), device.put(before := normal(7, 2, 32, 32))
    slots, accepted = [[1, 2, 3], [6, 0, 5], [0, 4, 4]], [2, 3, 1]  # vLLM pads with slot 0
    keywords = {"num_accepted_tokens": ints(device, accepted), "first_slot": 1}
    out = ops.gated_delta_rule(
        *map(device.put, arrays), state, ints(device, [0, 3, 5, 7]), ints(device, slots), **keywords
    )
    for first, end, initial, slot in (0, 1, 2, 1), (0, 2, 2, 2), (0, 3, 2, 3), (3, 4, 5, 6):
        assert_right(out[first:end], state[slot], reference([each[first:end] for each in arrays], before[initial]))
    assert torch.equal(state[[0, 4, 5]].cpu(), before[[0, 4, 5]])


@on(90)
def test_a_graph_replays_with_other_lengths_and_slots(device):
    arrays, state = inputs(4), device.put(before := normal(3, 2, 32, 32))
    placed, ends, slots = list(map(device.put, arrays)), ints(device, [0, 2, 4]), ints(device, [-1, -1])
    out = device.put(torch.zeros_like(arrays[2]))
    replay = device.capture(lambda: ops.gated_delta_rule(*placed, state, ends, slots, out=out))
    ends[1], slots[0] = 3, 2
    replay()
    assert_right(out[:3], state[2], reference([each[:3] for each in arrays], before[2]))
    assert torch.equal(state[:2].cpu(), before[:2])


def test_the_state_is_read_and_written_once(emulator):
    assert traffic.delta_rule(tokens=17) == 1


@on(80)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": (3, 1, 48), "k": (3, 1, 48)}, "q has heads of 48, which must be a multiple of 32 up to 256"),
        ({"v": (3, 2, 288)}, "v has heads of 288"),
        ({"q": (3, 3, 32), "k": (3, 3, 32)}, "v has 2 heads, which is not a multiple of the 3 of q"),
        ({"state": (1, 2, 32, 32)}, "state must be float32, not float16"),
        ({"A_log": (2,)}, "dt_bias is needed"),
        ({"cu_seqlens": [0, 1, 3]}, "state has 1 slots for 2 sequences"),
        ({"cu_seqlens": [0, 1, 3], "state_indices": [0]}, "state_indices covers 1 sequences, but cu_seqlens has 2"),
        ({"num_accepted_tokens": [1]}, "num_accepted_tokens needs state_indices with a slot for each token"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(device, changes, message):
    names = "q", "k", "v", "g", "beta", "state", "cu_seqlens"
    arguments = dict(zip(names, SAMPLES["gated_delta_rule"](device)[0], strict=True))
    for name, value in changes.items():
        arguments[name] = ints(device, value) if isinstance(value, list) else device.put(torch.ones(value).half())
    with pytest.raises(ArgumentError, match=f"gated_delta_rule: {message}"):
        ops.gated_delta_rule(**arguments)
