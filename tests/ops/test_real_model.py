import pytest
import torch
from support import models
from support.devices import SMS, on
from support.numerics import FLOATS, assert_within_an_ulp, exact

import jitcache


@pytest.fixture(scope="module")
def norms():
    """The input, weight and eps of each of the model's norms, on a real prompt."""
    model, tokenizer = models.load()
    seen = []
    for module in model.modules():
        if type(module).__name__ == "LlamaRMSNorm":
            module.register_forward_pre_hook(lambda m, x: seen.append((x[0], m.weight.detach(), m.variance_epsilon)))
    with torch.no_grad():
        model(**tokenizer("No kernel image is available for execution on the device.", return_tensors="pt"))
    return seen


@on(*SMS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_rmsnorm_on_the_hidden_states_of_smollm2(device, norms, dtype):
    assert len(norms) == 61
    assert max(hidden.abs().max() for hidden, _, _ in norms) > 1000  # its square overflows float16
    for hidden, weight, eps in norms:
        x, w = device.put(hidden.to(dtype)), device.put(weight.to(dtype))
        expected = torch.nn.functional.rms_norm(exact(x), w.shape, exact(w), eps)
        assert_within_an_ulp(jitcache.get("rmsnorm")(x, w, eps), expected)
