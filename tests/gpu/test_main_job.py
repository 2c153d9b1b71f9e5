"""A real model's norms, on cuda:0, the way that a server runs them."""

import pytest
import torch
from support import models, spy
from support.devices import on
from support.launchers import only_in_c
from support.numerics import FLOATS, assert_within_an_ulp, exact

import jitcache


@on()
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rmsnorm_on_smollm2_through_c_on_a_side_stream_and_in_a_graph(device, dtype):
    rmsnorm = jitcache.get("rmsnorm")
    norms = [(x.to("cuda:0", dtype), weight.to("cuda:0", dtype), eps) for x, weight, eps in models.norms()]
    assert len(norms) == 61

    def assert_right(results):
        for y, (x, weight, eps) in zip(results, norms, strict=True):
            assert y.device == torch.device("cuda:0")
            assert_within_an_ulp(y, torch.nn.functional.rms_norm(exact(x), weight.shape, exact(weight), eps))

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with spy.launches() as launched:
        rmsnorm(*norms[0])
        side.wait_stream(torch.cuda.current_stream())
        with only_in_c(), torch.cuda.stream(side):
            results = [rmsnorm(*each) for each in norms]
    side.synchronize()
    assert [each.stream for each in launched] == [0] + [side.cuda_stream] * 61
    assert_right(results)

    rmsnorm(*norms[0])
    with only_in_c(), torch.cuda.graph(graph):
        results = [rmsnorm(*each) for each in norms]
    for x, _, _ in norms:
        x.copy_(x.flip(1))
    graph.replay()
    assert_right(results)
