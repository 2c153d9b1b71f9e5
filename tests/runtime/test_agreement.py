"""Once C has a launch registered, it accepts, refuses and delivers just what Python does."""

import collections
import ctypes
import functools
import itertools
import math
import operator
import types
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import spy
from support.devices import STANDIN, on
from support.launchers import only_in_c, python_launches

import jitcache
from jitcache import pointer
from jitcache.runtime import fastpath

pytestmark = pytest.mark.skipif(not fastpath.available, reason="the C extension was not built")

EVERY_KIND = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    struct Pair { int a, b; };
    __global__ void __launch_bounds__(256) k(float* out, const float4* packs, const char* bytes, bool flag,
        signed char i8, unsigned short u16, int i32, unsigned u32, long long i64, size_t u64, float f, double d, __half h, __nv_bfloat16 b, Pair pair) {}
"""
INTEGERS = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)]
FLOATS = [-0.0, -1.0, 0.1, 1e-46, 3.4028235e38, 3.4028236e38, 1e39, math.inf, math.nan, 10**40, 10**400]
FLOATS += [
    65504.0,
    65519.99,
    65520.0,
    2.0**-24,
    2.0**-25,
    1.5 * 2**-24,
    2.0**-14 - 2**-26,
    1 + 2**-11,
    1 + 2**-8,
    3.39e38,
    3.4e38,
]
INTEGERS += [
    np.int8(-1),
    np.uint64(2**63),
    np.int64(2**31),
    np.True_,
    np.float16(2),
    np.float32(0.1),
    np.timedelta64(1, "ns"),
]
OTHERS = [None, True, "1", 1j, np.int32(5), np.float32(0.5), np.float64(0.5), np.True_, [1], bytes(8), bytes(7)]
OTHERS += [bytearray(8), ctypes.c_int64(3), (ctypes.c_int * 2)(1, 2), np.zeros((), "i4,i4"), np.zeros((), "i4,i4")[()]]
OTHERS += [np.complex64(1), pointer(0), pointer(3)]
SIZES = [0, -1, 1, 2, 64, 65, 256, 257, 1025, 65535, 65536, 2**31 - 1, 2**31, 2**32 + 1, True, 1.0, np.int64(2), None]
DIMENSIONS = st.sampled_from(SIZES) | st.lists(st.sampled_from([1, 2] * 8 + SIZES), max_size=4).map(tuple)
STREAMS = [None, 0, 1, 2, 0x70, 0x700000, -1, 2**64, "default", True, types.SimpleNamespace(cuda_stream=0x80)]
SHARED_BYTES = [0, 16, 49153, 99 * 1024, 99 * 1024 + 1, 227 * 1024, 227 * 1024 + 1, 2**32, -1, 0.0, None]


def resized(x, size):
    view = x.clone()[2:]
    view.untyped_storage().resize_(size)
    return view


# Each makes an argument of an 8 x 8 array of float32.
ARRAYS = [
    *(lambda x, rows=rows: x[rows] for rows in (slice(4), slice(1, 5), slice(4, 8), slice(0, 8, 2), slice(0), 0, 7)),
    *(lambda x, dtype=dtype: x[:4].view(dtype) for dtype in (torch.int32, torch.int8, torch.uint8, torch.complex64)),
    *(lambda x, dtype=dtype: x[:4].view(dtype) for dtype in (torch.float64, torch.float16, torch.float8_e4m3fnuz)),
    lambda x: x[0, 0],
    lambda x: x.T[:4],
    lambda x: x[:, :1],
    lambda x: x[:1].expand(4, 8),
    lambda x: x.flatten()[1:33].view(4, 8),
    lambda x: x.view(torch.int8)[0, 1:],
    lambda x: x.view(*[1] * 7, 8, 8),
    lambda x: x[:4]._neg_view(),
    lambda x: x.view(torch.complex64).conj(),
    lambda x: x[:4].to("meta"),
    lambda x: x[:4].cpu(),
    lambda x: x[:4].cpu().to_sparse(),
    lambda x: torch.nn.Parameter(x[:4], requires_grad=False),
    lambda x: resized(x[:6], 0),
    lambda x: resized(x[:6], 6 * 8 * 4 - 1),
    lambda x: resized(x[:6], 6 * 8 * 4),
    lambda x: pointer(x[::2]),
    lambda x: pointer(x.view(torch.int8)[0, 1:], check_dtype=False),
    *(lambda x, check=check: pointer(x.view(torch.float64).T, check_dtype=check) for check in (False, True)),
    lambda x: x.data_ptr(),
]


def outcome(launch):

    try:
        launch()
    except jitcache.JitCacheError as error:
        return type(error), str(error)
    return None


def agree(prime, launch):
    """Returns whether C made the launch."""
    with spy.launches(run=False) as by_python, mock.patch.object(fastpath, "available", False):
        expected = outcome(launch), by_python
    with spy.launches(run=False) as by_c:
        prime()
        with only_in_c():
            prime()
        for _ in range(2):  # C also learns from the first
            by_c.clear()
            before = python_launches()
            assert (outcome(launch), by_c) == expected
    return bool(by_c) and python_launches() == before


def changes(data, arguments, x):
    """`arguments` with one or two replaced: mostly by a value of the same kind, to stay near the boundaries."""
    changed = list(arguments)
    for position in data.draw(st.lists(st.integers(0, len(arguments) - 1), min_size=1, max_size=2)):
        arrays = st.sampled_from(ARRAYS).map(lambda make: lambda: make(x))
        like = {int: INTEGERS, bool: INTEGERS, float: FLOATS, bytes: OTHERS}.get(type(arguments[position]))
        near = arrays if like is None else st.sampled_from(like)
        value = data.draw(
            st.one_of(near, arrays, st.sampled_from(INTEGERS + FLOATS + OTHERS)) if data.draw(st.booleans()) else near
        )
        changed[position] = value() if isinstance(value, types.FunctionType) else value
    return changed


@pytest.fixture
def users_kernel(device):
    """A kernel, an array, and right arguments."""
    x = device.put(torch.zeros(8, 8))
    return jitcache.from_source(EVERY_KIND), x, [x, x, x.view(torch.int8), True, *[1] * 6, *[0.5] * 4, bytes(8)]


@on(STANDIN)
def test_on_a_kernels_arguments(device, users_kernel):
    (kernel, x, right), in_c = users_kernel, []

    @settings(max_examples=600)
    @given(st.data())
    def check(data):
        arguments = changes(data, right, x)
        in_c.append(agree(lambda: kernel[1, 1](*right), lambda: kernel[1, 1](*arguments)))

    check()
    assert sum(in_c) > 50


@on(STANDIN)
@pytest.mark.parametrize("position", range(3, 14))
def test_on_every_boundary_of_a_scalar(device, users_kernel, position):
    kernel, _, right = users_kernel
    for value in INTEGERS + FLOATS:
        arguments = [*right[:position], value, *right[position + 1 :]]
        agree(lambda: kernel[1, 1](*right), lambda arguments=arguments: kernel[1, 1](*arguments))


@on(STANDIN)
def test_on_the_rounding_of_16_bit_floats(device, users_kernel):
    kernel, _, right = users_kernel

    @settings(max_examples=300)
    @given(st.integers(-(2**12), 2**12), st.integers(-38, 3), st.sampled_from([0, 2**-30, -(2**-30)]))
    def check(significand, exponent, nudge):
        value = math.ldexp(significand + nudge, exponent)
        assert agree(lambda: kernel[1, 1](*right), lambda: kernel[1, 1](*right[:12], value, value, right[14]))

    check()


EVERY_FIELD = """
    #include <torch/extension.h>
    #include <ATen/cuda/detail/TensorInfo.cuh>
    struct Base { float* out; const float4* packs; bool flag; };
    struct __attribute__((packed)) Tight { signed char i8; double d; unsigned short u16; c10::BFloat16 b; };
    struct Params : Base {
      Tight tight; c10::Half h[2]; dim3 size; c10::complex<float> z; const c10::complex<float>* zs;
      at::PackedTensorAccessor64<const float, 2> wide; struct {} tag; size_t u64;
    };
    __global__ void k(Params p, at::PackedTensorAccessor32<float, 2> narrow, at::cuda::detail::TensorInfo<float, unsigned> info,
                      c10::complex<double> z, float2 pair) { *p.out = narrow[0][0] = 0; }
