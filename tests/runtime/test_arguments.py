import ctypes
import math

import numpy as np
import pytest
import torch
from support import SCALE
from support.devices import STANDIN, on

import jitcache
from jitcache import ArgumentError, pointer

pytestmark = pytest.mark.usefixtures("either_launcher")


def echo(device, kind, value, dtype):
    text = f"#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n__global__ void k(char c, {kind} v, void* out) {{ *({kind}*)out = v; }}"
    out = device.put(torch.zeros(1, dtype=dtype))
    jitcache.from_source(text)[1, 1](0, value, out)
    return out.item()


@on(89)
@pytest.mark.parametrize(
    ("kind", "dtype", "values", "refused"),
    [
        ("bool", torch.bool, [True, False, np.True_, 1], [2, 1.0, None]),
        ("signed char", torch.int8, [-128, 127], [128, -129]),
        ("unsigned short", torch.uint16, [0, 65535], [-1, 65536]),
        ("int", torch.int32, [-(2**31), 2**31 - 1, np.int64(5), True], [2**31, 1.0, "1", None]),
        ("long long", torch.int64, [-(2**63), 2**63 - 1], [2**63, 10**5000]),
        ("size_t", torch.uint64, [0, 2**63, 2**64 - 1], [-1, 2**64]),
        ("__half", torch.float16, [0.1, 65504, -math.inf], [65520.0]),
        ("__nv_bfloat16", torch.bfloat16, [0.1, -3.0e38, math.inf], [3.4e38]),
        ("float", torch.float32, [0.1, 3, np.float16(2), math.inf], [1e39, 1j, "1.0", 10**400]),
        ("double", torch.float64, [0.1, 1e300], [None]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scalar_arrives_whole_or_is_refused(device, kind, dtype, values, refused):
    for value in values:
        assert echo(device, kind, value, dtype) == torch.tensor(value, dtype=dtype).item()
    for value in refused:
        with pytest.raises(ArgumentError, match=r"k: argument 2 \(.* v\)"):
            echo(device, kind, value, dtype)


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_double))


@on(89)
def test_a_struct_is_passed_by_value(device):
    kernel = jitcache.from_source(
        "struct P { int a; double b; }; __global__ void k(char c, P p, double* o) { *o = c + p.a + p.b; }"
    )
    record = np.array((20, 0.5), np.dtype([("a", "i4"), ("b", "f8")], align=True))
    for value in (Pair(20, 0.5), record, record[()], bytes(Pair(20, 0.5))):
        out = device.put(torch.zeros(1, dtype=torch.float64))
        kernel[1, 1](1, value, out)
        assert out.item() == 21.5
    with pytest.raises(ArgumentError, match="has 16 bytes, but got a bytes of 12"):
        kernel[1, 1](1, bytes(12), out)


@on(89)
def test_a_number_is_no_struct_but_for_a_complex_one_of_its_own_type(device):
    kernel = jitcache.from_source("""#include <cuComplex.h>
        __global__ void k(float* out, cuFloatComplex c, int2 pair) { *out = c.x - c.y; }""")
    out = device.put(torch.zeros(1))
    kernel[1, 1](out, bytes(8), (ctypes.c_int * 2)())
    kernel[1, 1](out, np.complex64(5 + 2j), bytes(8))
    assert out.item() == 3
    for number in (np.float64(1), np.int64(1), ctypes.c_double(1), 1.0):
        with pytest.raises(ArgumentError, match=r"argument 2 .* needs a tuple or a list"):
            kernel[1, 1](out, number, bytes(8))
    with pytest.raises(ArgumentError, match=r"argument 3 .* needs a tuple or a list"):
        kernel[1, 1](out, bytes(8), np.complex64(1))


@on(89)
@pytest.mark.parametrize(
    ("pointee", "taken", "refused"),
    [
        ("float4", "float32 float16 bfloat16 uint8 complex64", "float64 int32 int64 complex128"),
        ("float3", "float32 uint8", "float64 float16 int32"),
        ("Point", "float32 uint8", "float64 float16 int32"),
        ("int2", "int32 uint32 float32 float16", "int64 float64"),
        ("int3", "int32 uint32", "int64 float32 int16"),
        ("uint4", "int32 float32 bfloat16 complex64", "float64"),
        ("uchar4", "uint8 int8", "float32"),
        ("half2", "float16 uint8", "float32 bfloat16 int16"),
        ("cuDoubleComplex", "complex128 float64", "complex64 int64"),
        ("cuda::std::complex<float>", "complex64 float32", "complex128 float64 float16"),
        ("Mixed", "float32 int32 uint8", "float64 int64"),
        ("void", "float64 complex64 bool", ""),
    ],
)
def test_a_pointer_to_structs_refuses_a_dtype_that_it_would_misread(device, pointee, taken, refused):
    headers = ("cuda_fp16.h", "cuComplex.h", *["cuda/std/complex"] * ("std" in pointee))
    structs = "struct Point { float a, b, c; }; struct Mixed { float a; int b; };"
    kernel = jitcache.from_source(
        "".join(f"#include <{each}>\n" for each in headers) + f"{structs} __global__ void k(const {pointee}* p) {{}}"
    )
    memory = device.put(torch.zeros(48, dtype=torch.uint8))
    for dtype in taken.split():
        kernel[1, 1](memory.view(getattr(torch, dtype)))
    for dtype in refused.split():
        array = memory.view(getattr(torch, dtype))
        kernel[1, 1](pointer(array, check_dtype=False))
        for wrong in (array, pointer(array[::2])):
            with pytest.raises(ArgumentError, match=rf"would misread an array of {dtype}.*check_dtype=False"):
                kernel[1, 1](wrong)


def test_a_pointer_to_structs_takes_records(emulator):
    points = np.array([(1, 2, 3), (4, 5, 6)], "f4,f4,f4")
    jitcache.from_source("__global__ void k(float3* p) { p[0].x = p[1].z; }")[1, 1](points)
    assert points[0][0] == 6


@on(89)
def test_a_launch_bumps_the_version_of_just_the_tensors_that_it_may_write(device):
    kernel, weight = jitcache.from_source(SCALE), device.put(torch.ones(8)).requires_grad_()
    for wrap in (lambda each: each, pointer):
        out, x = device.put(torch.ones(8)), device.put(torch.ones(8))
        overwritten, only_read = (weight * out).sum(), (weight * x).sum()
        kernel[1, 8](wrap(out), wrap(x), 2.0, 8)
        only_read.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            overwritten.backward()
    with torch.inference_mode():  # such tensors have no version
        out = device.put(torch.ones(8))
    kernel[1, 8](out, x, 2.0, 8)
    assert out.tolist() == [2] * 8


@on(89)
def test_none_is_null_and_pointer_takes_addresses_and_strided_views(device):
    kernel = jitcache.from_source("__global__ void k(int* out, const int* x, int step) { *out = x ? x[step] : -1; }")
    out, x = device.put(torch.zeros(1, dtype=torch.int32)), device.put(torch.arange(8, dtype=torch.int32))
    for value, expected in [
        (None, -1),
        (pointer(x[1::3]), 4),
        (pointer(x.data_ptr() + 8), 5),
        (pointer(x.view(torch.float32), check_dtype=False), 3),
    ]:
        kernel[1, 1](out, value, 3)
        assert out.item() == expected


@pytest.mark.parametrize("wrong", [-1, 2**64, 1.5, "0x10", None])
def test_pointer_refuses_what_is_no_address(wrong):
    with pytest.raises(ArgumentError, match="array or a 64-bit address"):
        pointer(wrong)


@on(89)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: [x, x, 2.0],
            r"scale<float, 1>\(float\* out, const float\* x, float factor, long long n\) takes 4 arguments, but got 3",
        ),
        (
            lambda x: [x, x.view(torch.int32), 2.0, 4],
            r"argument 2 \(const float\* x\) needs an array of float32, but got one of int32",
        ),
        (lambda x: [x, torch.ones(8), 2.0, 4], "argument 2 .* is in host memory"),
        (lambda x: [x, np.ones(8, "f4"), 2.0, 4], "argument 2 .* is in host memory"),
        (lambda x: [x[::2], x, 2.0, 4], r"argument 1 .* is not contiguous.*jitcache.pointer"),
        (lambda x: [x.data_ptr(), x, 2.0, 4], r"argument 1 .* needs an array.*jitcache.pointer"),
        (lambda x: [x, [1.0], 2.0, 4], "but got a list"),
        (lambda x: [x, x, x, 4], r"argument 3 \(float factor\) is passed by value, but got an array of float32"),
        (lambda x: [x, x, 2.0, 4.0], r"argument 4 \(long long n\) needs an integer, but got the float 4.0"),
        (lambda x: [x, x._neg_view(), 2.0, 4], "lazy negative view"),
        (lambda x: [x, pointer(x.view(torch.complex64).conj()), 2.0, 4], "lazy conjugate view"),
        (lambda x: [x, x.to("meta"), 2.0, 4], "meta tensor"),
        (lambda x: [x, torch._subclasses.FakeTensorMode().from_tensor(x), 2.0, 4], "FakeTensor.*custom_op"),
        (lambda x: [x, x.cpu().to_sparse(), 2.0, 4], "sparse"),
        (lambda x: [x, pointer(x.view(torch.int8)[1:], check_dtype=False), 2.0, 4], "must be aligned to 4 bytes"),
    ],
)
def test_a_wrong_argument_is_refused_by_name_even_after_a_right_launch(device, change, message):
    kernel, x = jitcache.from_source(SCALE), device.put(torch.ones(8))
    kernel[1, 8](x, x, 3.0, 8)
    with pytest.raises(ArgumentError, match=message):
        kernel[1, 8](*change(x))
    assert x.tolist() == [3] * 8


