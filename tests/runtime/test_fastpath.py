"""That C really takes over, and only where the Python launcher would have done the same."""

import ctypes
import textwrap

import numpy as np
import pytest
import torch
from support import FILL, python
from support.devices import emulate, on
from support.launchers import python_launches
from support.numerics import assert_within_an_ulp, exact, normal

import jitcache
from jitcache import ArgumentError, LaunchError, pointer
from jitcache.runtime import fastpath

pytestmark = pytest.mark.skipif(not fastpath.available, reason="the C extension was not built")
rmsnorm = jitcache.ops.rmsnorm


@on(89)
def test_every_usual_kind_of_argument_stays_in_c(device):
    kernel = jitcache.from_source("""
        struct S { int a, b; };
        __global__ void k(double* out, const float* x, const int* none, void* raw, S s, bool f, short n, float a, double b) {
          *out = x[2] + !none + *(float*)raw + s.b + f + n + a + b;
        }""")
    out, x = device.put(torch.zeros(1, dtype=torch.float64)), torch.nn.Parameter(device.put(torch.arange(4.0)))

    class S(ctypes.Structure):
        _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_int))

    for turn in range(3):
        kernel[(1, 1), 1, 0, 0](out, pointer(x[::2]), None, pointer(x.data_ptr() + 4), S(0, 10), True, -turn, 0.5, 100)
        assert out.item() == 115.5 - turn
    assert python_launches() == 1


@on(89)
def test_numpy_scalars_and_16_bit_floats_stay_in_c(device):
    kernel = jitcache.from_source("""
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        __global__ void k(float* out, int n, bool f, float a, __half h, __nv_bfloat16 b) { *out = n + f + a + float(h) + float(b); }""")
    out, weight = device.put(torch.zeros(1)), device.put(torch.ones(1))
    for turn in range(3):
        kernel[np.int64(1), 1](out, np.int16(turn), np.True_, np.float32(0.5), np.float16(2), 4.0)
        assert out.item() == 7.5 + turn
        assert rmsnorm(out, weight, np.float32(0)).item() == pytest.approx(1, abs=1e-6)  # rsqrt is approximate
    assert python_launches() == 2


def test_a_launch_with_no_array_stays_in_c(standin_driver):
    code = f"""
        from support import standin
        kernel, seen = jitcache.from_source({FILL!r}), []
        standin.state().expect(8)
        for target in (jitcache.pointer(0x7000), jitcache.pointer(0x8000), None):
            kernel[1, 8](target, 1)
            seen.append(int.from_bytes(standin.state().delivered()[0], "little"))
        print([seen, jitcache.counters.value("python_launches")])
    """
    assert python(code, **standin_driver) == [[0x7000, 0x8000, 0], 1]


def test_each_device_is_registered_once():
    emulate("sm_86,sm_120")
    kernel = jitcache.from_source(FILL)
    for turn in range(6):
        out = jitcache.emulator.on_device(torch.zeros(1, dtype=torch.int32), turn % 2)
        kernel[1, 1](out, turn)
        assert out.item() == turn
    assert python_launches() == 2


def test_a_fault_in_c_is_worded_as_in_python(emulator):
    kernel, out = jitcache.from_source(FILL), torch.zeros(4, dtype=torch.int32)
    kernel[1, 4](out, 1)
    with pytest.raises(LaunchError, match=r"(?s)fill on cuda:0.*argument 1 \(int\* out\).*thread \(4"):
        kernel[1, 5](out, 1)
    assert python_launches() == 1


def test_new_settings_void_what_was_learned(emulator):
    kernel, out = (
        jitcache.from_source("__global__ void k(int* out) { *out = __CUDA_ARCH__; }"),
        torch.zeros(1, dtype=torch.int32),
    )
    kernel[1, 1](out)
    emulate("sm_61")
    kernel[1, 1](out)
    assert out.item() == 610
    jitcache.configure(sync=True)
    kernel[1, 1](out), kernel[1, 1](out)
    assert python_launches() == 4


@on(89)
def test_an_operators_plan_is_repeated_on_other_arrays_but_not_on_other_layouts(device):
    whole, weight = device.put(normal(16, 80, dtype=torch.float16)), device.put(normal(64, dtype=torch.float16))
    rmsnorm(whole[:1, :64], weight)
    calls = [
        (whole[:4, :64], 1e-6),
        (whole[4:8, 8:72], 1e-6),
        (whole[8:12, 1:65], 1e-6),
        (whole[:4, :64], 0.5),
        (whole[::4, :64], 0.5),
    ]
    new = []
    for x, eps in calls:
        before = python_launches()
        assert_within_an_ulp(rmsnorm(x, weight, eps), torch.nn.functional.rms_norm(exact(x), [64], exact(weight), eps))
        new.append(python_launches() - before)
    assert new == [1, 0, 1, 1, 1]


@on(89)
def test_a_remembered_plan_does_not_let_a_wrong_call_through(device):
    x, weight = device.put(normal(16, 64)), device.put(normal(64))
    for _ in range(3):
        rmsnorm(x[:4], weight, out=x[8:12])
        rmsnorm(x[:4], weight, out=x[:4])
    for arguments, message in [
        ((x[:4], weight, 1e-6, x[1:5]), "overlaps input"),
        ((x[:4]._neg_view(), weight, 1e-6, x[8:12]), "negative view"),
        ((x[:4], weight.view(torch.int32), 1e-6, x[8:12]), "must be float32"),
        ((x[:4], weight.clone().cpu(), 1e-6, x[8:12]), "host memory"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            rmsnorm(*arguments)


STANDIN = f"""
import torch
from support import standin
standin.use_host_memory()
kernel, out, x = jitcache.from_source({FILL!r}), torch.zeros(8, dtype=torch.int32), torch.zeros(4, 64)
"""


def test_a_million_launches_leave_memory_flat(standin_driver):
    code = """
        def resident_after(rounds):
            for turn in range(rounds):
                kernel[1 + turn % 1000, 8](out, turn)
                jitcache.ops.rmsnorm(x, weight, 1e-6 if turn % 100 else turn / 1e9, out=x)
            return int(open("/proc/self/statm").read().split()[1]) * 4096, sys.getrefcount(out), sys.getrefcount(x)
        weight = x[0].clone()
        before, after = resident_after(500_000), resident_after(500_000)
        print(json.dumps([standin.state().launches, jitcache.counters.value("python_launches"), [b - a for a, b in zip(before, after)]]))
    """
    launches, in_python, (grown, *references) = python(STANDIN + textwrap.dedent(code), **standin_driver)
    assert launches == 2_000_000
    assert in_python < 10_100  # one call in a hundred has a new eps
    assert grown < 1 << 20
    assert references == [0, 0]


def test_without_the_exchange_api_the_python_launcher_serves(standin_driver):
    code = """
        del torch.Tensor.__dlpack_c_exchange_api__
        standin.state().expect(8, 4)
        for value in (1, 2, 3): kernel[1, 8](out, value)
        print(json.dumps(standin.state().delivered()[1].hex()))
    """
    assert python(STANDIN + textwrap.dedent(code), **standin_driver) == "03000000"
