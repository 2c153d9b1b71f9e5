"""Tensors for torch's accessors and TensorInfo, and its scalar types as parameters."""

import re

import numpy as np
import pytest
import torch
from support import spy
from support.devices import STANDIN, on
from support.launchers import twice

import jitcache
from jitcache import pointer
from jitcache.errors import ArgumentError

SOURCE = """
#include <torch/extension.h>
#include <ATen/cuda/detail/TensorInfo.cuh>
using at::cuda::detail::TensorInfo;
template <class T> struct Sides { torch::PackedTensorAccessor64<T, 2> left; TensorInfo<const T, unsigned> right; };
template <class T>
__global__ void add(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> out, Sides<T> in, T factor, const T* bias) {
  const int i = blockIdx.x, j = threadIdx.x, last = in.right.dims - 1;
  const T right = in.right.data[j % in.right.sizes[last] * in.right.strides[last]];
  if (i < out.size(0) && j < out.size(1)) out[i][j] = in.left[i][j] * factor + right + *bias;
}
"""
TYPES = {
    torch.float32: "float",
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.complex64: "c10::complex<float>",
}


def add(dtype=torch.float32):
    return jitcache.from_source(SOURCE, entry=f"add<{TYPES[dtype]}>")


def arguments(device, dtype=torch.float32):
    numbers = device.put(torch.arange(24).to(dtype))
    sides = {"left": numbers.view(4, 6)[1:, ::2].T[:2], "right": numbers.view(2, 2, 6)[..., 1::2]}
    return [device.put(torch.zeros(3, 2, dtype=dtype)).T, sides, 2 - 1j if dtype.is_complex else 2, numbers[5:]]


@on(80)
@pytest.mark.parametrize("dtype", TYPES)
def test_strided_tensors_and_python_numbers_reach_torchs_types(device, dtype):
    kernel, (out, sides, factor, bias) = add(dtype), arguments(device, dtype)

    def launch():
        kernel[4, 8](out, sides, factor, bias)
        assert torch.equal(out, sides["left"] * factor + sides["right"][0, 0] + bias[0])
        out.zero_()

    twice(launch)
    with pytest.raises(ArgumentError, match=r"argument 4 .* of float64"):
        kernel[4, 8](out, sides, factor, device.put(torch.zeros(1, dtype=torch.float64)))


@on(STANDIN)
@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        ("out", lambda x: x.double(), "needs an array of float32, but got one of float64"),
        ("out", lambda x: pointer(x.double(), check_dtype=False), "needs an array of float32"),
        ("out", lambda x: x[0], "needs an array of 2 dimensions, but got one of the shape (3,)"),
        ("out", lambda x: x[None], "needs an array of 2 dimensions"),
        ("out", lambda x: x[:1, :1].expand(2**16, 2**15), "indexes with int, which cannot hold the 2,147,483,648"),
        ("out", lambda x: x.as_strided((1, 2), (2**31, 1)), "indexes with int"),
        ("out", lambda x: x.to("meta"), "no memory of its own"),
        ("out", lambda x: None, "needs a tensor, but got a NoneType"),
        ("out", lambda x: pointer(x.data_ptr()), "a raw address has no sizes"),
        ("left", lambda x: x[0], "the field left (at::GenericPackedTensorAccessor<float, 2"),
        ("right", lambda x: x[(None,) * 24], "at most 25 dimensions"),
        ("right", lambda x: x[:1, :1].expand(2**16, 2**16), "indexes with unsigned int"),
    ],
)
def test_a_tensor_that_does_not_suit_an_accessor_is_refused(device, place, wrong, message):
    kernel, (out, sides, *rest) = add(), arguments(device)
    twice(lambda: kernel[1, 1](out, sides, *rest))
    with pytest.raises(ArgumentError, match=re.escape(message)):
        kernel[1, 1](*((wrong(out), sides) if place == "out" else (out, sides | {place: wrong(out)})), *rest)


@on(STANDIN)
def test_a_64_bit_accessor_takes_what_a_32_bit_one_cannot(device):
    kernel, (out, sides, *rest) = add(), arguments(device)
    huge = out[:1, :1].expand(2**32, 3)
    with spy.launches(run=False) as seen:
        twice(lambda: kernel[1, 1](out, sides | {"left": huge}, *rest))
    expected = np.array([out.data_ptr(), 2**32, 3, 0, 0], "i8").tobytes()
    assert {each.arguments[1][:40] for each in seen} == {expected}


@on(80)
def test_an_input_that_autograd_saved_stays_usable_though_its_accessor_is_not_const(device):
    kernel = jitcache.from_source("""
        __global__ void copy(at::PackedTensorAccessor32<float, 1> to, at::PackedTensorAccessor32<float, 1> from) {
          to[threadIdx.x] = from[threadIdx.x];
        }""")
    out, x, weight = (device.put(torch.ones(3)) for _ in range(3))
    weight.requires_grad_()
    for _ in range(2):
        of_input, of_output = (weight * x).sum(), (weight * out).sum()
        kernel[1, 3](out, x)
        of_input.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_output.backward()
