"""`LaunchConfig`: all that a launch says apart from its kernel and arguments."""

import ctypes
import functools
import operator
from typing import Any, NamedTuple

from jitcache import dtypes
from jitcache.driver_api import CUlaunchAttribute, CUlaunchConfig, LaunchAttribute
from jitcache.errors import ArgumentError

Dim3 = tuple[int, int, int]


class Modes(NamedTuple):
    """What a launch asks of the GPU beyond a plain one."""

    cooperative: bool
    cluster: Dim3 | None
    pdl: bool

    @classmethod
    def of(cls, cooperative: object, cluster: object, pdl: object) -> "Modes":
        sizes = None if cluster is None else _dim3("cluster", cluster)
        if sizes and 0 in sizes:
            raise ArgumentError(f"cluster is {cluster!r}, but it needs at least one block. None means no cluster.")
        return cls(_flag("cooperative", cooperative), sizes, _flag("pdl", pdl))


class LaunchConfig(NamedTuple):
    grid: Dim3
    block: Dim3
    stream: object = None  # as the caller gave it; None for the current one
    shared_bytes: int = 0  # dynamic
    modes: Modes | None = None
    device: object = None  # as the caller gave it; None for that of the arguments

    @classmethod
    def of(cls, grid: object, block: object, stream: object = None, shared_bytes: object = 0) -> "LaunchConfig":
        """`grid` and `block` are each an integer, or up to three."""
        fields = _dim3("grid", grid), _dim3("block", block), stream, _count("shared_bytes", shared_bytes), None, None
        config = tuple.__new__(cls, fields)
        if 0 in config.block and 0 not in config.grid:
            raise ArgumentError(f"block is {block!r}, but it needs at least one thread.")
        return config

    @classmethod
    def from_brackets(cls, given: Any) -> "LaunchConfig":
        """From what stands in `kernel[...]`. `Kernel.launch` may add ("modes", cooperative, cluster, pdl, device)."""
        if isinstance(given, tuple):
            if 2 <= len(given) <= 4:
                return cls.of(*given)
            if len(given) == 5 and type(given[4]) is tuple and given[4][:1] == ("modes",):
                _, *modes, device = given[4]
                return cls.of(*given[:4])._replace(modes=Modes.of(*modes), device=device)
        raise ArgumentError(f"write kernel[grid, block] or [grid, block, stream, shared_bytes], not {given!r}.")

    def for_driver(self, stream: int) -> CUlaunchConfig:
        config = CUlaunchConfig(*self.grid, *self.block, self.shared_bytes, stream)
        if self.modes:
            attributes = _attributes(self.modes)
            config.attrs, config.numAttrs = ctypes.addressof(attributes), len(attributes)
        return config


@functools.cache  # C keeps their address
def _attributes(modes: Modes) -> "ctypes.Array[CUlaunchAttribute]":
    values = {
        LaunchAttribute.COOPERATIVE: modes.cooperative and (1,),
        LaunchAttribute.CLUSTER_DIMENSION: modes.cluster,
        LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION: modes.pdl and (1,),
    }
    chosen = [CUlaunchAttribute(id=attribute, value=value) for attribute, value in values.items() if value]
    return (CUlaunchAttribute * len(chosen))(*chosen)


def _flag(name: str, given: object) -> bool:
    if not isinstance(given, int) and dtypes.name_of(type(given)) != "bool":
        raise ArgumentError(f"{name} must be True or False, not {given!r}.")
    return bool(given)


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
