"""`Operator`: a function that users call, with the list of every kernel that it can need."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jitcache import dtypes
from jitcache.errors import ArgumentError
from jitcache.ops.variants import Ladder
from jitcache.templates.parameters import Value
from jitcache.wording import suggest

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32")


class Axis(NamedTuple):
    """Something that an operator's kernels depend on, and that warmup can fix or leave open."""

    values: Sequence[Value]
    usual: Sequence[Value] = ()  # what warmup builds when it is left open; by default, all


class Operator:
    def __init__(
        self, function: Callable[..., Any], axes: Mapping[str, Axis], ladders: Callable[..., Sequence[Ladder]]
    ) -> None:
        """`ladders` takes a value for each axis, and gives one ladder for each kernel of a call."""
        self._function = function
        self._name = function.__name__
        self._axes = axes
        self._ladders = ladders
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<Operator {self._name}>"

    def __reduce__(self) -> str:
        """Copied and pickled by name, as a function is."""
        return self._name

    def _combinations(self, given: Mapping[str, object]) -> list[dict[str, Value]]:
        """Each usual value of what `given` leaves open. A given value may itself be a list."""
        choices = {name: axis.usual or axis.values for name, axis in self._axes.items()}
        for name, value in given.items():
            choices[name] = [
                self._accept(name, each) for each in (value if isinstance(value, list | tuple) else [value])
            ]
        return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    def _accept(self, name: str, given: object) -> Value:
        if name not in self._axes:
            known = ", ".join(self._axes)
            raise ArgumentError(f"{self._name} has no setting {name!r}.{suggest(name, self._axes)} It has {known}.")
        allowed, value = self._axes[name].values, dtypes.name_of(given) or given
        if value not in allowed:
            names = list(map(str, allowed))
            raise ArgumentError(
                f"{self._name}: {name} cannot be {given!r}; it takes {', '.join(names)}.{suggest(str(given), names)}"
            )
        return allowed[allowed.index(value)]


def operator(ladders: Callable[..., Sequence[Ladder]], **axes: Axis) -> Callable[[Callable[..., Any]], Operator]:
    return lambda function: Operator(function, axes, ladders)
