"""Plans hold no addresses, need no device, and agree with the kernels about their structs."""

import random
import weakref

import pytest
import torch
from support import ROOT
from support.devices import STANDIN, on
from support.launchers import only_in_c, python_launches
from support.numerics import assert_within_an_ulp, exact, normal
from support.samples import SAMPLES

import jitcache
from jitcache import ops, structs
from jitcache.compiler.gpus import MMA, DeviceCaps
from jitcache.ops import attention, delta_rule, experts, kv_cache, linear_layers, norm, rotary, weights
from jitcache.ops.framework.operator import Operator
from jitcache.ops.framework.plan import Gpu, Operand, Planner
from jitcache.runtime import buffers, fastpath
from jitcache.runtime.devices import state


def operand(position, dtype, *shape):
    like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
    return Operand(position, dtype, like.itemsize, shape, like.stride(), like.numel())


def test_a_plan_needs_no_device_and_follows_features_not_the_sm():
    q, k, out = (operand(position, "float16", 300, 8, 64) for position in (0, 1, 17))
    ends = operand(4, "int32", 2)
    arguments = (q, k, k, 300, ends, 300, ends, *[None] * 6, 0.125, 0.0, -1, 0, out, None)
    usual = DeviceCaps.of(89)
    launches = [
        ops.flash_attn_varlen_func.plan(Gpu(caps, 58, lambda launch: 1), *arguments).launches[0]
        for caps in (usual, usual._replace(features=usual.features - {MMA}))
    ]
    assert [each.kernel.source.call.params["BlockN"] for each in launches] == [64, 32]
    assert launches[0].config.grid == (40, 1, 1)
    assert state.host is None


@pytest.mark.parametrize(("multiprocessors", "splits"), [(132, 64), (58, 22), (4, 4)])
def test_a_decode_is_split_in_proportion_to_the_sms(multiprocessors, splits):
    q, out = operand(0, "float16", 1, 32, 128), operand(17, "float16", 1, 32, 128)
    k, ends = operand(1, "float16", 2048, 8, 128), operand(4, "int32", 2)
    arguments = (q, k, k, 1, ends, 2048, ends, *[None] * 6, 0.125, 0.0, -1, 0, out, None)
    plan = ops.flash_attn_varlen_func.plan(Gpu(DeviceCaps.of(90), multiprocessors, lambda launch: 8), *arguments)
    assert plan.launches[0].config.grid == (8, splits, 1)
    assert plan.workspaces == [splits * 32 * 128 * 4, splits * 32 * 2 * 4]


@pytest.mark.parametrize(
    ("multiprocessors", "blocks_per_sm", "splits"), [(132, 5, 10), (132, 16, 10), (66, 5, 5), (132, 2, 4), (4, 5, 1)]
)
def test_k_is_split_no_further_than_the_gpu_holds_blocks(multiprocessors, blocks_per_sm, splits):
    x, out = operand(0, "float16", 16, 5120), operand(7, "float16", 16, 4096)
    weight = operand(1, "int32", 4096, 640), operand(2, "float32", 4096, 40), None, 5120, 128
    gpu = Gpu(DeviceCaps.of(90), multiprocessors, lambda launch: blocks_per_sm)
    plan = ops.quantized_linear.plan(gpu, x, *weight, None, out)
    assert plan.launches[0].config.grid == (64, splits, 1)
    assert plan.workspaces == [splits * out.size * 4] * (splits > 1)


@on(89)
@pytest.mark.parametrize("name", ["flash_attn_varlen_func", "fused_experts", "quantized_linear"])
def test_both_launchers_give_each_call_new_workspaces_and_keep_none(device, name, monkeypatch):
    operator, (arguments, keywords), made = jitcache.get(name), SAMPLES[name](device), []

    def empty(*given):
        made.append(weakref.ref(workspace := allocate(*given)))
        return workspace

    allocate = buffers.empty
    monkeypatch.setattr(buffers, "empty", empty)
    expected, each_call = operator(*arguments, **keywords), len(made)
    with only_in_c():
        torch.testing.assert_close(operator(*arguments, **keywords), expected, rtol=0, atol=0)
    assert len(made) == 2 * each_call > 0
    assert all(each() is None for each in made)
    monkeypatch.setattr(fastpath, "available", False)
    fastpath.end_session()
    torch.testing.assert_close(operator(*arguments, **keywords), expected, rtol=0, atol=0)


