"""The decorator: bind a call's arguments, and remember each key's winner."""

import contextlib
import enum
import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from jitcache import counters, dtypes
from jitcache.artifacts.tunings import Problem
from jitcache.cache.entry import digest
from jitcache.errors import ArgumentError
from jitcache.runtime import arrays, devices, streams
from jitcache.runtime.devices import Device
from jitcache.runtime.kernel import Kernel
from jitcache.tracing import outside_graphs
from jitcache.tuning.tuner import Tuner, is_zero, kernel_digest
from jitcache.wording import suggest

MAX_CANDIDATES = 10_000

R = TypeVar("R")
Keywords = dict[str, Any]


def autotune(
    space: Mapping[str, Iterable[object]],
    key: Callable[..., object] | None = None,
    restore: str | Iterable[str] = (),
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """A decorator that finds a function's fastest keyword arguments on first use, and shares them with all ranks.

    Args:
        space: the values to try for each keyword. Every combination is a candidate. The first that works is used
            where nothing may be tuned.
        key: from the function's arguments to what the best candidate depends on. It may take just some, by name.
            By default, the shape of each array.
        restore: names of the function's parameters. It is never needed: every argument is put back after a trial.
    """
    candidates = _candidates(space)
    if not (key is None or callable(key)):
        raise ArgumentError(f"key must be a function of the arguments, such as `lambda x: x.shape`, not {key!r}.")

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        tuned = _Tuned(function, candidates, key, (restore,) if isinstance(restore, str) else tuple(restore))

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> R:
            result: R = tuned.call(arguments, keywords)
            return result

        return outside_graphs(call)

    return decorate


def _candidates(space: Mapping[str, Iterable[object]]) -> list[Keywords]:
    if not isinstance(space, Mapping) or not space:
        raise ArgumentError(f'space must map keywords to their values, as in {{"block": [128, 256]}}, not {space!r}.')
    axes = {}
    for name, values in space.items():
        if isinstance(values, str) or not isinstance(values, Iterable) or not (listed := list(values)):
            raise ArgumentError(f"space[{name!r}] must be a list of values to try, not {values!r}.")
        # A set of strings has another order in each process.
        axes[name] = sorted(listed, key=repr) if isinstance(values, set | frozenset) else listed
    if math.prod(map(len, axes.values())) > MAX_CANDIDATES:
        raise ArgumentError(f"space has over {MAX_CANDIDATES:,} candidates.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


class _Tuned:
    def __init__(
        self,
        function: Callable[..., Any],
        candidates: list[Keywords],
        key: Callable[..., object] | None,
        restore: tuple[str, ...],
    ) -> None:
        self._function, self._candidates, self._key, self._restore = function, candidates, key, restore
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._definition = _source_digest(function)
        self._labels = [
            ", ".join(f"{name}={_stable_repr(value, f'space[{name!r}]')}" for name, value in each.items())
            for each in candidates
        ]
        self._parameters = parameters = inspect.signature(function).parameters
        self._positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for what, names in (("space", candidates[0]), ("restore", restore)):
            for name in names:
                if name not in parameters and not takes_any:
                    hint = suggest(str(name), parameters)
                    raise ArgumentError(f"{what} names {name!r}, which is not a parameter of {self._name}.{hint}")
        wanted = inspect.signature(key).parameters if key else {}
        is_by_name = all(
            name in parameters and each.kind is each.POSITIONAL_OR_KEYWORD for name, each in wanted.items()
        )
        self._key_names = list(wanted) if is_by_name else None
        self._winners: dict[object, Keywords] = {}
        self._untuned: set[object] = set()  # those whose winner is only the first candidate that ran

    def call(self, arguments: tuple[Any, ...], keywords: Keywords) -> Any:
        if fixed := keywords.keys() & self._candidates[0].keys():
            raise ArgumentError(f"{self._name} is tuned over {min(fixed)}, so a call must leave that out.")
        found = [each for each in (*arguments, *keywords.values()) if arrays.library_of(each)]
        host = devices.host()
        key = self._key_of(arguments, keywords, found)
        if not found:  # they may all be in a struct
            described = arrays.describe_all([*arguments, *keywords.values()], host)
            found = [each.owner for each in arrays.arrays_in(described)]
        device = host.device_for(arrays.describe_all(found[:1], host))
        # Another dtype mostly means other kernels, and so another result.
        identity = device, host.settings.on_miss, key, *[getattr(each, "dtype", None) for each in found]
        try:
            winner = self._winners.get(identity)
        except TypeError:
            identity = *identity[:2], self._key_repr(key), *identity[3:]
            winner = self._winners.get(identity)
        if winner is None and (winner := self._winners.get(_with_zeros(identity, arguments, keywords))) is None:
            return self._tune(identity, key, device, arguments, keywords)
        if self._untuned and identity in self._untuned:
            counters.add("untuned_calls")
        loads = counters.value("loads")
        result = self._function(*arguments, **keywords, **winner)
        if counters.value("loads") != loads:  # a kernel may have been edited
            self._winners.pop(identity, None)
            self._winners.pop(_with_zeros(identity, arguments, keywords), None)
        return result

    def _key_of(self, arguments: tuple[Any, ...], keywords: Keywords, found: list[Any]) -> object:
        if self._key is None:
            return tuple([getattr(each, "shape", None) for each in found])
        if self._key_names is None:
            return self._key(*arguments, **keywords)
        named = self._by_name(arguments, keywords)
        return self._key(**{name: named[name] for name in self._key_names if name in named})

    def _by_name(self, arguments: tuple[Any, ...], keywords: Keywords) -> Keywords:
        return {**self._defaults, **dict(zip(self._positional, arguments, strict=False)), **keywords}

    def _key_repr(self, key: object) -> str:
        return _stable_repr(key, f"the key of {self._name}")

    def _tune(
        self, identity: object, key: object, device: Device, arguments: tuple[Any, ...], keywords: Keywords
    ) -> Any:
        named = self._by_name(arguments, keywords)
        if unknown := [name for name in self._restore if name not in named and name not in self._parameters]:
            raise ArgumentError(f"restore names {unknown[0]!r}, which is not an argument of this call of {self._name}.")
        given = [*arguments, *keywords.values()]
        found = arrays.arrays_in(arrays.describe_all(given, device.host))
        stream = streams.queue_for(found, device, named.get("stream")).stream
        problem = Problem(
            self._name, self._definition, self._labels, self._key_repr(key), device.name, f"sm_{device.sm}"
        )

        def run(index: int) -> Any:
            return self._function(*arguments, **keywords, **self._candidates[index])

        with contextlib.closing(Tuner(problem, run, given, device, stream)) as tuner:
            outcome = tuner.settle()
        self._untuned.discard(identity)
        if outcome.is_untuned:
            self._untuned.add(identity)
            counters.add("untuned_calls")
        if outcome.is_final:
            self._winners[identity] = self._candidates[outcome.winner]
        elif outcome.is_empty and any(map(is_zero, given)):  # a rank with no tokens must not search at each step
            self._winners[_with_zeros(identity, arguments, keywords)] = self._candidates[outcome.winner]
        return outcome.result


def _with_zeros(identity: object, arguments: tuple[Any, ...], keywords: Keywords) -> object:
    """An identity that a call with no work does not share with a call that has some."""
    return identity, *(name for name, value in (*enumerate(arguments), *keywords.items()) if is_zero(value))


def _stable_repr(value: object, what: str) -> str:
    """Text for a key or a candidate that is the same in every process. `what` names the value in an error."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | str):
        return repr(str(value) if isinstance(value, str) else value)
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(_stable_repr(each, what) for each in value)}{',' * (len(value) == 1)})"
    if isinstance(value, Mapping):
        return (
            "{" + ", ".join(sorted(f"{_stable_repr(k, what)}: {_stable_repr(v, what)}" for k, v in value.items())) + "}"
        )
    if isinstance(value, Kernel):
        return f"{value.member or value.source.entry}@{kernel_digest(value)[:12]}"
    if type(value).__name__.lower().endswith("dtype") or dtypes.name_of(type(value)) == "bool":
        return str(value).removeprefix("torch.")
    if isinstance(name := getattr(value, "__qualname__", None), str):  # a class or a function
        return name
    raise ArgumentError(
        f"{what} holds a {type(value).__name__}, which other ranks could not recognise. "
        "Use numbers, strings, dtypes, shapes, and tuples of those."
    )


def _source_digest(function: Callable[..., Any]) -> str:
    """A digest of its source, which unlike bytecode is the same in each Python. Its module's name may vary by rank."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):  # as under `python -c`
        code = getattr(inspect.unwrap(function), "__code__", None)
        source = code.co_code.hex() if code else ""
    return digest([("source", source)])