def test_a_read_only_array_may_be_read_but_not_written(emulator):
    kernel, frozen, out = jitcache.from_source(SCALE), np.ones(4, "f4"), np.zeros(4, "f4")
    frozen.flags.writeable = False
    kernel[1, 4](out, frozen, 2.0, 4)
    assert out.tolist() == [2] * 4
    with pytest.raises(ArgumentError, match=r"argument 1 .* read-only"):
        kernel[1, 4](frozen, out, 2.0, 4)


def test_anything_with_a_cuda_array_interface_is_an_array(emulator):
    class Foreign:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__array_interface__

    kernel, x = jitcache.from_source(SCALE, T="int"), Foreign(np.arange(4, dtype="i4"))
    kernel[1, 4](x, x, 2.0, 4)
    assert x.array.tolist() == [0, 2, 4, 6]
    for wrong, message in [
        (np.ones(4, ">i4"), "big-endian"),
        (np.ones(4, "u4"), "one of uint32"),
        (x.array[::-1], "not contiguous"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel[1, 4](x, Foreign(wrong), 2.0, 4)


@on(STANDIN)
@pytest.mark.parametrize(("size", "message"), [(0, "has no storage"), (252, "needs 256 bytes .* shrunk to 252")])
def test_a_view_that_has_outlived_its_storage_is_refused(device, size, message):
    kernel, x, whole = jitcache.from_source(SCALE), device.put(torch.ones(8)), device.put(torch.ones(64))
    view = whole[56:]
    kernel[1, 8](x, view, 2.0, 8)
    jitcache.ops.rmsnorm(x, view)
    whole.untyped_storage().resize_(size)
    with pytest.raises(ArgumentError, match=message):
        kernel[1, 8](x, view, 2.0, 8)
    with pytest.raises(ArgumentError, match=message):
        jitcache.ops.rmsnorm(x, view)
