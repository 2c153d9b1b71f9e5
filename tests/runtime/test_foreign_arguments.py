"""Arguments as other libraries make them: tensor maps, DLPack and records."""

import ctypes

import numpy as np
import pytest
import torch
from support import spy
from support.devices import on

import jitcache
from jitcache import ArgumentError, pointer

COPY = "__global__ void copy(float* out, const float* x) { out[threadIdx.x] = x[threadIdx.x]; }"


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@on(89)
def test_a_dlpack_array_is_checked_like_any_other(device):
    kernel, x, out = jitcache.from_source(COPY), device.put(torch.arange(8.0)), device.put(torch.zeros(4))
    kernel[1, 4](OnlyDLPack(out), OnlyDLPack(x[4:]))
    assert out.tolist() == [4, 5, 6, 7]
    for wrong, words in ((x.view(torch.bfloat16), "one of bfloat16"), (x[::2], "not contiguous")):
        with pytest.raises(ArgumentError, match=words):
            kernel[1, 4](out, OnlyDLPack(wrong))


def test_a_read_only_dlpack_array_is_not_written(emulator, lasting_cache):
    x = np.ones(4, "f4")
    x.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        jitcache.from_source(COPY)[1, 4](OnlyDLPack(x), x)


@on(89)
def test_another_order_keeps_the_check_of_its_dtype(device, either_launcher):
    kernel, x, out = jitcache.from_source(COPY), device.put(torch.arange(4.0).view(2, 2)), device.put(torch.zeros(4))
    kernel[1, 4](out, pointer(x.T))
    assert out.tolist() == [0, 1, 2, 3]
    with pytest.raises(ArgumentError, match="needs an array of float32"):
        kernel[1, 4](out, pointer(x.view(torch.int32).T))


@on(89)
def test_a_record_array_of_one_element_goes_by_value(device):
    kernel = jitcache.from_source("__global__ void k(float* out, float2 v) { *out = v.x - v.y; }")
    out = device.put(torch.zeros(1))
    kernel[1, 1](out, np.array([(5, 2)], "f4,f4"))
    assert out.item() == 3
    with pytest.raises(ArgumentError, match="passed by value"):
        kernel[1, 1](out, np.zeros(2, "f4,f4"))


@on(90)
def test_a_tensor_map_of_cuda_bindings_goes_by_value(device, either_launcher):
    tensor_map = pytest.importorskip("cuda.bindings.driver").CUtensorMap()
    ctypes.memmove(tensor_map.getPtr(), bytes(range(128)), 128)
    kernel = jitcache.from_source(
        "#include <cuda.h>\n__global__ void k(int n, const __grid_constant__ CUtensorMap m) {}"
    )
    with spy.launches() as seen:
        kernel[1, 1](7, tensor_map)
    assert seen[0].arguments[1] == bytes(range(128))
    with pytest.raises(ArgumentError, match="needs an integer"):
        kernel[1, 1](tensor_map, tensor_map)
