"""Host time for the calls that users write, on cuda:0 tensors, beside torch's own op, Triton and CuPy.

It needs a CUDA build of torch. By default the driver and the runtime are stand-ins that do nothing, and each path must
deliver the right bytes to them. With --real they are the machine's own, and each path must give the right result.
"""

import argparse
import ctypes
import functools
import itertools
import os
import struct
import sys
import time
from collections.abc import Callable

import harness
import numpy as np
import torch
import triton
import triton.language as tl
from support import standin
from torch.nn import functional

import jitcache
from jitcache import counters, pointer
from jitcache.runtime import fastpath

SIZE, FACTOR = 256, 2.0
SOURCE = """
extern "C" __global__ void axpy(float* out, const float* x, const float* y, float a, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = a * x[threadIdx.x] + y[threadIdx.x];
}"""
# The same sum, through a struct of 30 fields such as Mamba's kernels take, and through torch's accessors.
WITH_STRUCT = """
struct Params {
  void *out, *x, *y, *z, *weight, *bias, *state, *indices;
  long long out_batch, out_row, x_batch, x_row, y_batch, y_row, z_batch, z_row, weight_row, state_batch, state_row;
  int batch, dim, n, width, groups, chunks;
  float a, epsilon;
  bool causal, silu, has_bias;
};
__global__ void axpy(Params p) {
  const int i = threadIdx.x;
  if (i < p.n) ((float*)p.out)[i] = p.a * ((float*)p.x)[i] + ((float*)p.y)[i];
}"""
WITH_ACCESSORS = """
#include <torch/extension.h>
using Matrix = torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits>;
__global__ void axpy(Matrix out, const Matrix x, const Matrix y, float a) {
  if (threadIdx.x < out.size(1)) out[0][threadIdx.x] = a * x[0][threadIdx.x] + y[0][threadIdx.x];
}"""

TORCH, TRITON = "torch's rms_norm", "Triton JITFunction"
RMSNORM, NEW_SHAPE = 'get("rmsnorm")(x, w)', "the same, on a new shape"
STRUCT, ACCESSORS = "kernel, a struct of 30 fields", "kernel, three accessors"
TARGETS = [
    (RMSNORM, TORCH, 1),
    (NEW_SHAPE, TORCH, 12),
    *((f"kernel, {each}", TORCH, 0.5) for each in ("tensors", "addresses", "NumPy scalars")),
    ("kernel, CuPy arrays", "CuPy RawKernel", 0.75),
    (STRUCT, TORCH, 1),
    (ACCESSORS, TORCH, 1),
]


