"""Compile, launch and check each operator on a device, with nothing but the driver and NumPy."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcache import dtypes
from jitcache.compiler.gpus import FP8_MMA
from jitcache.emulator.formats import FORMATS
from jitcache.emulator.values import Values
from jitcache.errors import JitCacheError
from jitcache.ops.framework.operator import AnyOperator
from jitcache.ops.registry import BUILTINS, Sample
from jitcache.runtime.buffers import Buffer
from jitcache.runtime.devices import Device

_FORMATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float8_e4m3fn": "e4m3"}
_TOLERANCES = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 1e-5, "int32": 0}  # an ulp; more for float32


class Outcome(NamedTuple):
    operator: str
    dtype: str
    device: str
    problem: str | None


class _BufferFactory:
    """Moves NumPy's values to a device and back, in dtypes that NumPy may not have."""

    xp = np

    def __init__(self, device: Device, dtype: str) -> None:
        self._device, self._dtype, self._random = device, dtype, np.random.default_rng(0)
        self.multiplies_fp8 = FP8_MMA in device.caps.features

    def normal(self, *shape: int, dtype: str | None = None, scale: float = 1) -> Buffer:
        return self.array(self._random.standard_normal(shape) * scale, dtype or self._dtype)

    def words(self, *shape: int) -> Buffer:
        return self.array(self._random.integers(1 << 32, size=shape), "int32")

    def array(self, values: Sequence[Any] | Values, dtype: str) -> Buffer:
        given = np.asarray(values)
        bits = FORMATS[_FORMATS[dtype]].encode(given.astype(float)) if dtype in _FORMATS else given.astype(dtype)
        return Buffer(self._device, given.shape, dtype, bits.tobytes())

    def exact(self, array: Buffer) -> Values:
        if array.dtype not in _FORMATS:
            return np.frombuffer(array.read(), array.dtype).reshape(array.shape).astype(np.int64)
        bits = np.frombuffer(array.read(), f"u{dtypes.ITEMSIZE[array.dtype]}").reshape(array.shape)
        return FORMATS[_FORMATS[array.dtype]].decode(bits)

    def rounded(self, values: Values, dtype: str | None = None) -> Values:
        return FORMATS[_FORMATS[dtype or self._dtype]].round(values, "rn")


def run(operator: AnyOperator, device: Device) -> Iterator[Outcome]:
    builtin = BUILTINS[operator.name]
    for dtype in map(str, operator.axes["dtype"].values):
        make = _BufferFactory(device, dtype)
        problems = (each for sizes in builtin.small for each in _problems(operator, builtin.sample(make, *sizes), make))
        try:
            problem = next(problems, None)
        except JitCacheError as error:
            problem = str(error)
        yield Outcome(operator.name, dtype, str(device), problem)


def _problems(operator: AnyOperator, sample: Sample, make: _BufferFactory) -> Iterator[str]:
    for expected, output in zip(sample.reference(), sample.outputs(operator), strict=True):
        actual = make.exact(output)
        wrong = ~(np.abs(actual - expected) <= _TOLERANCES[output.dtype] * np.abs(expected) + sample.slack)
        if wrong.any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            yield (
                f"{wrong.sum()} of {wrong.size} results of shape {output.shape} are wrong: "
                f"at {index} it gave {actual[index]:g}, not {expected[index]:g}."
            )
