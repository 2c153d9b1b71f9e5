import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import SMS, on
from support.numerics import FLOATS, assert_within_an_ulp, exact, normal

import jitcache
from jitcache import ArgumentError
from jitcache.compiler import choice, discovery

rmsnorm = jitcache.get("rmsnorm")
WIDTHS = (111, 500, 1024, 3072, 3584, 4096, 8192, 16384)


def reference(x, weight, eps=1e-6):
    x = exact(x)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * exact(weight)


@on(*SMS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_it_is_within_an_ulp(device, dtype):
    for rows, width in [(19, width) for width in (1, 7, 8, 64, 264, *WIDTHS)] + [
        (1, 8191),
        (989, 128),
        (2, 40_000),
        (2, 9001),
    ]:
        x, weight = device.put(normal(rows, width, dtype=dtype)), device.put(normal(width, dtype=dtype, seed=1))
        assert_within_an_ulp(rmsnorm(x, weight), reference(x, weight))


@on(61, 90)
@settings(max_examples=60)
@given(st.data())
def test_any_strides_and_alignment_give_the_same_and_nothing_else_is_written(device, data):
    dtype = data.draw(st.sampled_from(FLOATS))
    shape = [*data.draw(st.lists(st.integers(1, 4), max_size=4)), data.draw(st.sampled_from([1, 5, 8, 40, 136, 520]))]

    def view(shape, seed):
        """A slice of a larger array, with its leading dimensions in any order."""
        order = [*data.draw(st.permutations(range(len(shape) - 1))), len(shape) - 1]
        margins = [data.draw(st.sampled_from([0, 0, 1, 8] if axis == order[-1] else [0, 1])) for axis in order]
        whole = device.put(normal(*[shape[a] + m for a, m in zip(order, margins, strict=True)], dtype=dtype, seed=seed))
        return whole, whole[tuple(slice(m, None) for m in margins)].permute(*np.argsort(order).tolist())

    (_, x), (_, weight), (whole, out) = view(shape, 0), view(shape[-1:], 1), view(shape, 2)
    before, old, eps = whole.clone(), out.clone(), data.draw(st.sampled_from([1e-6, 0.5]))
    assert rmsnorm(x, weight, eps, out=out) is out
    assert_within_an_ulp(out, reference(x, weight, eps))
    out.copy_(old)
    assert torch.equal(whole, before)


@on(80)
def test_it_works_in_place_on_the_heads_of_a_fused_qkv(device):
    qkv, weight = device.put(normal(5, 12, 64, dtype=torch.bfloat16)), device.put(normal(64, dtype=torch.bfloat16))
    expected, rest = reference(qkv[:, :8], weight), qkv[:, 8:].clone()
    rmsnorm(qkv[:, :8], weight, out=qkv[:, :8])
    assert_within_an_ulp(qkv[:, :8], expected)
    assert torch.equal(qkv[:, 8:], rest)
    rmsnorm(qkv[:, 8:10], weight, out=qkv[:, 10:])
    assert_within_an_ulp(qkv[:, 10:], reference(rest[:, :2], weight))


@on(61, 90)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_spoils_its_own_row_only_and_zeros_stay_zero(device, dtype):
    x = torch.ones(3, 16, dtype=dtype)
    x[0, 3], x[1] = torch.nan, 0
    y = rmsnorm(device.put(x), device.put(x[2])).cpu()
    assert y[0].isnan().all()
    torch.testing.assert_close(y[1:], x[1:])


def test_offsets_past_32_bits_are_right(emulator):
    whole = np.zeros((2, 2**31 + 64), np.float16)  # pages that are never touched take no memory
    x = whole[:, :64]
    x[:] = [[2], [-4]]
    rmsnorm(x, np.ones(64, np.float16), out=x)
    assert x.tolist() == [[1] * 64, [-1] * 64]


@on(80)
def test_no_rows_means_no_compile_and_no_launch(device):
    assert rmsnorm(device.put(torch.ones(0, 4, 8)), device.put(torch.ones(8))).shape == (0, 4, 8)
    assert jitcache.stats()["loads"] == 0


@on(90)
def test_it_can_be_captured_and_replayed(device):
    x, weight, out = device.put(normal(3, 64)), device.put(normal(64)), device.put(torch.zeros(3, 64))
    replay = device.capture(lambda: rmsnorm(x, weight, out=out))
    assert not out.any()
    x.copy_(normal(3, 64, seed=5))
    replay()
    assert_within_an_ulp(out, reference(x, weight))


@on(80)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: rmsnorm(x.view(torch.int32), w), "input must be float16 or bfloat16 or float32, not int32"),
        (lambda x, w: rmsnorm([1.0], w), "input must be a torch tensor"),
        (lambda x, w: rmsnorm(x[0, 0], w), "input must have at least one dimension"),
        (lambda x, w: rmsnorm(x.T, w), "input must be contiguous in its last dimension"),
        (lambda x, w: rmsnorm(x, w.view(torch.float16)[:8]), "weight must be float32, not float16"),
        (lambda x, w: rmsnorm(x, w[:4]), r"weight must have the shape \(8\), not \(4,\)"),
        (lambda x, w: rmsnorm(x, None), "weight must be a torch tensor"),
        (lambda x, w: rmsnorm(x, torch.ones(8)), "weight is in host memory"),
        (lambda x, w: rmsnorm(x, w, out=x[:4]), "out must have the shape"),
        (lambda x, w: rmsnorm(x, w, out=x[:1].expand(8, 8)), "out is written, but its elements overlap"),
        (lambda x, w: rmsnorm(x[:4], w, out=x[1:5]), "out overlaps input"),
        (lambda x, w: rmsnorm(x, x[0], out=x), "out overlaps weight"),
        (lambda x, w: rmsnorm(x, w, eps=-1), "eps cannot be -1"),
        (lambda x, w: rmsnorm(x, w, x), "eps must be a number"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(device, call, message):
    with pytest.raises(ArgumentError, match=f"rmsnorm: {message}"):
        call(device.put(torch.ones(8, 8)), device.put(torch.ones(8)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_activation_byte_moves_once(emulator, lasting_cache, dtype):
    for width in (3, 64, 111, 500, 4096, 8191, 8192):
        x, weight = normal(5, width, dtype=dtype), normal(width, dtype=dtype)
        with emulator.profiling() as launches:
            out = rmsnorm(x, weight)
        (launch,) = launches
        assert launch.moved(x.data_ptr()) == launch.moved(out.data_ptr()) == x.nbytes
        assert set(launch.widths) == {16 if width * x.itemsize % 16 == 0 else x.itemsize}
        assert launch.bank_conflicts == 0


@pytest.mark.parametrize("major", [0, 1], ids=["nvrtc12", "nvrtc13"])
def test_it_compiles_for_every_sm_from_60(major):
    toolchain = discovery.survey().toolchains[major]
    jitcache.configure(nvrtc=toolchain.library)
    sms = sorted(sm for sm in choice.known_sms(toolchain) if sm >= 60)
    artifacts = jitcache.warmup("rmsnorm", arch=sms)
    assert [each.target.sm for each in artifacts if each.cubin] == [sm for sm in sms for _ in range(6)]
