"""Floating-point formats: from bits to float64, and back under each rounding mode."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitcache.emulator.values import Values

ROUNDINGS: dict[str, Callable[[Values], Values]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda values: np.trunc(values + np.copysign(0.5, values)),
}


class Format(NamedTuple):
    name: str
    fraction_bits: int
    min_exponent: int
    largest: float

    def decode(self, bits: Values, flush: bool = False) -> Values:
        if self.name in ("e4m3", "e5m2"):
            values = _all_bytes(self)[bits]
        elif self.name == "bf16":
            values = (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        else:
            values = bits.view(f"f{bits.itemsize}").astype(np.float64)
        return self._flushed(values) if flush else values

    def encode(self, values: Values, rounding: str = "rn", flush: bool = False) -> Values:
        """For f64 the caller has rounded already."""
        if self.name != "f64" and (flush or rounding != "rn" or self.name not in ("f32", "f16")):
            values = self.round(values, rounding)
        if flush:
            values = self._flushed(values)
        if self.name == "f64":
            return values.view(np.uint64)
        if self.name in ("f32", "tf32"):
            return np.where(np.isnan(values), np.uint32(0x7FFFFFFF), values.astype(np.float32).view(np.uint32))
        if self.name == "f16":
            bits = values.astype(np.float16).view(np.uint16)
        elif self.name == "bf16":
            bits = (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        else:
            magnitude = np.searchsorted(_all_bytes(self)[:128], np.abs(values))
            bits = (magnitude | np.signbit(values) << 7).astype(np.uint8)
        return np.where(np.isnan(values), bits.dtype.type(np.iinfo(bits.dtype).max >> 1), bits)

    def round(self, values: Values, rounding: str) -> Values:
        step = np.maximum(np.frexp(values)[1] - 1, self.min_exponent) - self.fraction_bits
        rounded: Values = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -step)), step)
        overflowed = (np.abs(rounded) > self.largest) & np.isfinite(values)
        inward = values > 0 if rounding == "rm" else values < 0 if rounding == "rp" else rounding == "rz"
        return np.where(overflowed, np.copysign(np.where(inward, self.largest, np.inf), values), rounded)

    def _flushed(self, values: Values) -> Values:
        return np.where(np.abs(values) < 2.0**self.min_exponent, np.copysign(0.0, values), values)


FORMATS = {
    each.name: each
    for each in (
        Format("f64", 52, -1022, float(np.finfo(np.float64).max)),
        Format("f32", 23, -126, float(np.finfo(np.float32).max)),
        Format("tf32", 10, -126, (2 - 2**-10) * 2.0**127),
        Format("bf16", 7, -126, (2 - 2**-7) * 2.0**127),
        Format("f16", 10, -14, 65504.0),
        Format("e4m3", 3, -6, 448.0),
        Format("e5m2", 2, -14, 57344.0),
    )
}


def of(kind: str) -> Format:
    return FORMATS[kind.removesuffix("x2")]


@functools.cache
def _all_bytes(form: Format) -> Values:
    """The value of each of an 8-bit format's 256 codes."""
    exponent, fraction = np.divmod(np.arange(128), 1 << form.fraction_bits)
    significand = fraction + (exponent > 0) * (1 << form.fraction_bits)
    values = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + form.min_exponent - form.fraction_bits)
    values = np.where(values > form.largest, np.where(fraction == 0, np.inf, np.nan), values)
    return np.concatenate([values, -values])
