import ctypes
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import FILL, SCALE
from support.devices import capturing, emulate, on

import jitcache
from jitcache import ArgumentError, LaunchError
from jitcache.runtime import devices

pytestmark = pytest.mark.usefixtures("either_launcher")

ARCH = "__global__ void k(int* out) { *out = __CUDA_ARCH__; }"


def ints(device, count):
    return device.put(torch.zeros(count, dtype=torch.int32))


@on(61, 120)
def test_each_way_of_writing_a_launch_works(device):
    kernel, out = jitcache.from_source(FILL), ints(device, 8)
    launches = [kernel[2, 4], kernel[(2,), [4, 1, 1]], kernel[np.int64(2), 4, None], kernel[2, 4, 0, 16]]
    for value, launch in enumerate([*launches, lambda *arguments: kernel.launch(2, 4, *arguments, stream=None)] * 2, 1):
        launch(out, value)
        assert out.tolist() == [value] * 8
    assert jitcache.stats()["loads"] == 1


@on(89)
@pytest.mark.parametrize(
    ("configuration", "error", "message"),
    [
        (1, ArgumentError, r"kernel\[grid, block\]"),
        ((1.0, 1), ArgumentError, "Divide with //"),
        ((-1, 1), ArgumentError, "not negative"),
        (((1, 1, 1, 1), 1), ArgumentError, "one to three sizes"),
        ((1, 0), ArgumentError, "at least one thread"),
        ((1, 1, "default"), ArgumentError, "stream must be"),
        ((1, 1025), LaunchError, "1,025 threads, and the limit is 1024"),
        ((1, (1, 1, 65)), LaunchError, "block.z is 65, and the limit is 64"),
        (((1, 65536), 1), LaunchError, "grid.y is 65536, and the limit is 65535"),
        ((2**32 + 1, 1), LaunchError, "grid.x is 4294967297"),
        ((1, 1, None, 2**32), LaunchError, r"needs 4294967296 bytes of shared memory.*limit is \d+"),
    ],
)
def test_a_wrong_configuration_is_refused_with_the_limit(device, configuration, error, message):
    kernel, out = jitcache.from_source(FILL), ints(device, 1)
    kernel[1, 1](out, 1)
    with pytest.raises(error, match=message):
        kernel[configuration](out, 2)
    assert out.item() == 1


@on(89)
def test_launch_bounds_are_named_as_the_limit(device):
    kernel = jitcache.from_source(FILL.replace("void", "void __launch_bounds__(64)"))
    with pytest.raises(LaunchError, match="limit is 64, set by its __launch_bounds__"):
        kernel[1, 128](ints(device, 128), 1)


@on(75, 90)
def test_shared_memory_above_48_kib_needs_no_ceremony(device):
    text = "__global__ void k(int* out) { extern __shared__ volatile int s[]; s[16000] = 5; *out = s[16000]; }"
    out = ints(device, 1)
    jitcache.from_source(text)[1, 1, None, 64 * 1024](out)
    assert out.item() == 5


@on(89)
def test_too_much_static_shared_memory_is_refused_with_the_limit(device):
    text = "__global__ void k(int* out) { __shared__ volatile int s[13000]; s[*out] = 5; *out = s[1]; }"
    with pytest.raises(jitcache.JitCacheError, match=r"52,000 bytes.*49,152|0xc000 max"):
        jitcache.from_source(text)[1, 1](ints(device, 1))


@on(89)
def test_an_empty_grid_launches_nothing(device):
    kernel, out = jitcache.from_source(FILL), ints(device, 1)
    for grid in (0, (1, 0), 0):
        kernel[grid, 1](out, 1)
        kernel[grid, 1](out[:0], 1)
    assert out.item() == 0


@on(89)
def test_a_new_thread_needs_no_context_of_its_own(device):
    kernel, out = jitcache.from_source(FILL), ints(device, 1)
    for value in (1, 2):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(kernel[1, 1], out, value).result()
        assert out.item() == value


@on(89)
def test_the_stream_is_read_at_each_launch_so_a_graph_is_not_empty(device):
    kernel, out = jitcache.from_source(FILL), ints(device, 1)
    kernel[1, 1](out, 1)
    replay = device.capture(lambda: kernel[1, 1](out, 2))
    assert out.item() == 1
    replay()
    assert out.item() == 2


def test_on_an_old_driver_a_load_is_refused_before_it_spoils_a_capture(emulator):
    emulator.driver_version = (12, 2)
    loaded, cold, out = jitcache.from_source(FILL), jitcache.from_source(ARCH), np.zeros(1, np.int32)
    loaded[1, 1](out, 1)
    with capturing() as graph:
        with pytest.raises(LaunchError, match=r"(?s)being captured.*warmup"):
            cold[1, 1](out)
        loaded[1, 1](out, 2)
    graph.replay()
    assert out[0] == 2