@on(STANDIN)
def test_the_steps_of_a_decode_share_their_plans(device):
    q, k = (device.put(torch.zeros(tokens, 1, 64, dtype=torch.float16)) for tokens in (1, 400))
    ends, out = device.put(torch.tensor([0, 1], dtype=torch.int32)), torch.empty_like(q)
    ops.flash_attn_varlen_func(q, k, k, 1, ends, 321, ends, out=out)
    with only_in_c():
        for keys in range(322, 353):
            ops.flash_attn_varlen_func(q, k, k, 1, ends, keys, ends, out=out)


@on(89)
@pytest.mark.parametrize("start", [64, 3], ids=["aligned", "misaligned"])
def test_a_plan_that_passes_a_sub_view_is_replayed_rightly_on_fresh_buffers(device, start):
    def plan(planner: Planner, input: Operand, weight: Operand, out: Operand):
        part = input.view((input.shape[0], 64), input.strides, start)
        return norm._plan_rms(0.0, planner, part, weight, 1e-6, out)

    def norm_of_a_part(*arguments):
        operator.run(*arguments)

    operator, alive = Operator(norm_of_a_part, norm._rms_spec(0.0)._replace(plan=plan)), []
    for seed in range(5):
        x, weight, out = (device.put(normal(*shape, seed=seed)) for shape in ((3, 128), (64,), (3, 64)))
        operator(x, weight, out)
        assert_within_an_ulp(
            out, torch.nn.functional.rms_norm(exact(x)[:, start : start + 64], [64], exact(weight), 1e-6)
        )
        alive.append((x, weight, out))
    assert python_launches() == 1


@on(STANDIN)
def test_with_a_few_more_shapes_than_fit_only_the_oldest_plans_go(device):
    x, out, weight = (device.put(torch.zeros(shape)) for shape in ((4200, 8), (4200, 8), (8,)))
    for rows in [*range(1, 4201), *random.Random(0).choices(range(1, 4201), k=4000)]:
        ops.rmsnorm(x[:rows], weight, out=out[:rows])
    assert 0 < python_launches() - 4200 < 200


def leaves(kind, path=""):
    for name, annotation in kind.__annotations__.items():
        if hasattr(annotation, "__metadata__"):
            yield path + name, annotation
        else:
            yield from leaves(annotation, f"{path}{name}.")


def numbered(kind, numbers):
    fields = kind.__annotations__.values()
    return kind(*(next(numbers) if hasattr(each, "__metadata__") else numbered(each, numbers) for each in fields))


@on(89)
@pytest.mark.parametrize(
    ("kind", "source"),
    [
        (attention.AttentionLayout, "include/attention_layout.cuh"),
        (delta_rule.DeltaRuleLayout, "gated_delta_rule.cu"),
        (experts.GemmLayout, "grouped_gemm.cu"),
        (experts.Routing, "include/routing.cuh"),
        (linear_layers.LinearLayout, "quantized_linear.cu"),
        (weights.RepackLayout, "repack_weight.cu"),
        (kv_cache.CacheLayout, "reshape_and_cache.cu"),
        (rotary.RotaryLayout, "rotary_embedding.cu"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_each_field_of_a_struct_reaches_the_kernel_under_its_own_name(device, kind, source):
    names = [name for name, _ in leaves(kind)]
    reads = "".join(f"out[{index}] = given.{name};" for index, name in enumerate(names))
    text = f'#include "{source}"\n__global__ void k(double* out, jitcache::{kind.__name__} given) {{ {reads} }}'
    out, expected = device.put(torch.zeros(len(names), dtype=torch.float64)), range(-5, len(names) - 5)
    kernel = jitcache.from_source(text, include_dirs=ROOT / "kernels_src")
    kernel[1, 1](out, structs.pack(numbered(kind, iter(expected))))
    assert out.tolist() == list(expected)
