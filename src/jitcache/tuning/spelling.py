"""Write keys, candidates and functions as text that is the same in every process."""

import enum
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from jitcache import dtypes
from jitcache.artifacts import keys
from jitcache.cache.entry import digest
from jitcache.compiler.target import Target
from jitcache.errors import ArgumentError
from jitcache.runtime.kernel import Kernel

_ANY_TARGET = Target(0)


def spell(value: object, what: str) -> str:
    """`what` names the value in an error."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | str):
        return repr(str(value) if isinstance(value, str) else value)
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(spell(each, what) for each in value)}{',' * (len(value) == 1)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{spell(k, what)}: {spell(v, what)}" for k, v in value.items())) + "}"
    if isinstance(value, Kernel):
        return f"{value.member or value.source.entry}@{identify(value)[:12]}"
    if type(value).__name__.lower().endswith("dtype") or dtypes.name_of(type(value)) == "bool":
        return str(value).removeprefix("torch.")
    if isinstance(name := getattr(value, "__qualname__", None), str):  # a class or a function
        return name
    raise ArgumentError(
        f"{what} holds a {type(value).__name__}, which other ranks could not recognise. "
        "Use numbers, strings, dtypes, shapes, and tuples of those."
    )


def identify(kernel: Kernel) -> str:
    """A digest of its source, entry and options."""
    return digest([("request", keys.request(kernel.source, _ANY_TARGET)), ("member", kernel.member or "")])


def definition(function: Callable[..., Any]) -> str:
    """A digest of its source, which unlike bytecode is the same in each Python. Its module's name may vary by rank."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):  # as under `python -c`
        code = getattr(inspect.unwrap(function), "__code__", None)
        source = code.co_code.hex() if code else ""
    return digest([("source", source)])