"""
ABSENT = object()
CONTAINERS = [(), (1,), [1, 2], (1, 2.5), torch.Size([1, 2, 3]), (1, 2, 3, 4), {}, {...: 0}, {...: 1}, {...: False}]
CONTAINERS += [{"x": 1, "y": 2}, {"x": 1, ...: 0}, {"w": 1, ...: 0}, collections.namedtuple("Pair", "y x")(1, 2)]
CONTAINERS += [collections.OrderedDict(y=1, x=2), complex(1e39, 0), complex(0.1, math.nan), ABSENT, ABSENT]
LAYOUTS = [
    *(lambda x, shape=shape: x[:1, :1].expand(shape) for shape in ((2**16, 2**15), (2**31 - 1, 1), (2**16, 2**16))),
    *(lambda x, step=step: x.as_strided((1, 2), (step, 1)) for step in (0, 2**31 - 1, 2**31, 2**32)),
    lambda x: x[:, :0],
    lambda x: pointer(x.view(torch.int32), check_dtype=False),
]


def places(value, path=()):
    """The path to each value in nested dicts and lists."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path] * bool(path) + [each for key, item in items for each in places(item, (*path, key))]


def with_change(value, path, new):
    if not path:
        return new
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {key: with_change(item, path[1:], new) if key == path[0] else item for key, item in items}
    kept = {key: item for key, item in changed.items() if item is not ABSENT}
    return kept if isinstance(value, dict) else list(kept.values())


