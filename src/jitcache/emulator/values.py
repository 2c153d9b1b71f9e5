"""PTX's types as NumPy's, and its literals.

A value is an array with an element for each lane, or with one element when all lanes agree.
"""

import functools
import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.ptx import type_bits

Values = NDArray[Any]

WARP = 32

SIGNED = ("s8", "s16", "s32", "s64")
UNSIGNED = ("u8", "u16", "u32", "u64")
INTEGERS = (*SIGNED, *UNSIGNED)
BITS = ("b8", "b16", "b32", "b64")
HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f16x2", "bf16x2", "f32", "f32x2", "f64")
SCALARS = (*INTEGERS, *BITS, *FLOATS)


@functools.cache
def dtype(kind: str) -> np.dtype[Any]:
    """Floating-point values travel as their bits; `formats` gives them meaning."""
    if kind == "pred":
        return np.dtype(bool)
    if type_bits(kind) not in (8, 16, 32, 64):
        raise UnsupportedError(f"the type .{kind}")
    return np.dtype(f"{'i' if kind in SIGNED else 'u'}{type_bits(kind) // 8}")


def cast(values: Values, to: np.dtype[Any]) -> Values:
    """Reinterpret, truncate, or extend by the source's sign."""
    if values.dtype == to:
        return values
    return values.view(to) if values.itemsize == to.itemsize else values.astype(to)


def literal(text: str, kind: str) -> Values:
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        number = int(text[2:], 16)
        if kind in ("f32", "f64") and (len(text) - 2) * 4 != type_bits(kind):
            number = _float_bits(struct.unpack(">" + text[1].lower(), bytes.fromhex(text[2:]))[0], kind)
    elif kind in ("f32", "f64") and re.fullmatch(r"-?[\d.]+([eE][-+]?\d+)?", text):
        number = _float_bits(float(text), kind)
    elif match := re.fullmatch(r"(-?)(0[xX][0-9a-fA-F]+|0[bB][01]+|[1-9]\d*|(0[0-7]*))U?", text):
        number = int(match[1] + match[2], 8 if match[3] else 0)
    else:
        raise UnsupportedError(f"the operand `{text}`")
    return np.array([number % 2**64], np.uint64).astype(dtype(kind))


def _float_bits(number: float, kind: str) -> int:
    return int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", number), "little")


def columns(rows: Values) -> list[Values]:
    return [np.ascontiguousarray(column) for column in rows.T]


def join(parts: list[Values]) -> Values:
    """Pack equal-width values into wider ones; the first is the lowest."""
    rows = np.stack(np.broadcast_arrays(*parts), axis=1)
    return rows.view(f"u{rows.itemsize * len(parts)}")[:, 0]


def split(values: Values, count: int) -> list[Values]:
    return columns(np.ascontiguousarray(values).view(f"u{values.itemsize // count}").reshape(-1, count))
