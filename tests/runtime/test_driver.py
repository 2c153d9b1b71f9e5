"""The ctypes binding, against a C library that has the real driver's prototypes."""

import struct
import textwrap

import pytest
from support import FILL, python

import jitcache
from jitcache.driver_api import Error
from jitcache.runtime import platform

PRELUDE = f"""
from support import standin
state, kernel = standin.state(), jitcache.from_source({FILL!r})

class Array:
    def __init__(self, **extra):
        self.__cuda_array_interface__ = dict(data=(0x7000, False), shape=(8,), typestr="<i4", version=3, **extra)

def failure():
    try:
        kernel[1, 8](Array(), 1)
    except jitcache.JitCacheError as error:
        return json.dumps(f"{{type(error).__name__}}: {{error}}")
"""


@pytest.fixture
def run(standin_driver, lasting_cache):
    return lambda code, **variables: python(PRELUDE + textwrap.dedent(code), **standin_driver, **variables)


def test_a_launch_delivers_its_shape_stream_and_arguments(run):
    shape, stream, delivered = run("""
        state.expect(8, 4)
        kernel[(2, 3), (4, 5, 6), 0x123456789a, 640](Array(), -7)
        print(json.dumps([list(state.shape), state.stream, b"".join(state.delivered()).hex()]))
    """)
    assert (shape, stream) == ([2, 3, 1, 4, 5, 6, 640], 0x123456789A)
    assert bytes.fromhex(delivered) == struct.pack("<Qi", 0x7000, -7)


def test_an_interfaces_stream_is_used_or_else_waited_for(run):
    assert run("""
        seen = []
        for stream in (None, 0x500000, 0x600000):
            kernel.launch(1, 8, Array(stream=0x500000), 1, stream=stream)
            seen.append([state.stream, state.waits])
        print(seen)
    """) == [[0x500000, 0], [0x500000, 0], [0x600000, 2]]


def test_a_tensor_map_that_cuda_core_encodes_is_delivered_by_both_launchers(run):
    delivered = run("""
        import ctypes
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_sm").value = 90
        from cuda.core import Device
        from cuda.core.utils import StridedMemoryView
        Device().set_current()
        view = StridedMemoryView.from_any_interface(Array(), stream_ptr=-1)
        tensor_map, seen = view.as_tensor_map(box_dim=(4,)), []
        kernel = jitcache.from_source("#include <cuda.h>\\n__global__ void k(const __grid_constant__ CUtensorMap m) {}")
        state.expect(128)
        for _ in range(2):
            kernel[1, 1](tensor_map)
            seen.append(state.delivered()[0].hex())
        print(json.dumps(seen))
    """)
    assert delivered == [struct.pack("<16Q", *range(0x7000, 0x7010)).hex()] * 2


def test_with_no_driver_the_error_says_so_and_names_the_ways_out(monkeypatch):
    monkeypatch.setattr(platform.Platform.__init__, "__defaults__", ("libcuda-absent.so.1",))
    with pytest.raises(jitcache.NoDeviceError, match=r"(?s)no NVIDIA driver.*warmup --arch.*JITCACHE_EMULATE"):
        jitcache.from_source(FILL).compile()


@pytest.mark.parametrize(
    ("call", "code", "parts"),
    [
        (
            "init",
            Error.NO_DEVICE,
            ["NoDeviceError", "finds no GPU", "CUDA_VISIBLE_DEVICES is '7'", "warmup --arch", "JITCACHE_EMULATE"],
        ),
        ("init", Error.STUB_LIBRARY, ["NoDeviceError", "toolkit's stub"]),
        ("init", Error.SYSTEM_DRIVER_MISMATCH, ["NoDeviceError", "reboot"]),
        (
            "load",
            Error.NO_BINARY_FOR_GPU,
            ["LaunchError: cannot load fill on cuda:0 (stand-in, sm_89, driver CUDA 13.0)", "--arch sm_89"],
        ),
        ("load", Error.INVALID_IMAGE, ["NVRTC 12.9"]),
        ("load", Error.OUT_OF_MEMORY, ["jitcache.warmup()"]),
        ("launch", Error.INVALID_HANDLE, ["cannot launch fill", "stream"]),
        ("launch", Error.ILLEGAL_ADDRESS, ["sticky error from earlier work", "JITCACHE_SYNC=1"]),
        ("launch", 999, ["cannot launch fill", "STANDIN_ERROR (as the test asked)"]),
    ],
)
def test_a_driver_error_is_explained(run, call, code, parts):
    message = run(f"state.{call}_result = {int(code)}; print(failure())", CUDA_VISIBLE_DEVICES="7")
    assert [part for part in parts if part not in message] == []


def test_with_sync_a_fault_names_its_kernel(run):
    code = "state.synchronize_result = 700; print(failure() or 'null')"
    assert run(code) is None
    assert "fill on cuda:0 (stand-in, sm_89, driver CUDA 13.0) faulted" in run(code, JITCACHE_SYNC=1)


@pytest.mark.parametrize("by", ["kernel.compile()", "state.init_result = 3"], ids=["jitcache", "another library"])
def test_a_fork_after_cuda_was_initialised_is_explained(run, by):
    assert "before this process was forked" in run(f"{by}\nif os.fork(): os.wait()\nelse: print(failure())")


def test_compiling_for_a_named_target_leaves_a_fork_free_to_use_the_gpu(run):
    assert run("kernel.compile(89)\nif os.fork(): os.wait()\nelse: print(failure() or state.launches)") == 1
