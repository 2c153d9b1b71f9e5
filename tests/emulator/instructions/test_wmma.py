import numpy as np
import pytest
import torch
from support.devices import Emulated, on

import jitcache

# One tile of D = A B + 2 C. Every matrix has rows of 48 elements in memory, of which it uses the first few.
TILE = """
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;

__global__ void tile(const void* a, const void* b, void* c, int offset) {
  fragment<matrix_a, M, N, K, IN, A_LAYOUT> left;
  fragment<matrix_b, M, N, K, IN, B_LAYOUT> right;
  fragment<accumulator, M, N, K, OUT> total;
  load_matrix_sync(left, (const STORED*)a + offset, 48);
  load_matrix_sync(right, (const STORED*)b, 48);
  load_matrix_sync(total, (OUT*)c, 48, mem_row_major);
  for (int i = 0; i < total.num_elements; ++i) total.x[i] += total.x[i];
  mma_sync(total, left, right, total);
  store_matrix_sync((OUT*)c + 48 * 48, total, 48, mem_col_major);
}
"""
TYPES = {
    "half": torch.float16,
    "nv_bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "int": torch.int32,
}
SHAPES = [(16, 16, 16), (32, 8, 16), (8, 32, 16)]


def multiply(device, stored, out, shape, layouts=("row", "col"), threads=32, offset=0):
    (m, n, k), generator = shape, torch.Generator().manual_seed(0)
    low, high = {"signed char": (-128, 128), "unsigned char": (0, 256)}.get(stored, (-4, 5))  # all sums are exact
    a, b, c = (torch.randint(low, high, (48, 48), generator=generator) for _ in range(3))
    defines = {"M": m, "N": n, "K": k, "STORED": stored, "OUT": out}
    defines |= {"IN": "precision::tf32" if stored == "float" else stored}
    defines |= {"A_LAYOUT": f"{layouts[0]}_major", "B_LAYOUT": f"{layouts[1]}_major"}
    operands = [
        device.put((x if how == "row" else x.T).to(TYPES[stored])) for x, how in zip((a, b), layouts, strict=True)
    ]
    results = device.put(torch.stack([c, torch.zeros_like(c)]).to(TYPES[out]))
    jitcache.from_source(TILE, defines=defines)[1, threads](*operands, results, offset)
    expected = np.zeros((48, 48))
    expected[:m, :n] = a[:m, :k] @ b[:k, :n] + 2 * c[:m, :n]
    np.testing.assert_array_equal(results[1].T.cpu().double(), expected)


@on(80)
@pytest.mark.parametrize(
    ("stored", "out", "shape", "layouts"),
    [
        *(("half", "float", shape, ("row", "row")) for shape in SHAPES),
        ("half", "half", SHAPES[1], ("col", "col")),
        ("nv_bfloat16", "float", SHAPES[2], ("col", "row")),
        ("signed char", "int", SHAPES[1], ("row", "col")),
        ("unsigned char", "int", SHAPES[2], ("col", "row")),
        ("float", "float", (16, 16, 8), ("row", "col")),
        ("double", "double", (8, 8, 4), ("col", "row")),
    ],
    ids=str,
)
def test_a_tile_gives_numpys_answer(device, stored, out, shape, layouts):
    multiply(device, stored, out, shape, layouts)


@on(70)
def test_volta_has_it_for_halves(device):
    multiply(device, "half", "half", SHAPES[0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [({"threads": 16}, "all 32 threads"), ({"offset": 4}, "misaligned matrix"), ({"offset": 48 * 40}, "out-of-bounds")],
)
def test_a_misuse_is_reported(lasting_cache, mistake, message):
    with pytest.raises(jitcache.LaunchError, match=message):
        multiply(Emulated(80), "half", "float", SHAPES[0], ("row", "row"), **mistake)
