"""Host time for one launch of a kernel with three arrays and two scalars, beside the peers'.

By default the driver is a stand-in that does nothing, and each path must deliver the right bytes to it.
With --real it is the machine's own, and each path must give the right result.
"""

import argparse
import ctypes
import functools
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import standin
import torch
import triton
import triton.language as tl

import jitcache
from jitcache.runtime import devices, fast

SIZE, FACTOR = 256, 2.0
SOURCE = """
extern "C" __global__ void axpy(float* out, const float* x, const float* y, float a, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = a * x[threadIdx.x] + y[threadIdx.x];
}"""
TARGETS = [
    ("jitcache, torch tensors", "CuPy RawKernel", 0.35),
    ("jitcache, torch tensors", "Triton JITFunction", 0.1),
    ("jitcache, CuPy arrays", "CuPy RawKernel", 0.75),
    ("jitcache rmsnorm(x, w, out=y)", "Triton JITFunction", 0.3),
]


@triton.jit
def axpy(out, x, y, a, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def without_a_gpu() -> Any:
    """Tell each library that there is an sm_89, whose memory is the host's."""
    from triton.backends.nvidia.driver import CudaDriver

    cupy = standin.import_cupy()
    cupy.cuda.compiler._get_arch = lambda: "89"
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = (lambda: 0), (lambda device: 0)
    driver.get_device_capability = lambda device: (8, 9)
    triton.runtime.driver.set_active(driver)
    host = devices.host()
    host.memory_is_the_hosts = True
    ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(ctypes.c_void_p(host.device().primary.handle))  # as torch would
    return cupy


class Paths:
    """Each way to launch, written as its users would, and a check that it did."""

    def __init__(self, real: bool) -> None:
        self.real = real
        cupy = __import__("cupy") if real else without_a_gpu()
        out, x, y = self.tensors = [torch.rand(SIZE, device="cuda" if real else "cpu") for _ in range(3)]
        memories = [cupy.cuda.UnownedMemory(each.data_ptr(), each.nbytes, each, 0) for each in self.tensors]
        c_out, c_x, c_y = (cupy.ndarray(SIZE, "f4", cupy.cuda.MemoryPointer(each, 0)) for each in memories)
        kernel, rmsnorm, raw = jitcache.from_source(SOURCE), jitcache.get("rmsnorm"), cupy.RawKernel(SOURCE, "axpy")
        factor, size = cupy.float32(FACTOR), cupy.int32(SIZE)
        untaught = jitcache.from_source(SOURCE)

        def in_python() -> None:
            fast.available = False
            untaught[1, SIZE](out, x, y, FACTOR, SIZE)
            fast.available = True

        self.launches: dict[str, Callable[[], object]] = {
            "jitcache, torch tensors": lambda: kernel[1, SIZE](out, x, y, FACTOR, SIZE),
            "jitcache, CuPy arrays": lambda: kernel[1, SIZE](c_out, c_x, c_y, FACTOR, SIZE),
            "jitcache rmsnorm(x, w, out=y)": lambda: rmsnorm(x, y, out=out),
            "jitcache without its C extension": in_python,
            "CuPy RawKernel": lambda: raw((1,), (SIZE,), (c_out, c_x, c_y, factor, size)),
            "CuPy RawKernel, boxing its scalars": lambda: raw(
                (1,), (SIZE,), (c_out, c_x, c_y, cupy.float32(FACTOR), cupy.int32(SIZE))
            ),
            "Triton JITFunction": lambda: axpy[(1,)](out, x, y, FACTOR, SIZE, BLOCK=SIZE),
        }

    def verify(self, name: str) -> None:
        out, x, y = self.tensors
        expected = [struct.pack("<Q", each.data_ptr()) for each in self.tensors]
        if "rmsnorm" not in name:
            expected += [struct.pack("<f", FACTOR), struct.pack("<i", SIZE)]
        for _ in range(3):  # the first launches take other routes
            if self.real:
                out.zero_()
                self.launches[name]()
                right = torch.nn.functional.rms_norm(x, [SIZE], y, 1e-6) if "rmsnorm" in name else FACTOR * x + y
                torch.testing.assert_close(out, right)
            else:
                state = standin.state()
                state.expect(*map(len, expected))
                ctypes.memset(state.arguments, 0, ctypes.sizeof(state.arguments))
                self.launches[name]()
                assert state.delivered() == expected, f"{name} did not deliver its arguments"
                state.expect()

    def microseconds(self, name: str, count: int) -> float:
        launch = self.launches[name]
        if self.real:
            torch.cuda.synchronize()  # a full queue would make this the GPU's time
        in_python, started = jitcache.stats()["python_launches"], time.perf_counter()
        for _ in range(count):
            launch()
        elapsed, in_python = time.perf_counter() - started, jitcache.stats()["python_launches"] - in_python
        assert in_python == (count if "without" in name else 0), f"{name} made {in_python} launches in Python"
        return 1e6 * elapsed / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--under-standin", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not fast.available:
        sys.exit("The C extension was not built.")
    if not (options.real or options.under_standin):
        with tempfile.TemporaryDirectory() as folder:
            names = ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "JITCACHE_DIR", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR")
            environment = os.environ | dict.fromkeys(names, str(standin.build(Path(folder))))
            sys.exit(subprocess.run([sys.executable, *sys.argv, "--under-standin"], env=environment).returncode)
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default, which it warns about
    paths = Paths(options.real)
    for name in paths.launches:
        paths.verify(name)
    timers = {
        name: functools.partial(paths.microseconds, name, 100 if options.real else 1000) for name in paths.launches
    }
    times = harness.interleaved(timers, options.rounds)
    harness.table(["", "Host time (µs)"], [[name, f"{each:.2f}"] for name, each in times.items()])
    if options.rounds > 1 and not options.real:
        harness.save("launch", times)
    for ours, theirs, target in TARGETS:
        harness.at_most(f"{ours} against {theirs}", times[ours] / times[theirs], target)


if __name__ == "__main__":
    main()
