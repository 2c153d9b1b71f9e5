"""One call of an operator: its arguments described and checked, then its kernels launched."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jitcache.errors import ArgumentError, UnsupportedDeviceError
from jitcache.ops.variants import Facts, Ladder, Variant, select
from jitcache.runtime import arguments, devices
from jitcache.runtime.arrays import Array
from jitcache.runtime.devices import Device

FIRST_SM = 60


class Launch(NamedTuple):
    variant: Variant
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    arguments: Sequence[object]


class Call:
    """What a plan knows of its circumstances, and its means of refusing an argument by name."""

    def __init__(self, operator: str, device: Device) -> None:
        if device.sm < FIRST_SM:
            raise UnsupportedDeviceError(f"{operator} needs sm_{FIRST_SM} or later, so it cannot run on {device}.")
        self.operator = operator
        self.device = device

    def refuse(self, name: str, why: str) -> ArgumentError:
        return ArgumentError(f"{self.operator}: {name} {why}.")

    def require(self, condition: object, name: str, why: str) -> None:
        if not condition:
            raise self.refuse(name, why)

    def array(
        self, name: str, value: object, dtypes: Collection[str], shape: Sequence[int | None] | None = None
    ) -> Array:
        """An array on this device whose last dimension is dense. In `shape`, None stands for any size."""
        self.require(value is not None, name, "is needed for this call, but is None")
        if not isinstance(value, Array):
            raise self.refuse(name, f"must be a torch tensor or a CuPy array, not {type(value).__name__}")
        try:
            arguments.check_placement(value, self.device)
        except arguments.Mismatch as mismatch:
            raise self.refuse(name, str(mismatch)) from None
        self.require(value.dtype in dtypes, name, f"must be {' or '.join(dtypes)}, not {value.dtype}")
        self.require(value.shape, name, "must have at least one dimension")
        if shape is not None and not (
            len(shape) == len(value.shape) and all(a in (None, b) for a, b in zip(shape, value.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.refuse(name, f"must have the shape ({wanted}), not {value.shape}")
        dense = value.size == 0 or value.shape[-1] == 1 or value.strides[-1] == 1
        self.require(dense, name, f"must be contiguous in its last dimension, but has the strides {value.strides}")
        return value

    def output(self, name: str, value: object, dtypes: Collection[str], shape: Sequence[int | None] | None) -> Array:
        array = self.array(name, value, dtypes, shape)
        self.require(not array.readonly, name, "is read-only")
        reach = 1
        for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
            overlaps = array.size and size > 1 and stride < reach
            self.require(not overlaps, name, f"is written, but its elements overlap (strides {array.strides})")
            reach += stride * (size - 1)
        return array

    def refuse_overlaps(
        self, values: Mapping[str, object], written: Collection[str], in_place: tuple[str, str] | None
    ) -> None:
        """Refuse an output that lies over another array. Slices that only interleave are let through."""
        arrays = {name: value for name, value in values.items() if isinstance(value, Array)}
        spans = {name: array.span for name, array in arrays.items()}
        # The last output first, so that of two outputs the later is said to overlap the earlier.
        for name, other in itertools.product(reversed([each for each in arrays if each in written]), arrays):
            if name == other or max(spans[name].start, spans[other].start) >= min(spans[name].stop, spans[other].stop):
                continue
            first, second = arrays[name], arrays[other]
            may_be_same = (name, other) == in_place
            same = (first.address, first.shape, first.strides) == (second.address, second.shape, second.strides)
            if not (same and may_be_same) and not _interleaved(first, second):
                raise self.refuse(name, f"overlaps {other}" + (" without being the same view" if may_be_same else ""))

    def number(self, name: str, value: Any, least: float = -math.inf) -> float:
        is_number = hasattr(value, "__float__") and not isinstance(value, Array)
        self.require(
            is_number,
            name,
            f"must be a number, not {'an array' if isinstance(value, Array) else repr(value)}",
        )
        self.require(abs(value) < 3e38 and value >= least, name, f"cannot be {value}")
        return float(value)

    def integer(self, name: str, value: Any, least: int) -> int:
        self.require(
            hasattr(value, "__index__"),
            name,
            f"must be an integer, not {'an array' if isinstance(value, Array) else repr(value)}",
        )
        self.require(value >= least, name, f"must be at least {least}, not {value}")
        return int(value)

    def ladders(self, ladders: Callable[..., Sequence[Ladder]], **settings: object) -> Sequence[Ladder]:
        """The ladders for these values of the operator's axes, which are what a manifest records."""
        if manifest := devices.host().settings.record:
            from jitcache.artifacts import recording

            recording.note_operator(manifest, self.operator, settings)
        return ladders(**settings)

    def select(self, ladder: Ladder, **traits: bool) -> Variant:
        facts = Facts(self.device.sm, min(self.device.shared_limit, Facts.of(self.device.sm).shared_limit))
        return select(ladder, facts, [trait for trait, holds in traits.items() if holds])


def shape_of(array: Any, label: str, least_rank: int = 1) -> Any:
    """For sizing results before the plan has checked anything. torch.compile traces this."""
    shape = getattr(array, "shape", None)
    if shape is None:
        raise ArgumentError(f"{label} must be a torch tensor or a CuPy array, not {type(array).__name__}.")
    if len(shape) < least_rank:
        raise ArgumentError(f"{label} has the shape {tuple(shape)}, which is too few dimensions.")
    return shape


def _interleaved(first: Array, second: Array) -> bool:
    """Whether, within some stride that both repeat at, each keeps to a stretch of its own."""
    steps = [
        [(abs(stride) * each.itemsize, size) for stride, size in zip(each.strides, each.shape, strict=True) if size > 1]
        for each in (first, second)
    ]
    for period in {step for step, _ in steps[0] + steps[1] if step}:
        lengths = [
            array.itemsize + sum(step * (size - 1) for step, size in own if step % period)
            for array, own in zip((first, second), steps, strict=True)
        ]
        distance = (second.span.start - first.span.start) % period
        if lengths[0] <= distance <= period - lengths[1]:
            return True
    return False
