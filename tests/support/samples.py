"""The operators' samples, on torch tensors."""

import functools

import torch

from jitcache.aot.tune.cases import TensorFactory
from jitcache.ops.registry import BUILTINS


class BlankFactory(TensorFactory):
    """Pages are never touched, so real sizes cost nothing. Rows of floats start `offset` elements late."""

    def __init__(self, dtype, offset=0):
        super().__init__(dtype=dtype)
        self.offset = offset

    def normal(self, *shape, dtype=None, scale=1):
        return torch.empty(*shape[:-1], shape[-1] + self.offset, dtype=self.named(dtype))[..., self.offset :]

    def words(self, *shape):
        return torch.empty(shape, dtype=torch.int32)


def _smallest_call(builtin, device):
    sample = builtin.sample(TensorFactory(device.put), *builtin.small[0])
    return list(sample.arguments), dict(sample.keywords)


# For each operator, from a device to the arguments and keywords of one small call.
SAMPLES = {name: functools.partial(_smallest_call, builtin) for name, builtin in BUILTINS.items()}


def ints(device, values):
    return device.put(torch.as_tensor(values, dtype=torch.int32))