@triton.jit
def axpy(out, x, y, a, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def params(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> dict[str, object]:
    """A new dict for each launch, with eight tensors."""
    return {
        "out": out, "x": x, "y": y, "z": x, "weight": y, "bias": x, "state": y, "indices": x,
        "out_batch": 1, "out_row": 2, "x_batch": 3, "x_row": 4, "y_batch": 5, "y_row": 6, "z_batch": 7, "z_row": 8,
        "weight_row": 9, "state_batch": 10, "state_row": 11,
        "batch": 1, "dim": 1, "n": SIZE, "width": 4, "groups": 1, "chunks": 1,
        "a": FACTOR, "epsilon": 1e-6, "causal": True, "silu": False, "has_bias": True,
    }  # fmt: skip


class Paths:
    """Each way to launch, written as its users would, and a check that it did."""

    def __init__(self, real: bool, new_shapes: int) -> None:
        self.real = real
        cupy = __import__("cupy") if real else standin.import_cupy()
        out, x, y = self.tensors = [torch.rand(SIZE, device="cuda") for _ in range(3)]
        memories = [cupy.cuda.UnownedMemory(each.data_ptr(), each.nbytes, each, 0) for each in self.tensors]
        c_out, c_x, c_y = (cupy.ndarray(SIZE, "f4", cupy.cuda.MemoryPointer(each, 0)) for each in memories)
        at_out, at_x, at_y = (each.data_ptr() for each in self.tensors)
        kernel, raw = jitcache.from_source(SOURCE), cupy.RawKernel(SOURCE, "axpy")
        factor, size = np.float32(FACTOR), np.int32(SIZE)
        # One row, whose stride has never been seen before, so that every call does the same work on the device.
        novel = iter([x.as_strided((1, SIZE), (SIZE + 4 * step, 1)) for step in range(1, new_shapes + 1)])
        out_row, row, y_row = (each[None] for each in self.tensors)
        with_struct, with_accessors = jitcache.from_source(WITH_STRUCT), jitcache.from_source(WITH_ACCESSORS)
        self.launches: dict[str, Callable[[], object]] = {
            TORCH: lambda: functional.rms_norm(row, (SIZE,), y, 1e-6),
            RMSNORM: lambda: jitcache.get("rmsnorm")(row, y),
            NEW_SHAPE: lambda: jitcache.get("rmsnorm")(next(novel), y),
            "kernel, tensors": lambda: kernel[1, SIZE](out, x, y, FACTOR, SIZE),
            "kernel, addresses": lambda: kernel[1, SIZE](pointer(at_out), pointer(at_x), pointer(at_y), FACTOR, SIZE),
            "kernel, NumPy scalars": lambda: kernel[1, SIZE](out, x, y, factor, size),
            "kernel, CuPy arrays": lambda: kernel[1, SIZE](c_out, c_x, c_y, FACTOR, SIZE),
            STRUCT: lambda: with_struct[1, SIZE](params(out, x, y)),
            ACCESSORS: lambda: with_accessors[1, SIZE](out_row, row, y_row, FACTOR),
            "CuPy RawKernel": lambda: raw((1,), (SIZE,), (c_out, c_x, c_y, factor, size)),
            TRITON: lambda: axpy[(1,)](out, x, y, FACTOR, SIZE, BLOCK=SIZE),
        }

    def verify(self, name: str) -> None:
        out, x, y = self.tensors
        is_norm = name in (TORCH, RMSNORM, NEW_SHAPE)
        for _ in range(3):  # the first launches take other routes
            if self.real:
                out.zero_()
                result = self.launches[name]()
                right = x * (x.square().mean() + 1e-6).rsqrt() * y if is_norm else FACTOR * x + y
                torch.testing.assert_close(result[0] if is_norm else out, right)
            elif name != TORCH:  # whose launches go to the runtime, and not to the driver
                state = standin.state()
                state.expect(*map(len, self.expected(name, out)))
                ctypes.memset(state.arguments, 0, ctypes.sizeof(state.arguments))
                result = self.launches[name]()
                expected = self.expected(name, result if is_norm else out)
                assert state.delivered() == expected, f"{name} did not deliver its arguments"
                state.expect()

    def expected(self, name: str, out: torch.Tensor) -> list[bytes]:
        """The arguments that the driver must get, or the first of them for an operator."""
        _, x, y = self.tensors
        if name == STRUCT:
            values = [each.data_ptr() if torch.is_tensor(each) else each for each in params(out, x, y).values()]
            return [struct.pack("@8P11q6i2f3?0P", *values)]
        addresses, factor = [struct.pack("<Q", each.data_ptr()) for each in (out, x, y)], struct.pack("<f", FACTOR)
        if name == ACCESSORS:
            return [*(each + struct.pack("<4i", 1, SIZE, SIZE, 1) for each in addresses), factor]
        return addresses if name in (RMSNORM, NEW_SHAPE) else [*addresses, factor, struct.pack("<i", SIZE)]

    def microseconds(self, name: str, count: int) -> float:
        launch = self.launches[name]
        launch()
        torch.cuda.synchronize()  # a full queue would make this the GPU's time
        before, started = counters.value("python_launches"), time.perf_counter()
        for _ in itertools.repeat(None, count):
            launch()
        elapsed, in_python = time.perf_counter() - started, counters.value("python_launches") - before
        assert in_python == (count if name == NEW_SHAPE else 0), f"{name}: {in_python} launches in Python"
        return 1e6 * elapsed / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--preloaded", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (fastpath.available and torch.version.cuda):
        sys.exit("This needs the C extension, and a CUDA build of torch.")
    if not (options.real or options.preloaded):
        sys.exit(harness.rerun_over_standins())
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default, which it warns about
    count = 100 if options.real else 1000
    paths = Paths(options.real, new_shapes=options.rounds * (count + 1) + 3)
    for name in paths.launches:
        paths.verify(name)
    timers = {name: functools.partial(paths.microseconds, name, count) for name in paths.launches}
    times = harness.interleaved(timers, options.rounds)
    rows = [[name, f"{each:.2f}", f"{each / times[TORCH]:.2f}x"] for name, each in times.items()]
    harness.table([f"torch {torch.__version__}, Triton {triton.__version__}", "µs", "Over torch's op"], rows)
    if options.rounds > 1 and not options.real:
        harness.save("launch", times)
    for ours, theirs, target in TARGETS:
        harness.at_most(f"{ours} against {theirs}", times[ours] / times[theirs], target)


if __name__ == "__main__":
    main()
