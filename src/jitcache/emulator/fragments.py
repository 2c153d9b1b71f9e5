"""Fragments: how a warp holds a matrix in its registers.

The right-hand operand is held transposed, so that K runs along the rows of both.
"""

import functools
from typing import NamedTuple

import numpy as np

from jitcache.emulator import formats
from jitcache.emulator.values import WARP, Values

BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "u8": 1, "f32": 4, "s32": 4, "f64": 8}


class Fragment(NamedTuple):
    """A matrix in tiles of 8 rows, taken down its columns first. Lane 4g + t holds part t of row g of each tile."""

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

    def registers(self, matrices: Values) -> Values:
        """The reverse of `matrices`, which rounds once."""
        values = _by_lane(matrices, self.part)
        if self.kind == "s32":
            return values.astype(np.int64).astype(np.uint32)
        return values.astype(f"f{BYTES[self.kind]}").view(f"u{max(BYTES[self.kind], 4)}")


class QuadPairFragment(NamedTuple):
    """Volta's four matrices of 8 rows, one in each quad pair: lanes 4q to 4q + 3, and the lanes 16 above those.

    Every size is a power of two, so a layout is an order of bits. For an element of a warp, h is bit 4 of its lane, q
    and p are bits 3 and 2, t and s are bits 1 and 0, and k, j and i are the bits of its index within the lane.
    """

    kind: str
    held: str  # the bits that give an element's place in the registers, highest first
    placed: str  # the same bits, as they give its quad pair, its row and its column

    @classmethod
    def operand(cls, k_major: bool) -> "QuadPairFragment":
        """A lane holds a row if `k_major`, and else half a column."""
        return cls("f16", "hqptsji", "qphtsji" if k_major else "qphjits")

    @classmethod
    def accumulator(cls, kind: str) -> "QuadPairFragment":
        return cls(kind, "hqptskji", "qphtskji" if kind == "f16" else "qphjskti")

    @property
    def register_type(self) -> str:
        return "b32"

    @property
    def register_count(self) -> int:
        return 2 ** len(self.held) * BYTES[self.kind] // WARP // 4

    def matrices(self, registers: Values) -> Values:
        """From a row of registers for each lane, to a float64 matrix for each quad pair."""
        elements = registers.view(f"f{BYTES[self.kind]}").reshape(len(registers) // WARP, -1)
        placed = elements.take(_reordering(self.held, self.placed), axis=1)
        return placed.astype(np.float64).reshape(len(registers) // 8, 8, -1)

    def registers(self, matrices: Values) -> Values:
        """The reverse of `matrices`, which rounds once."""
        elements = matrices.astype(f"f{BYTES[self.kind]}").reshape(len(matrices) // 4, -1)
        held = elements.take(_reordering(self.placed, self.held), axis=1)
        return held.view(np.uint32).reshape(-1, self.register_count)


@functools.cache
def _reordering(old: str, new: str) -> Values:
    """For each index whose bits are in the new order, the same element's index in the old order."""
    return np.arange(2 ** len(old)).reshape((2,) * len(old)).transpose([old.index(bit) for bit in new]).ravel()


def _by_lane(matrices: Values, part: int) -> Values:
    count, rows, _ = matrices.shape
    tiles = matrices.reshape(count, rows // 8, 8, -1, 4, part)
    return np.ascontiguousarray(tiles.transpose(0, 2, 4, 3, 1, 5)).reshape(count * WARP, -1)


@functools.cache
def _places(rows: int, columns: int, part: int) -> Values:
    return _by_lane(np.arange(rows * columns).reshape(1, rows, columns), part)
