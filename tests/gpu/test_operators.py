"""Each operator gives what a plain call with tensors does, however else it is run."""

import cupy
import pytest
import torch
from support import spy
from support.devices import on
from support.launchers import only_in_c
from support.numerics import normal
from support.samples import SAMPLES
from torch.utils._pytree import tree_leaves, tree_map_only

import jitcache

each_operator = pytest.mark.parametrize("name", jitcache.ops.__all__)


def call(name, arguments, keywords):
    """Its results, and its arguments, which it may have written."""
    results = getattr(jitcache.ops, name)(*arguments, **keywords)
    return [each for each in tree_leaves((results, arguments)) if hasattr(each, "shape")]


def in_cupy(sample):
    return tree_map_only(torch.Tensor, cupy.asarray, sample)


def assert_same(actual, expected):
    torch.cuda.synchronize()
    tensors = [torch.as_tensor(each, device="cuda") for each in actual]
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


@on()
@each_operator
def test_with_cupy_arrays(device, name):
    expected = call(name, *SAMPLES[name](device))
    call(name, *in_cupy(SAMPLES[name](device)))
    with only_in_c():
        actual = call(name, *in_cupy(SAMPLES[name](device)))
    assert {type(each) for each in actual} == {cupy.ndarray}
    assert_same(actual, expected)


@on()
@each_operator
def test_on_a_side_stream(device, name):
    with spy.launches() as launched:
        expected, sample = call(name, *SAMPLES[name](device)), SAMPLES[name](device)
        launched.clear()
        torch.cuda.synchronize()
        with only_in_c(), torch.cuda.Stream() as side:
            actual = call(name, *sample)
    assert {each.stream for each in launched} == {side.cuda_stream}
    assert_same(actual, expected)


@on()
@each_operator
def test_under_reduce_overhead(device, name):
    def step(arguments, keywords):
        """Inductor gives up on graphs if an input is written, so it gets copies to write."""
        return call(name, [each.clone() if torch.is_tensor(each) else each for each in arguments], keywords)

    torch.compiler.reset()
    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for turn in range(4):  # a warm-up, a capture, and replays
        sample = SAMPLES[name](device)
        next(each for each in sample[0] if each.is_floating_point()).add_(turn)
        expected = step(*sample)
        torch.compiler.cudagraph_mark_step_begin()
        with spy.launches() as launched:
            assert_same(compiled(*sample), expected)
    assert launched == []  # so it was the graph that ran them


@on()
@pytest.mark.parametrize("name", ["flash_attn_varlen_func", "fused_experts", "quantized_linear"])
def test_a_cupy_graphs_workspace_is_not_given_to_the_next_array(device, name):
    expected, sample = call(name, *SAMPLES[name](device)), in_cupy(SAMPLES[name](device))
    torch.cuda.synchronize()
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        actual = call(name, *sample)
        graph = stream.end_capture()
        later = [cupy.zeros(size, "u1") for size in (512, 1024, 4096) * 4]
        graph.launch()
        stream.synchronize()
        assert not any(each.get().any() for each in later)
    assert_same(actual, expected)


@on()
def test_a_result_that_c_allocates_is_dense_and_its_own(device):
    x, weight = device.put(normal(6, 5, 64)), device.put(normal(64))
    for view in (x, x[:, 1:], x.transpose(0, 1)):
        first = jitcache.ops.rmsnorm(view, weight)
        with only_in_c():
            second, third = (jitcache.ops.rmsnorm(view, weight) for _ in range(2))
        assert second.is_contiguous()
        assert second.data_ptr() != third.data_ptr()
        assert_same([second, third], [first, first])
