import pytest
import torch
from support import models
from support.devices import SMS, on
from support.numerics import FLOATS, assert_within_an_ulp, exact

import jitcache


@pytest.fixture(scope="module")
def norms():
    return models.norms()


@on(*SMS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_rmsnorm_on_the_hidden_states_of_smollm2(device, norms, dtype):
    assert len(norms) == 61
    assert max(hidden.abs().max() for hidden, _, _ in norms) > 1000  # its square overflows float16
    for hidden, weight, eps in norms:
        x, w = device.put(hidden.to(dtype)), device.put(weight.to(dtype))
        expected = torch.nn.functional.rms_norm(exact(x), w.shape, exact(w), eps)
        assert_within_an_ulp(jitcache.get("rmsnorm")(x, w, eps), expected)
