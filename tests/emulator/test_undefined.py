"""A shuffle from a lane that takes no part, or a load from unwritten shared memory, is a fault only if its value is used."""

import numpy as np
import pytest

import jitcache
from jitcache import LaunchError

pytestmark = pytest.mark.usefixtures("emulator")
SUM = "for (int d = FIRST; d; d /= 2) v += __shfl_down_sync(0xf, v, d);"
GOOD, BAD = SUM.replace("FIRST", "2"), SUM.replace("FIRST", "16")
OTHER = "const T o = __shfl_down_sync(0xf, v, 1);"  # undefined in lane 3


def run(body, kind):
    """Lanes 0 to 3 of a warp run `body`, with `v` from 1 to 4."""
    x = np.arange(1, 5, dtype={"int": "i4", "float": "f4", "double": "f8"}[kind])
    start = "__shared__ T s[4]; const int t = threadIdx.x; if (t >= 4) return; T v = x[t];"
    jitcache.from_source(f"using T = {kind}; __global__ void k(T* x) {{ {start} {body} }}")[1, 32](x)
    return x.tolist()


@pytest.mark.parametrize("kind", ["int", "float", "double"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{GOOD} if (t == 0) x[0] = v;", [10, 2, 3, 4]),
        (f"{GOOD} x[t] = __shfl_sync(0xf, v, 0);", [10] * 4),
        (f"{GOOD} s[t] = v; __syncwarp(0xf); x[t] = s[0];", [10] * 4),
        (f"{OTHER} x[t] = t < 3 ? o : 0;", [2, 3, 4, 0]),
        (f"{OTHER} x[t] = (t < 3) & (o > v);", [1, 1, 1, 0]),
        (f"{OTHER} x[t] = (t == 3) | (o < v);", [0, 0, 0, 1]),
        (
            "for (int d = 16; d; d /= 2) { T o = __shfl_down_sync(0xf, v, d); if (t + d < 4) v += o; } x[t] = v;",
            [10, 9, 7, 4],
        ),
    ],
    ids=["first lane", "broadcast", "unread in shared", "select", "and", "or", "guarded"],
)
def test_a_value_that_is_dropped_is_no_fault(body, expected, kind):
    assert run(body, kind) == expected


@pytest.mark.parametrize("kind", ["int", "float", "double"])
@pytest.mark.parametrize(
    ("body", "thread"),
    [
        (f"{BAD} if (t == 0) x[0] = v;", 0),
        (f"{GOOD} x[t] = v;", 1),
        (f"{GOOD} x[t] = __shfl_sync(0xf, v, 1);", 0),
        (f"{BAD} if (t == 0) atomicAdd(x, v);", 0),
        (f"{GOOD} s[t] = v; __syncwarp(0xf); x[t] = s[t / 2];", 2),
        (f"{OTHER} x[(int)o & 3] = 1;", 3),
        ("x[t] = __shfl_down_sync(~0u, v, 1);", 3),
    ],
    ids=["first lane", "other lanes", "broadcast", "atomic", "through shared", "address", "exited"],
)
def test_a_value_that_is_used_is_a_fault(body, thread, kind):
    with pytest.raises(LaunchError, match=rf"(?s)shuffle.* outside its mask.*in thread \({thread}, 0, 0\)"):
        run(body, kind)


UNWRITTEN = "if (t < 3) s[t] = v; __syncwarp(0xf); const T o = ((volatile T*)s)[t];"  # undefined in lane 3


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x[t] = t < 3 ? o : 0;", [1, 2, 3, 0]),
        ("const T q = o > 1 ? 6 / o : 9; __syncwarp(0xf); if (t < 3) x[t] = q;", [9, 3, 2, 4]),
        ("__syncwarp(0xf); s[3 - t] = 2 * o; __syncwarp(0xf); x[t] = s[t | 1];", [6, 6, 2, 2]),
    ],
    ids=["select", "branch around a division", "through shared"],
)
def test_unwritten_memory_that_is_dropped_is_no_fault(body, expected):
    assert run(UNWRITTEN + body, "float") == expected


@pytest.mark.parametrize(
    "body",
    [
        "x[t] = o + 1;",
        "if (o > 0) x[t] = 1;",
        "const T q = ((volatile T*)x)[o & 3]; if (t < 3) x[t] = q;",
        "x[t] = __any_sync(0xf, o > 2);",
        "volatile T a[2]; a[t & 1] = o; x[t] = a[v & 1];",
        "__syncwarp(0xf); s[t] = o; __syncwarp(0xf); x[t] = ((volatile T*)s)[t];",
        "atomicAdd(s + t, 1);",
    ],
    ids=["stored", "branch", "address", "vote", "local memory", "through shared", "atomic"],
)
def test_unwritten_memory_that_is_used_is_a_fault(body):
    with pytest.raises(LaunchError, match=r"(?s)uninitialised shared.*in thread \(3, 0, 0\)"):
        run(UNWRITTEN + body, "int")


def test_cub_reduces_the_valid_threads_of_a_smaller_block():
    out = np.zeros(1, np.float32)
    jitcache.from_source("""#include <cub/block/block_reduce.cuh>
        __global__ void k(float* out) {
          __shared__ cub::BlockReduce<float, 1024>::TempStorage storage;
          const float sum = cub::BlockReduce<float, 1024>(storage).Sum(float(threadIdx.x), blockDim.x);
          if (threadIdx.x == 0) *out = sum;
        }""")[1, 256](out)
    assert out[0] == sum(range(256))


PART_TILE = """
__global__ void k(float* out, int rows, int columns, int stored_rows, int stored_columns) {
  __shared__ alignas(16) unsigned a[16][8], b[8][8];
  const int t = threadIdx.x;
  for (int i = t; i < 8 * rows; i += 32) a[i / 8][i % 8] = 0x3c003c00;  // two float16 ones
  for (int i = t; i < 8 * columns; i += 32) b[i / 8][i % 8] = 0x3c003c00;
  __syncwarp();
  unsigned x[4];
  float d[4] = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(&a[t % 16][t / 16 * 4]) : "memory");
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(b[t / 4][t % 4]), "r"(b[t / 4][t % 4 + 4]));
  for (int i = 0; i < 4; ++i) {
    const int row = t / 4 + i / 2 * 8, column = t % 4 * 2 + i % 2;
    if (row < stored_rows && column < stored_columns) out[8 * row + column] = d[i];
  }
}"""


def test_a_product_of_part_of_a_tile_spoils_just_the_other_rows_and_columns():
    kernel, out = jitcache.from_source(PART_TILE), np.zeros((16, 8), np.float32)
    kernel[1, 32](out, 11, 5, 11, 5)
    np.testing.assert_array_equal(out, np.pad(np.full((11, 5), 16), ((0, 5), (0, 3))))
    for stored in ((12, 5), (11, 6)):
        with pytest.raises(LaunchError, match="uninitialised shared memory"):
            kernel[1, 32](out, 11, 5, *stored)
