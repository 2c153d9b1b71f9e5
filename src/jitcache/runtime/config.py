"""`LaunchConfig`: all that a launch says apart from its kernel and arguments."""

import operator
from typing import Any, NamedTuple

from jitcache.driver_api import CUlaunchConfig
from jitcache.errors import ArgumentError

Dim3 = tuple[int, int, int]


class LaunchConfig(NamedTuple):
    grid: Dim3
    block: Dim3
    stream: object = None  # as the caller gave it; None for the current one
    shared_bytes: int = 0  # dynamic

    @classmethod
    def of(cls, grid: object, block: object, stream: object = None, shared_bytes: object = 0) -> "LaunchConfig":
        """`grid` and `block` are each an integer, or up to three."""
        fields = _dim3("grid", grid), _dim3("block", block), stream, _count("shared_bytes", shared_bytes)
        config = tuple.__new__(cls, fields)
        if 0 in config.block and 0 not in config.grid:
            raise ArgumentError(f"block is {block!r}, but it needs at least one thread.")
        return config

    def for_driver(self, stream: int) -> CUlaunchConfig:
        return CUlaunchConfig(*self.grid, *self.block, self.shared_bytes, stream)


def _dim3(name: str, given: object) -> Dim3:
    if type(given) is int and given > 0:
        return given, 1, 1
    if not isinstance(given, (tuple, list)):
        return _count(name, given), 1, 1
    if not 1 <= len(given) <= 3:
        raise ArgumentError(f"{name} must have one to three sizes, not {given!r}.")
    x, y, z = (*given, 1, 1)[:3]
    return _count(name, x), _count(name, y), _count(name, z)


def _count(name: str, given: Any) -> int:
    if type(given) is int and given >= 0:
        return given
    try:
        count = -1 if type(given) is bool else operator.index(given)
    except TypeError:
        count = -1
    if count < 0:
        hint = " Divide with //." if isinstance(given, float) else ""
        raise ArgumentError(f"{name} takes integers that are not negative, not {given!r}.{hint}")
    return count
