"""Plans: the launches of one call of an operator, worked out with no device and no addresses."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jitcache.compiler.gpus import FP8_MMA, DeviceCaps
from jitcache.dtypes import ITEMSIZE
from jitcache.errors import ArgumentError
from jitcache.ops.framework.variants import Candidates, Trait, Variant, select
from jitcache.runtime.arrays import Array, dense_strides
from jitcache.runtime.config import Launch
from jitcache.templates.block import Value

ALIGNMENT = 16  # a plan knows an address modulo this; kAlignment in src/fastpath/plans.c
_TIMED_SMS = 132  # of the H100 on which the operators' heuristics were timed


class Operand(NamedTuple):
    """An array as a plan sees it. This is all that the C launcher compares before it replays a plan."""

    position: int  # among the operator's arguments, which its workspaces follow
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


class Choice:
    """What tuning can set for one kernel of a plan: its variant, and a factor on the splits that the plan guesses."""

    def __init__(self, variant: Variant, split_factor: float = 1.0) -> None:
        self.variant, self.split_factor = variant, split_factor

    def splits(self, guess: int, most: int) -> int:
        """What the plan would not split stays whole, since merging the parts takes another launch."""
        guess = min(guess, most)
        return max(min(round(guess * self.split_factor), most), 1) if guess > 1 else 1


class Decision(NamedTuple):
    """A point at which a plan picks one of several variants, all of which would give the right result."""

    operator: str
    settings: Mapping[str, Value]  # a value for each of the operator's axes
    sizes: Mapping[str, int]  # the model's, such as N and K
    counts: Mapping[str, int]  # the call's, such as its tokens
    guess: Variant  # what the plan's heuristics select
    candidates: Candidates
    allows: Callable[[Variant], bool]  # whether a candidate is right for this call, and may stand in for the guess

    def eligible(self) -> list[Variant]:
        return list(filter(self.allows, self.candidates))

    @property
    def shape(self) -> str:
        """The settings and sizes, under which winners are stored."""
        return ", ".join([f"{name}={value}" for name, value in {**self.settings, **self.sizes}.items()])


Decider = Callable[[Decision], Choice | None]  # None leaves the plan to its guess


class Gpu(NamedTuple):
    """A GPU as a plan sees it. Which variants it can guess depends on `caps` alone, so warmup needs no more."""

    caps: DeviceCaps
    multiprocessors: int
    occupancy: Callable[[Launch], int]  # how many of a launch's blocks one SM holds at once
    decide: Decider | None = None  # what tuning has found on it

    def scaled(self, on_h100: int) -> int:
        """A number of blocks or warps that was found best on an H100, in proportion to this GPU's SMs."""
        return -(-on_h100 * self.multiprocessors // _TIMED_SMS)

    def resident_blocks(self, variant: Variant, threads: int) -> int:
        """How many blocks of the variant the whole GPU holds at once. This loads its kernel."""
        return self.multiprocessors * self.occupancy(variant.launch(1, threads, ()))


class Plan(NamedTuple):
    launches: Sequence[Launch]
    workspaces: Sequence[int]  # the size of each, in bytes


class Planner:
    """What a planning function is given, to check arguments by name, select variants and ask for workspaces."""

    def __init__(self, operator: str, gpu: Gpu, candidates: Callable[..., Sequence[Candidates]], arity: int) -> None:
        self.operator = operator
        self.gpu = gpu
        self.workspaces: list[int] = []
        self._candidates, self._arity = candidates, arity
        self._settings: Mapping[str, Value] = {}
        self._choice: Choice | None = None  # the latest

    def candidates(self, **settings: Value) -> Sequence[Candidates]:
        """The candidates for each kernel, given a value for each of the operator's axes."""
        self._settings = settings
        return self._candidates(**settings)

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

    def workspace(self, shape: tuple[int, ...], dtype: str) -> Operand:
        """A dense, uninitialised array for the plan's launches. Each call gets a new one, like its first argument."""
        position, itemsize, size = self._arity + len(self.workspaces), ITEMSIZE[dtype], math.prod(shape)
        self.workspaces.append(size * itemsize)
        return Operand(position, dtype, itemsize, shape, dense_strides(shape), size)

    def select(self, candidates: Candidates, traits: Mapping[Trait, bool] = {}, *, aligned: bool = False) -> Variant:
        """The best variant for this GPU and this call. `traits` says whether each holds."""
        held = set(filter(traits.get, traits))
        if aligned:
            held.add(Trait.ALIGNED)
        return select(candidates, self.gpu.caps, held)

    def choose(
        self,
        candidates: Candidates,
        guesses: Mapping[Trait, bool],
        *,
        sizes: Mapping[str, int],
        counts: Mapping[str, int],
        facts: Mapping[Trait, bool] = {},
        aligned: bool = False,
    ) -> Variant:
        """Select a variant, unless `warmup --tune` has found a faster one on this GPU.

        Args:
            guesses: the traits that only make a variant faster. Tuning tries it whether or not they hold.
            sizes: what a model fixes, and tells its problems apart. A winner is for exactly these.
            counts: what varies between calls. A winner is for a bucket of these.
            facts: the traits without which a variant would be wrong, as it would be without `aligned`.
        """
        guess = self.select(candidates, {**guesses, **facts}, aligned=aligned)

        def allows(variant: Variant) -> bool:
            holds = (each in guesses or facts.get(each) or (aligned and each is Trait.ALIGNED) for each in variant.when)
            return all(holds) and _is_alternative(variant, guess) and not variant.unsupported_reason(self.gpu.caps)

        decide = self.gpu.decide
        tuned = decide and decide(Decision(self.operator, self._settings, sizes, counts, guess, candidates, allows))
        self._choice = tuned or Choice(guess)
        return self._choice.variant

    def splits(self, guess: int, most: int) -> int:
        """Into how many parts, from 1 to `most`, to split the work of the variant that was chosen last."""
        assert self._choice, "`choose` comes first"
        return self._choice.splits(guess, most)


def _is_alternative(variant: Variant, guess: Variant) -> bool:
    """Single elements are never the faster, and tuning must not change whether inputs are rounded to FP8."""
    same_accesses = (Trait.ALIGNED in variant.when) == (Trait.ALIGNED in guess.when)
    return same_accesses and (FP8_MMA in variant.needs) == (FP8_MMA in guess.needs)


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
