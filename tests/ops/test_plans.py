"""Plans hold no addresses, need no device, and agree with the kernels about their structs."""

import random

import pytest
import torch
from support import ROOT
from support.devices import STANDIN, on
from support.launchers import python_launches
from support.numerics import assert_within_an_ulp, exact, normal

import jitcache
from jitcache import ops, structs
from jitcache.compiler.gpus import MMA, DeviceCaps
from jitcache.ops import attention, experts, kv_cache, linear, norm, rotary, weights
from jitcache.ops.framework.operator import Operator
from jitcache.ops.framework.plan import Operand, Planner
from jitcache.runtime.devices import state


def operand(position, dtype, *shape):
    like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
    return Operand(position, dtype, like.itemsize, shape, like.stride(), like.numel())


def test_a_plan_needs_no_device_and_follows_features_not_the_sm():
    q, k, out = (operand(position, "float16", 300, 8, 64) for position in (0, 1, 13))
    ends = operand(4, "int32", 2)
    arguments = (q, k, k, 300, ends, ends, None, None, None, 0.125, 0.0, -1, 0, out, None, None, None)
    usual = DeviceCaps.of(89)
    plans = [
        ops.flash_attn_varlen_func.plan(caps, *arguments)
        for caps in (usual, usual._replace(features=usual.features - {MMA}))
    ]
    assert [each.launches[0].variant.label for each in plans] == ["tensor cores, 64 x 64", "tensor cores, 64 x 32"]
    assert plans[0].launches[0].config.grid == (40, 1, 1)
    assert plans[0].settings == {"dtype": "float16", "head_size": 64}
    assert state.host is None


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
        (experts.GemmLayout, "grouped_gemm.cu"),
        (experts.Routing, "include/routing.cuh"),
        (linear.LinearLayout, "quantized_linear.cu"),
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