def test_an_explicit_stream_is_taken_in_each_form(emulator):
    with devices.host().device().entered():
        handle = devices.host().driver.query("cuStreamCreate", 0)
    forms = [{"cuda_stream": handle}, {"ptr": handle}, {"__cuda_stream__": lambda self: (0, handle)}]
    kernel = jitcache.from_source(FILL)
    with emulator.profiling() as launches:
        for stream in [handle, *(type("Stream", (), form)() for form in forms), None]:
            kernel[1, 1, stream](torch.zeros(1, dtype=torch.int32), 1)
    assert [launch.stream for launch in launches] == [handle] * 4 + [0]


def test_on_mixed_gpus_each_launch_from_eight_threads_gets_its_own_devices_cubin():
    emulate("sm_86,sm_120")
    kernel, together = jitcache.from_source(ARCH), threading.Barrier(8)

    def work(thread):
        seen = []
        together.wait()
        for ordinal in [(thread + turn) % 2 for turn in range(20)]:
            out = jitcache.emulator.on_device(torch.zeros(1, dtype=torch.int32), ordinal)
            kernel[1, 1](out)
            seen.append((ordinal, out.item()))
        return seen

    with ThreadPoolExecutor(8) as pool:
        assert {pair for seen in pool.map(work, range(8)) for pair in seen} == {(0, 860), (1, 1200)}
    assert jitcache.stats()["compiles"] == jitcache.stats()["loads"] == 2


def test_the_callers_device_is_restored_and_is_the_default_for_compile():
    emulate("sm_86,sm_120")
    kernel, host = jitcache.from_source(ARCH), devices.host()
    with host.device(1).entered():
        for _ in range(2):
            kernel[1, 1](torch.zeros(1, dtype=torch.int32))
        assert str(kernel.compile().target) == "sm_120"
    assert host.driver.query("cuCtxGetCurrent") == 0


def test_arrays_on_two_devices_are_refused():
    emulate("sm_86,sm_120")
    here, there = torch.ones(4), jitcache.emulator.on_device(torch.ones(4), 1)
    with pytest.raises(ArgumentError, match=re.escape("x) is on cuda:1, but an earlier argument is on cuda:0")):
        jitcache.from_source(SCALE)[1, 4](here, there, 1.0, 4)


class Pointers(ctypes.Structure):
    _fields_ = (("other", ctypes.c_void_p), ("count", ctypes.c_long), ("out", ctypes.c_void_p))


def test_a_launch_with_no_array_goes_where_its_addresses_point_unless_it_names_a_device():
    emulate("sm_75,sm_86,sm_120")
    by_struct = jitcache.from_source(
        "struct P { int* other; long count; int* out; }; __global__ void k(P p) { *p.out = __CUDA_ARCH__; }"
    )
    by_address = jitcache.from_source(ARCH.replace("(int*", "(int* none, int*"))
    by_integer = jitcache.from_source("__global__ void k(size_t out) { *(int*)out = __CUDA_ARCH__; }")
    outs = [jitcache.emulator.on_device(np.zeros(1, np.int32), ordinal) for ordinal in range(3)]
    at = [each.ctypes.data for each in outs]
    for launch, ordinal in [
        (lambda: by_struct[1, 1](Pointers(None, 7, at[1])), 1),
        (lambda: by_struct[1, 1](bytes(Pointers(None, 7, at[2]))), 2),
        (lambda: by_struct[1, 1](Pointers(at[1], 7, at[0])), 0),  # the current device, and a peer
        (lambda: by_struct.launch(1, 1, Pointers(at[1], 7, at[2]), device=2), 2),
        (lambda: by_address[1, 1](jitcache.pointer(0), jitcache.pointer(at[1])), 1),
        (lambda: by_integer.launch(1, 1, at[1], device="cuda:1"), 1),
        (lambda: by_integer.launch(1, 1, at[2], device=2), 2),
    ]:
        outs[ordinal][0] = 0
        launch()
        assert outs[ordinal][0] == (750, 860, 1200)[ordinal]
    with pytest.raises(ArgumentError, match=r"point to cuda:1 and cuda:2.*device="):
        by_struct[1, 1](Pointers(at[1], 7, at[2]))
    with pytest.raises(ArgumentError, match="names cuda:2, but has an array on cuda:1"):
        by_address.launch(1, 1, None, outs[1], device=2)
