"""Plans: the launches of one call of an operator, worked out with no device and no addresses."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jitcache.compiler.capabilities import DeviceCaps
from jitcache.errors import ArgumentError
from jitcache.ops.framework.variants import Candidates, Variant, select
from jitcache.runtime.arrays import Array
from jitcache.runtime.config import LaunchConfig

ALIGNMENT = 16  # a plan knows an address modulo this; kAlignment in src/fastpath/plans.c


class Operand(NamedTuple):
    """An array as a plan sees it. This is all that the C launcher compares before it replays a plan."""

    position: int  # among the operator's arguments
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    size: int  # in elements
    misalignment: int = 0  # its address modulo ALIGNMENT
    readonly: bool = False
    offset: int = 0  # in bytes, from that argument's own address

    @classmethod
    def of(cls, position: int, array: Array) -> "Operand":
        address, dtype, itemsize, shape, strides, size = array[:6]
        fields = position, dtype, itemsize, shape, strides, size, address % ALIGNMENT, array.readonly, 0
        return tuple.__new__(cls, fields)  # twice as fast as cls()

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], start: int = 0) -> "Operand":
        """Another arrangement of the same memory, beginning `start` elements further on."""
        shift = start * self.itemsize
        layout = self.dtype, self.itemsize, shape, strides, math.prod(shape)
        return Operand(
            self.position, *layout, (self.misalignment + shift) % ALIGNMENT, self.readonly, self.offset + shift
        )


class Launch(NamedTuple):
    variant: Variant
    config: LaunchConfig
    arguments: Sequence[object]  # for a pointer, an Operand or None

    @classmethod
    def of(cls, variant: Variant, grid: object, block: object, arguments: Sequence[object]) -> "Launch":
        return cls(variant, LaunchConfig.of(grid, block, None, variant.shared_bytes), arguments)


class Plan(NamedTuple):
    launches: Sequence[Launch]
    settings: dict[str, object]  # the values of the operator's axes, which are what a manifest records


class Planner:
    """What an operator's planning function is given, to check arguments by name and to select variants."""

    def __init__(self, operator: str, caps: DeviceCaps, candidates: Callable[..., Sequence[Candidates]]) -> None:
        self.operator = operator
        self.caps = caps
        self.settings: dict[str, object] = {}
        self._candidates = candidates

    def refuse(self, name: str, why: str) -> ArgumentError:
        return ArgumentError(f"{self.operator}: {name} {why}.")

    def require(self, condition: object, name: str, why: str) -> None:
        if not condition:
            raise self.refuse(name, why)

    def array(
        self, name: str, value: object, dtypes: Collection[str], shape: Sequence[int | None] | None = None
    ) -> Operand:
        """Check for an array whose last dimension is dense. In `shape`, None stands for any size."""
        if value is None:
            raise self.refuse(name, "is needed for this call, but is None")
        if not isinstance(value, Operand):
            raise self.refuse(name, f"must be a torch tensor or a CuPy array, not {type(value).__name__}")
        if value.dtype not in dtypes:
            raise self.refuse(name, f"must be {' or '.join(dtypes)}, not {value.dtype}")
        if not value.shape:
            raise self.refuse(name, "must have at least one dimension")
        if shape is not None and shape != value.shape and not _matches(shape, value.shape):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.refuse(name, f"must have the shape ({wanted}), not {value.shape}")
        if value.strides[-1] != 1 and value.shape[-1] != 1 and value.size:
            raise self.refuse(name, f"must be contiguous in its last dimension, but has the strides {value.strides}")
        return value

    def output(self, name: str, value: object, dtypes: Collection[str], shape: Sequence[int | None] | None) -> Operand:
        """As `array`, for one that is written."""
        array = self.array(name, value, dtypes, shape)
        if array.readonly:
            raise self.refuse(name, "is read-only")
        extent = 1
        for stride, size in sorted(zip(map(abs, array.strides), array.shape)):  # noqa: B905
            if stride < extent and size > 1 and array.size:
                raise self.refuse(name, f"is written, but its elements overlap (strides {array.strides})")
            extent += stride * (size - 1)
        return array

    def number(self, name: str, value: Any, least: float = -math.inf) -> float:
        if not hasattr(value, "__float__"):
            raise self.refuse(name, f"must be a number, not {_shown(value)}")
        if not (abs(value) < 3e38 and value >= least):
            raise self.refuse(name, f"cannot be {value}")
        return float(value)

    def integer(self, name: str, value: Any, least: int) -> int:
        if not hasattr(value, "__index__"):
            raise self.refuse(name, f"must be an integer, not {_shown(value)}")
        if value < least:
            raise self.refuse(name, f"must be at least {least}, not {value}")
        return int(value)

    def candidates(self, **settings: object) -> Sequence[Candidates]:
        """The candidates for each of the operator's kernels, at these values of its axes."""
        self.settings = settings
        return self._candidates(**settings)

    def select(self, candidates: Candidates, **traits: bool) -> Variant:
        return select(candidates, self.caps, set(filter(traits.get, traits)))


def shape_of(array: Any, label: str, least_rank: int = 1) -> Any:
    """An array's shape, for sizing results before the plan has checked anything. torch.compile traces this."""
    try:
        shape = array.shape  # torch 2.4 cannot trace `getattr` with a default
    except AttributeError:
        raise ArgumentError(f"{label} must be a torch tensor or a CuPy array, not {type(array).__name__}.") from None
    if len(shape) < least_rank:
        raise ArgumentError(f"{label} has the shape {tuple(shape)}, which is too few dimensions.")
    return shape


def _matches(pattern: Sequence[int | None], shape: Sequence[int]) -> bool:
    return len(pattern) == len(shape) and all(a in (None, b) for a, b in zip(pattern, shape, strict=True))


def _shown(value: object) -> str:
    return "an array" if isinstance(value, Operand) else repr(value)
