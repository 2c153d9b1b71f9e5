"""Pack a NamedTuple as the C struct that has the same fields."""

import functools
import struct
from collections.abc import Iterable
from typing import Annotated, Any

i32 = Annotated[int, "i"]
i64 = Annotated[int, "q"]
f32 = Annotated[float, "f"]


def pack(value: tuple[Any, ...]) -> bytes:
    """Each field is annotated with one of the types above, or with another such NamedTuple."""
    return _layout(value.__class__).pack(*_flattened(value))


@functools.cache
def _layout(kind: type) -> struct.Struct:
    return struct.Struct("@" + _codes(kind))


def _codes(kind: Any) -> str:
    if hasattr(kind, "__metadata__"):
        return str(kind.__metadata__[0])
    fields = "".join(map(_codes, kind.__annotations__.values()))
    padding = "0q" if "q" in fields else ""  # a struct starts and ends at a multiple of its widest field
    return padding + fields + padding


def _flattened(values: Iterable[Any]) -> list[Any]:
    flat = []
    for value in values:
        flat += _flattened(value) if isinstance(value, tuple) else [value]
    return flat
