import firlib
import pytest
import torch
import torch.nn.functional as F


def reference(x, taps):
    windows = F.pad(x.double(), (firlib.TAPS - 1, 0)).unfold(-1, firlib.TAPS, 1)
    return (windows @ taps.double().flip(0)).to(x.dtype)


def sample(device, shape=(3, 500), dtype=torch.float32):
    torch.manual_seed(0)
    x, taps = torch.randn(shape, dtype=dtype, device=device), torch.randn(firlib.TAPS, device=device)
    return x.requires_grad_(), taps.requires_grad_()


def assert_matches_reference(function, x, taps):
    y, expected, grad = function(x, taps), reference(x, taps), torch.randn_like(x)
    torch.testing.assert_close(y, expected)
    gradients = [torch.autograd.grad(each, (x, taps), grad) for each in (y, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(3, 500), (5,)], ids=str)
def test_values_and_gradients(device, shape, dtype):
    assert_matches_reference(firlib.fir, *sample(device, shape, dtype))


def test_a_strided_input(device):
    x, taps = sample(device)
    assert_matches_reference(firlib.fir, x.T, taps)


def test_an_empty_batch(device):
    assert firlib.fir(*sample(device, (0, 500))).shape == (0, 500)


def test_it_compiles_into_one_graph(device):
    # aot_eager traces both passes as the default backend does, and needs no C++ compiler for CPU tensors.
    assert_matches_reference(torch.compile(firlib.fir, fullgraph=True, backend="aot_eager"), *sample(device))


def test_the_op_keeps_torchs_rules(device):
    torch.library.opcheck(torch.ops.firlib.filter, (*sample(device), False))