@on(STANDIN)
def test_on_every_field_of_a_struct_and_on_accessors(device):
    kernel, x, out = jitcache.from_source(EVERY_FIELD), device.put(torch.zeros(8, 8)), device.put(torch.zeros(8, 8))
    tight = {"i8": 1, "d": 0.5, "u16": 1, "b": 0.5}
    params = {"out": out, "packs": x, "flag": True, "tight": tight, "h": [0.5, 1], "size": [2, 3], "z": 1j}
    params |= {"zs": x.view(torch.complex64), "wide": x, "u64": 1}
    right, in_c = [params, out, x, 2, [1, 2]], []
    arrays = [make(x) for make in ARRAYS + LAYOUTS]
    assert agree(lambda: kernel[1, 1](*right), lambda: kernel[1, 1](*right))

    @settings(max_examples=500)
    @given(st.data(), st.sampled_from(places(right)), st.sampled_from([{}, {}, {...: 0}, {"other": 1}]))
    def check(data, path, more):
        old = functools.reduce(operator.getitem, path, right)
        near = arrays if torch.is_tensor(old) else CONTAINERS if isinstance(old, dict | list) else INTEGERS + FLOATS
        choices = data.draw(st.sampled_from([near, near, CONTAINERS, OTHERS]))
        new = choices[data.draw(st.integers(0, len(choices) - 1))]
        arguments = with_change([params | more, *right[1:]], path, new)
        in_c.append(agree(lambda: kernel[1, 1](*right), lambda: kernel[1, 1](*arguments)))

    check()
    assert sum(in_c) > 50
    for position, each in itertools.product((1, 2), arrays):
        arguments = with_change(right, (position,), each)
        agree(lambda: kernel[1, 1](*right), lambda arguments=arguments: kernel[1, 1](*arguments))


@on(STANDIN)
def test_on_a_kernels_configuration(device, users_kernel):
    (kernel, _, right), in_c = users_kernel, []
    parts = [DIMENSIONS, DIMENSIONS, st.sampled_from(STREAMS), st.sampled_from(SHARED_BYTES)]

    @settings(max_examples=400)
    @given(st.data(), st.integers(1, 5), st.sets(st.integers(0, 3), min_size=1, max_size=2))
    def check(data, length, changed):
        usual = (1, 1, None, 0, 0)[:length]
        configuration = tuple(data.draw(parts[i]) if i in changed else each for i, each in enumerate(usual))
        in_c.append(agree(lambda: kernel[1, 1](*right), lambda: kernel[configuration](*right)))

    check()
    assert sum(in_c) > 30


@on(STANDIN)
def test_on_an_operators_arguments(device):
    x, in_c = device.put(torch.zeros(8, 8)), []
    rmsnorm = jitcache.ops.rmsnorm  # loaded while C is available
    right = [x[:4], device.put(torch.zeros(8)), 0.5, x[4:]]

    @settings(max_examples=400)
    @given(st.data())
    def check(data):
        arguments = changes(data, right, x)
        if arguments[3] is not None:  # or each call would have another output
            in_c.append(agree(lambda: rmsnorm(*right), lambda: rmsnorm(*arguments)))

    check()
    assert sum(in_c) > 20
