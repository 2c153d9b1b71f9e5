import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, references
from support.devices import on
from support.launchers import only_in_c
from support.numerics import HALVES, normal

import jitcache
from jitcache import ArgumentError

fused_experts = jitcache.get("fused_experts")
FP8 = torch.float8_e4m3fn
SMS = (61, 70, 75, 80, 89, 90, 120)


def layer(tokens, experts, width, middle, top_k=2, dtype=torch.bfloat16, scales="expert", seed=0):
    """The arguments and keywords of a call, on the host. `scales` is None for 16-bit weights."""
    weights, keywords = [], {}
    for number, (count, depth) in enumerate([(2 * middle, width), (width, middle)], 1):
        values = normal(experts, count, depth, seed=number)
        weights.append(values.to(FP8) if scales else (values * depth**-0.5).to(dtype))
        if scales:
            shape = {
                "expert": (),
                "channel": (count,),
                "column": (count, 1),
                "block": (-(-count // 128), -(-depth // 128)),
            }[scales]
            keywords[f"w{number}_scale"] = (normal(experts, *shape, seed=number + 2).abs() + 0.2) * depth**-0.5
    if scales == "block":
        keywords["block_shape"] = [128, 128]
    shares, ids = normal(tokens, experts, seed=seed + 5).softmax(-1).topk(top_k)
    return [normal(tokens, width, dtype=dtype, seed=seed), *weights, shares, ids], keywords


def placed(device, arguments, keywords):
    return list(map(device.put, arguments)), {
        k: device.put(v) if torch.is_tensor(v) else v for k, v in keywords.items()
    }


def assert_right(device, out, arguments, keywords):
    """Only FP8 tensor cores round their input to FP8. They take rows of whole vectors, and more than one token."""
    rounded = [device.sm in (89, 120) and len(out) > 1 and each.shape[2] % 16 == 0 for each in arguments[1:3]]
    expected = functools.partial(references.experts, *arguments, **keywords, fp8_inputs=rounded)
    assert references.relative_error(out.cpu(), expected()) < 0.005
    # Rounding between the products moves some values by a whole step of e4m3, and few tokens cannot average that out.
    assert references.relative_error(out.cpu(), expected(round_middle=False)) < (0.025 if len(out) > 3 else 2**-3)


def check(device, arguments, keywords):
    there, options = placed(device, arguments, keywords)
    assert_right(device, out := fused_experts(*there, **options), arguments, keywords)
    return out


@on(*SMS)
@settings(max_examples=10)
@given(
    st.data(),
    st.sampled_from(HALVES),
    st.sampled_from([None, "expert", "channel", "column", "block"]),
    st.sampled_from([1, 7, 45]),
    st.sampled_from([(64, 32), (144, 80), (75, 41), (272, 144)]),
)
def test_any_sizes_scales_and_options(device, data, dtype, scales, tokens, sizes):
    arguments, keywords = layer(tokens, 3, *sizes, data.draw(st.integers(1, 3)), dtype, scales)
    keywords["gate_first"] = data.draw(st.booleans())
    if data.draw(st.booleans()):
        arguments[3:] = arguments[3].to(dtype), arguments[4].int()
    if data.draw(st.booleans()):
        keywords["expert_map"] = torch.tensor([2, -1, 0], dtype=torch.int32)
    for name in data.draw(st.sets(st.sampled_from(["a1_scale", "a2_scale"]))) if scales else ():
        keywords[name] = torch.tensor(0.004)  # small enough that some values saturate
    check(device, arguments, keywords)


@on(*SMS)
@pytest.mark.parametrize("scales", [None, "block"])
def test_all_tokens_on_one_expert_and_the_others_empty(device, scales):
    arguments, keywords = layer(150, 4, 48, 32, top_k=1, scales=scales)
    arguments[4].fill_(2)
    check(device, arguments, keywords)


@on(*SMS)
@pytest.mark.parametrize("scales", [None, "block"])
def test_every_tile(device, scales):
    for tokens in (1, 3, 12, 30, 200):
        check(device, *layer(tokens, 2, 144, 16, top_k=1, dtype=torch.float16, scales=scales))


@on(61, 70, 75, 80)
@pytest.mark.parametrize("tokens", [1, 12])
def test_without_fp8_tensor_cores_the_inputs_keep_their_precision_and_range(device, tokens):
    """With this input scale, rounding to FP8 would saturate nearly every value."""
    arguments, keywords = layer(tokens, 2, 64, 32)
    arguments[0] *= 1e5  # past float16's range
    check(device, arguments, keywords | {"a1_scale": torch.tensor(0.01)})


@on(80)
def test_more_experts_than_a_warp_has_lanes(device):
    check(device, *layer(9, 70, 32, 16, top_k=3, scales=None))


@on(89)
def test_fp8_sums_over_a_long_k_keep_their_precision(device):
    """Ada's FP8 tensor cores truncate their accumulator, so this fails unless the sums are promoted."""
    check(device, *layer(8, 1, 4096, 16, top_k=1))


@on(61, 75, 80, 89)
def test_a_nan_among_fp8_weights_reaches_its_own_column_alone(device):
    for tokens in (1, 12):
        arguments, keywords = layer(tokens, 1, 32, 16, top_k=1)
        arguments[2].view(torch.uint8)[0, 5, 3] = 0xFF
        there, options = placed(device, arguments, keywords)
        assert fused_experts(*there, **options).isnan().sum(0).tolist() == [tokens * (n == 5) for n in range(32)]


@on(89)
def test_no_tokens_no_local_experts_and_a_token_of_zeros(device):
    arguments, keywords = layer(3, 2, 32, 16)
    arguments[0][1] = 0
    assert not check(device, arguments, keywords)[1].any()
    assert not check(device, arguments, keywords | {"expert_map": torch.tensor([-1, -1]).int()}).any()
    there, options = placed(device, *layer(0, 2, 32, 16))
    assert fused_experts(*there, **options).shape == (0, 32)


@on(89)
def test_an_id_that_names_no_expert_adds_nothing(device):
    arguments, keywords = layer(3, 2, 32, 16)
    arguments[4] = torch.tensor([[0, 2], [-1, 1], [99, -5]])
    assert not check(device, arguments, keywords)[2].any()
    arguments[4][2] = torch.tensor([2**32, 1 - 2**32])  # their low words do name experts
    assert not check(device, arguments, keywords)[2].any()


@on(89)
def test_the_plan_with_the_most_workspaces_is_still_replayed_from_c(device):
    there, options = placed(device, *layer(3, 2, 32, 16))
    expected = fused_experts(*there, **options)
    with only_in_c():
        assert torch.equal(fused_experts(*there, **options), expected)


@on(61, 90)
def test_a_graph_is_replayed_with_other_routing(device):
    arguments, keywords = layer(20, 4, 64, 32)
    there, options = placed(device, arguments, keywords)
    out = fused_experts(*there, **options)
    replay = device.capture(lambda: fused_experts(*there, **options, out=out))
    arguments[3:] = layer(20, 4, 64, 32, seed=9)[0][3:]
    arguments[4][:19, 0] = 3
    there[3].copy_(arguments[3]), there[4].copy_(arguments[4])
    replay()
    assert_right(device, out, arguments, keywords)


def test_the_result_does_not_depend_on_the_order_of_blocks(emulator, lasting_cache):
    arguments, keywords = layer(70, 4, 64, 48, top_k=3)
    results = []
    for emulator.seed in range(3):
        results.append(fused_experts(*arguments, **keywords))
    assert all(torch.equal(results[0], each) for each in results)


@on(61, 89)
def test_it_matches_transformers_mixtral_block(device):
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    block = (
        MixtralSparseMoeBlock(
            MixtralConfig(hidden_size=64, intermediate_size=96, num_local_experts=4, experts_implementation="eager")
        )
        .eval()
        .requires_grad_(False)
    )
    for seed, parameter in enumerate(block.parameters()):
        parameter.copy_((normal(*parameter.shape, seed=seed) / 8).half())
    x = normal(1, 9, 64, dtype=torch.float16)
    _, shares, ids = block.gate(x[0].float())
    weights = (block.experts.gate_up_proj.half(), block.experts.down_proj.half())
    out = fused_experts(*map(device.put, (x[0], *weights, shares, ids)))
    assert references.relative_error(out.cpu(), block(x.float())[0].double()) < 0.002


@on(61, 80, 89)
def test_e4m3_conversions_agree_with_cuda_fp8_h_on_every_bfloat16(device):
    """On sm_89 both sides use the instruction. Torch's conversion ties them to the software of the earlier SMs."""
    text = """
        #include <cuda_fp8.h>
        #include "include/fp8.cuh"
        __global__ void k(unsigned char* ours, unsigned char* theirs, float* back) {
          const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
          const float x = __uint_as_float(i << 16);
          ours[i] = jitcache::from_float<jitcache::e4m3>(x).bits;
          theirs[i] = __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3);
          if (i >= 256) return;
          back[i] = jitcache::to_float(jitcache::e4m3{(unsigned char)i});
          back[256 + i] = jitcache::to_float(jitcache::f16{(unsigned short)(jitcache::widen<jitcache::f16>(i << 8 | 0x7f, false) >> 16)});
        }"""
    ours, theirs = (device.put(torch.zeros(65536, dtype=torch.uint8)) for _ in range(2))
    back = device.put(torch.zeros(2, 256))
    jitcache.from_source(text, include_dirs=[ROOT / "kernels_src"])[256, 256](ours, theirs, back)
    values = torch.arange(65536).short().view(torch.bfloat16).float()
    by_torch = values.clamp(-448, 448).to(FP8).view(torch.uint8).masked_fill(values.isnan(), 0x7F)
    assert torch.equal(ours, theirs)
    assert torch.equal(theirs.cpu(), by_torch)
    torch.testing.assert_close(
        back.cpu(), torch.arange(256).byte().view(FP8).float().expand(2, -1), atol=0, rtol=0, equal_nan=True
    )


@on(89)
@pytest.mark.parametrize(
    ("scales", "change", "message"),
    [
        ("expert", {"w1_scale": None}, "w1_scale is needed for this call"),
        ("expert", {"w2_scale": torch.ones(3)}, r"w2_scale must be \(2,\) or \(2, 32\)"),
        ("expert", {"block_shape": [128, 128]}, "w1_scale must have the shape"),
        ("block", {"block_shape": [64, 64]}, r"block_shape must be \[128, 128\]"),
        ("expert", {"a1_scale": torch.ones(2)}, "a1_scale must be an array of one element"),
        (None, {"w1_scale": torch.ones(2)}, "w1_scale goes with float8_e4m3fn weights"),
        (None, {"expert_map": torch.zeros(2).long()}, "expert_map must be int32"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(device, scales, change, message):
    arguments, keywords = layer(3, 2, 32, 16, scales=scales)
    there, options = placed(device, arguments, keywords | change)
    with pytest.raises(ArgumentError, match=message):
        fused_experts(*there, **options)
