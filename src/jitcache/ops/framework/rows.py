"""Arrays seen as rows, for the kernels that use `Rows` from kernels_src/include/rows.cuh."""

import math
import struct

from jitcache.driver_api import MAX_GRID
from jitcache.ops.framework.plan import Operand, Planner
from jitcache.templates.builtin import constant

VECTOR_BYTES = constant("include/pack.cuh", "kVectorBytes")
MAX_RANK = constant("include/rows.cuh", "kMaxRank")
WARP = constant("include/reduce.cuh", "kWarp")
THREADS = 256  # in a block, unless a row needs more


def describe(planner: Planner, name: str, *arrays: Operand) -> bytes:
    """Pack the `Rows` of arrays whose leading dimensions agree. Dimensions merge wherever all the strides allow."""
    shape = arrays[0].shape
    levels: list[list[int]] = []  # innermost first: a size, and then each array's stride
    for axis in range(len(shape) - 2, -1, -1):
        strides = [array.strides[axis] for array in arrays]
        if levels and strides == [levels[-1][0] * inner for inner in levels[-1][1:]]:
            levels[-1][0] *= shape[axis]
        elif shape[axis] != 1:
            levels.append([shape[axis], *strides])
    if len(levels) > MAX_RANK:
        raise planner.refuse(name, f"has more than {MAX_RANK} leading dimensions that do not merge")
    numbers = [count(arrays[0]), len(levels) or 1]
    for level in levels:
        numbers += level
    numbers += [1, *[0] * len(arrays)] * (MAX_RANK - len(levels))
    return struct.pack(f"{len(numbers)}q", *numbers)


def count(array: Operand) -> int:
    return math.prod(array.shape[:-1])


def aligned(*arrays: Operand | None) -> bool:
    """Whether every row of every array is whole 16-byte vectors."""
    for array in filter(None, arrays):
        per_vector, width = VECTOR_BYTES // array.itemsize, array.shape[-1]
        if array.misalignment or width % per_vector or not width:
            return False
        for axis in range(len(array.shape) - 1):
            if array.strides[axis] % per_vector and array.shape[axis] > 1:
                return False
    return True


def packs(array: Operand, vectorized: bool) -> int:
    """The accesses that one row takes."""
    return array.shape[-1] * array.itemsize // VECTOR_BYTES if vectorized else array.shape[-1]


def spread(count: int, items: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block for `along_row`: a thread for each item of each of `count` rows."""
    threads = min(1 << (items - 1).bit_length(), THREADS)
    grid = ceil_div(count, THREADS // threads), min(ceil_div(items, threads), MAX_GRID[1])
    return grid, (threads, THREADS // threads)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
