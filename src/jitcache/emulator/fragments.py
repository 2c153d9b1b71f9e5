"""Fragments: how a warp holds a matrix in its registers.

A matrix is cut into tiles of 8 rows, taken down its columns first. Lane 4g + t holds part t of row g of each tile.
The right-hand operand is held transposed, so that K runs along the rows of both.
"""

import functools
from typing import NamedTuple

import numpy as np

from jitcache.emulator import formats
from jitcache.emulator.values import WARP, Values

BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "u8": 1, "f32": 4, "s32": 4, "f64": 8}


class Fragment(NamedTuple):
    kind: str
    rows: int
    columns: int
    part: int  # how many neighbours in a row one lane holds

    @classmethod
    def operand(cls, kind: str, rows: int, k: int) -> "Fragment":
        return cls(kind, rows, k, max(4 // BYTES[kind], 1))

    @classmethod
    def accumulator(cls, kind: str, m: int, n: int) -> "Fragment":
        return cls(kind, m, n, 2)

    @property
    def register_type(self) -> str:
        return "b64" if self.kind == "f64" else "b32"

    @property
    def register_count(self) -> int:
        return self.rows * self.columns * BYTES[self.kind] // WARP // max(BYTES[self.kind], 4)

    @property
    def places(self) -> Values:
        """For each lane, where its elements are in the row-major matrix."""
        return _places(self.rows, self.columns, self.part)

    def matrices(self, registers: Values) -> Values:
        """From a row of registers for each lane, to a float64 matrix for each warp."""
        if self.kind in ("s8", "u8", "s32"):
            values = registers.view(f"{'u' if self.kind == 'u8' else 'i'}{BYTES[self.kind]}").astype(np.float64)
        else:
            bits = registers & np.uint32(0xFFFFE000) if self.kind == "tf32" else registers.view(f"u{BYTES[self.kind]}")
            values = formats.FORMATS[self.kind].decode(bits)
        tiles = values.reshape(len(values) // WARP, 8, 4, -1, self.rows // 8, self.part)
        return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(-1, self.rows, self.columns)

    def registers(self, matrices: Values, saturate: bool = False) -> Values:
        """The reverse of `matrices`, which rounds once."""
        values = _by_lane(matrices, self.part)
        if self.kind == "s32":
            return (values.clip(-(2**31), 2**31 - 1) if saturate else values).astype(np.int64).astype(np.uint32)
        return values.astype(f"f{BYTES[self.kind]}").view(f"u{max(BYTES[self.kind], 4)}")


def _by_lane(matrices: Values, part: int) -> Values:
    count, rows, _ = matrices.shape
    tiles = matrices.reshape(count, rows // 8, 8, -1, 4, part)
    return np.ascontiguousarray(tiles.transpose(0, 2, 4, 3, 1, 5)).reshape(count * WARP, -1)


@functools.cache
def _places(rows: int, columns: int, part: int) -> Values:
    return _by_lane(np.arange(rows * columns).reshape(1, rows, columns), part)
