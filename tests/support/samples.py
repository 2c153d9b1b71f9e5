"""The operators' samples, on torch tensors."""

import functools

import torch

from jitcache.ops.registry import BUILTINS


class TensorFactory:
    """`put` takes a tensor that was made on `place` to the device under test."""

    xp = torch
    multiplies_fp8 = False

    def __init__(self, put=lambda tensor: tensor, place="cpu", dtype=torch.float16):
        self.put, self.place, self.dtype = put, place, dtype
        self.random = torch.Generator(place).manual_seed(0)

    def named(self, dtype):
        return getattr(torch, dtype) if dtype else self.dtype

    def normal(self, *shape, dtype=None, scale=1):
        return self.put((torch.randn(shape, generator=self.random, device=self.place) * scale).to(self.named(dtype)))

    def words(self, *shape):
        return self.put(torch.randint(1 << 32, shape, generator=self.random, device=self.place).int())

    def array(self, values, dtype):
        return self.put(torch.tensor(values, dtype=self.named(dtype), device=self.place))

    def exact(self, array):
        return array.to(self.place, torch.float64 if array.is_floating_point() else torch.int64, copy=True)

    def rounded(self, values, dtype=None):
        return values.to(self.named(dtype)).double()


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
