"""Arrays seen as rows, for the kernels that use `Rows` from kernels_src/include/rows.cuh."""

import math
import struct

from jitcache.driver_api import MAX_GRID
from jitcache.ops.call import Call
from jitcache.runtime.arrays import Array

VECTOR_BYTES = 16
MAX_RANK = 4
WARP = 32
THREADS = 256  # in a block, unless a row needs more


def describe(call: Call, name: str, *arrays: Array) -> bytes:
    """The `Rows` of arrays whose leading dimensions agree, merged wherever all their strides allow."""
    levels: list[tuple[int, list[int]]] = []  # innermost first: a size, and each array's stride
    for axis in reversed(range(len(arrays[0].shape) - 1)):
        size, strides = arrays[0].shape[axis], [array.strides[axis] for array in arrays]
        if levels and strides == [levels[-1][0] * inner for inner in levels[-1][1]]:
            levels[-1] = (levels[-1][0] * size, levels[-1][1])
        elif size != 1:
            levels.append((size, strides))
    call.require(len(levels) <= MAX_RANK, name, f"has more than {MAX_RANK} leading dimensions that do not merge")
    padded = levels + [(1, [0] * len(arrays))] * (MAX_RANK - len(levels))
    numbers = [
        count(arrays[0]),
        max(len(levels), 1),
        *(n for size, strides in padded for n in (size, *strides)),
    ]
    return struct.pack(f"<{len(numbers)}q", *numbers)


def count(array: Array) -> int:
    return math.prod(array.shape[:-1])


def aligned(*arrays: Array | None) -> bool:
    """Whether every row of every array is whole 16-byte vectors."""
    return all(
        array.address % VECTOR_BYTES == 0
        and all(
            elements * array.itemsize % VECTOR_BYTES == 0
            for size, elements in zip(array.shape, (*array.strides[:-1], array.shape[-1]), strict=True)
            if size > 1
        )
        and array.shape[-1] > 1
        for array in arrays
        if array
    )


def packs(array: Array, wide: bool) -> int:
    """The accesses that one row takes."""
    return array.shape[-1] * array.itemsize // VECTOR_BYTES if wide else array.shape[-1]


def spread(count: int, items: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block for `along_row`: a thread for each item of each of `count` rows."""
    threads = min(1 << (items - 1).bit_length(), THREADS)
    grid = ceil_div(count, THREADS // threads), min(ceil_div(items, threads), MAX_GRID[1])
    return grid, (threads, THREADS // threads)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
