"""Move NumPy values to a device and back, in dtypes that NumPy may not have."""

import numpy as np

from jitcache import dtypes
from jitcache.emulator.formats import FORMATS
from jitcache.emulator.values import Values
from jitcache.runtime.buffers import Buffer
from jitcache.runtime.devices import Device

_FORMATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float8_e4m3fn": "e4m3"}
_TOLERANCES = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 1e-5, "int32": 0}  # an ulp; more for float32


class WrongResultError(Exception):
    pass


class Lab:
    def __init__(self, device: Device, dtype: str) -> None:
        self.device = device
        self.dtype = dtype
        self.random = np.random.default_rng(0)

    def upload(self, values: Values, dtype: str | None = None) -> Buffer:
        dtype = dtype or self.dtype
        bits = FORMATS[_FORMATS[dtype]].encode(values.astype(float)) if dtype in _FORMATS else values.astype(dtype)
        return Buffer(self.device, values.shape, dtype, bits.tobytes())

    def download(self, buffer: Buffer) -> Values:
        if buffer.dtype not in _FORMATS:
            return np.frombuffer(buffer.read(), buffer.dtype).reshape(buffer.shape)
        bits = np.frombuffer(buffer.read(), f"u{dtypes.ITEMSIZE[buffer.dtype]}").reshape(buffer.shape)
        return FORMATS[_FORMATS[buffer.dtype]].decode(bits)

    def rounded(self, values: Values, dtype: str) -> Values:
        return FORMATS[_FORMATS[dtype]].round(values, "rn")

    def normal(self, *shape: int, dtype: str | None = None) -> tuple[Buffer, Values]:
        """Random values on the device, and exactly the same in float64."""
        buffer = self.upload(self.random.standard_normal(shape), dtype)
        return buffer, self.download(buffer)

    def expect(self, buffer: Buffer, expected: Values, slack: float = 1e-6) -> None:
        actual = self.download(buffer)
        wrong = ~(np.abs(actual - expected) <= _TOLERANCES[buffer.dtype] * np.abs(expected) + slack)
        if wrong.any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            raise WrongResultError(
                f"{wrong.sum()} of {wrong.size} results of shape {buffer.shape} are wrong: "
                f"at {index} it gave {actual[index]:g}, not {expected[index]:g}."
            )
