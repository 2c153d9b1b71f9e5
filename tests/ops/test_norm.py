import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, references
from support.devices import SMS, on
from support.numerics import FLOATS, assert_close, assert_within_an_ulp, exact, normal
from support.views import Views, leading_shapes

import jitcache
from jitcache import ArgumentError
from jitcache.compiler import choice, discovery

rmsnorm = jitcache.get("rmsnorm")
WIDTHS = (111, 500, 1024, 3072, 3584, 4096, 8192, 16384)


def reference(x, weight, eps=1e-6):
    return references.rms(exact(x), eps) * exact(weight)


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


ANY_WIDTH = st.sampled_from([1, 5, 8, 40, 136, 520, 4104])
EPS = st.sampled_from([1e-6, 0.5])


@on(*SMS)
@pytest.mark.parametrize(("name", "shift"), [("rmsnorm", 0), ("gemma_rmsnorm", 1)])
@settings(max_examples=25)
@given(st.data(), st.sampled_from(FLOATS), leading_shapes(), ANY_WIDTH, EPS, st.booleans())
def test_any_strides_and_alignment_give_the_same_and_nothing_else_is_written(
    device, name, shift, data, dtype, rows, width, eps, float32_weight
):
    view, own = Views(device, data, dtype), torch.float32 if float32_weight else dtype
    x, weight, out = view(*rows, width), view(width, dtype=own), view(*rows, width)
    assert jitcache.get(name)(x, weight, eps, out=out) is out
    assert_within_an_ulp(out, reference(x, shift + exact(weight), eps))
    view.assert_only_written(out)


@on(*SMS)
@pytest.mark.parametrize(("name", "shift"), [("fused_add_rmsnorm", 0), ("gemma_fused_add_rmsnorm", 1)])
@settings(max_examples=25)
@given(
    st.data(), st.sampled_from(FLOATS), leading_shapes(), ANY_WIDTH | st.sampled_from([9001, 16392]), EPS, st.booleans()
)
def test_the_fused_forms_write_the_sum_and_the_norm_of_the_unrounded_sum(
    device, name, shift, data, dtype, rows, width, eps, float32_weight
):
    view, own = Views(device, data, dtype), torch.float32 if float32_weight else dtype
    x, residual, weight = view(*rows, width), view(*rows, width), view(width, dtype=own)
    total = exact(x) + exact(residual)
    assert jitcache.get(name)(x, residual, weight, eps) is None
    assert torch.equal(residual.cpu(), total.to(dtype))
    assert_within_an_ulp(x, reference(total, shift + exact(weight), eps))
    view.assert_only_written(x, residual)


@on(*SMS)
@settings(max_examples=30)
@given(st.data(), st.sampled_from(FLOATS), leading_shapes(), ANY_WIDTH, EPS, st.booleans(), st.booleans())
def test_layernorm(device, data, dtype, rows, width, eps, has_bias, float32_weight):
    view, own = Views(device, data, dtype), torch.float32 if float32_weight else dtype
    x, weight, out = view(*rows, width), view(width, dtype=own), view(*rows, width)
    bias = view(width, dtype=own) if has_bias else None
    jitcache.ops.layernorm(x, weight, bias, eps, out)
    assert_close(
        out, torch.nn.functional.layer_norm(exact(x), [width], exact(weight), exact(bias) if has_bias else None, eps)
    )
    view.assert_only_written(out)


@on(61, 89)
@pytest.mark.parametrize("family", ["", "gemma_"])
@pytest.mark.parametrize("width", [64, 111])
def test_without_a_weight_nothing_is_scaled(device, family, width):
    x, residual = (device.put(normal(3, width, dtype=torch.float16, seed=seed)) for seed in range(2))
    for _ in range(2):  # the second call is replayed from C
        assert_within_an_ulp(jitcache.get(f"{family}rmsnorm")(x, None), references.rms(exact(x)))
    total = exact(x) + exact(residual)
    jitcache.get(f"{family}fused_add_rmsnorm")(x, residual, None)
    assert_within_an_ulp(x, references.rms(total))


def test_a_float32_weight_is_warmed_when_asked_for_and_when_recorded(emulator, tmp_path):
    x, weight = normal(2, 64, dtype=torch.bfloat16), normal(64)
    assert len(jitcache.warmup("rmsnorm", dtype=x.dtype)) == 2
    assert len(jitcache.warmup("rmsnorm", dtype=x.dtype, float32_weight=True, arch=90)) == 4
    jitcache.configure(on_miss="error", record=tmp_path / "manifest.toml")
    rmsnorm(x, x[0])
    assert "float32_weight = false" in (tmp_path / "manifest.toml").read_text()
    with pytest.raises(jitcache.NotWarmedError):
        rmsnorm(x, weight)
    cli("warmup", "--manifest", tmp_path / "manifest.toml", "--arch", "sm_89")
    assert_within_an_ulp(rmsnorm(x, weight), reference(x, weight))


@on(80)
def test_layernorm_is_not_upset_by_a_large_mean(device):
    x = device.put(1000 + normal(3, 512))
    assert_close(
        jitcache.ops.layernorm(x, device.put(torch.ones(512))),
        torch.nn.functional.layer_norm(exact(x), [512]),
        atol=1e-3,
        rtol=0,
    )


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
        (lambda x, w: rmsnorm(x.view(torch.int32), None), "input must be float16"),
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
    toolchain = discovery.discover().toolchains[major]
    jitcache.configure(nvrtc=toolchain.library)
    sms = sorted(sm for sm in choice.known_sms(toolchain) if sm >= 60)
    artifacts = jitcache.warmup("rmsnorm", arch=sms)
    assert [each.target.sm for each in artifacts if each.cubin] == [sm for sm in sms for _ in range(6)]
