"""What a launch says: its `LaunchConfig`, and in an operator's plan the whole `Launch`."""

import ctypes
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import dtypes
from jitcache.driver_api import CUlaunchAttribute, CUlaunchConfig, LaunchAttribute
from jitcache.errors import ArgumentError

if TYPE_CHECKING:
    from jitcache.runtime.kernel import Kernel

Dim3 = tuple[int, int, int]


class LaunchConfig(NamedTuple):
    """`kernel[...]` takes the first two to four fields. `Kernel.launch` puts a whole one there, as yet unchecked."""

    grid: Dim3
    block: Dim3
    stream: object = None  # as the caller gave it; None for the current one
    shared_bytes: int = 0  # dynamic
    cooperative: bool = False
    cluster: Dim3 | None = None
    pdl: bool = False
    device: object = None  # as the caller gave it; None for that of the arguments

    @classmethod
    def of(cls, grid: object, block: object, stream: object = None, shared_bytes: object = 0) -> "LaunchConfig":
        """Check a plain launch. `grid` and `block` are each an integer, or up to three."""
        sizes = _dim3("grid", grid), _dim3("block", block), stream, _count("shared_bytes", shared_bytes)
        config = tuple.__new__(cls, (*sizes, False, None, False, None))
        if 0 in config.block and 0 not in config.grid:
            raise ArgumentError(f"block is {block!r}, but it needs at least one thread.")
        return config

    @classmethod
    def from_brackets(cls, given: Any) -> "LaunchConfig":
        """Check what stands in `kernel[...]`."""
        if type(given) is not cls:
            if isinstance(given, tuple) and 2 <= len(given) <= 4:
                return cls.of(*given)
            raise ArgumentError(f"write kernel[grid, block] or [grid, block, stream, shared_bytes], not {given!r}.")
        plain: LaunchConfig = cls.of(*given[:4])
        cluster = None if given.cluster is None else _dim3("cluster", given.cluster)
        if cluster and 0 in cluster:
            raise ArgumentError(
                f"cluster is {given.cluster!r}, but it needs at least one block. None means no cluster."
            )
        cooperative, pdl = _flag("cooperative", given.cooperative), _flag("pdl", given.pdl)
        return plain._replace(cooperative=cooperative, cluster=cluster, pdl=pdl, device=given.device)

    def for_driver(self, stream: int) -> CUlaunchConfig:
        config = CUlaunchConfig(*self.grid, *self.block, self.shared_bytes, stream)
        if self.cooperative or self.cluster or self.pdl:
            attributes = _attributes(self.cooperative, self.cluster, self.pdl)
            config.attrs, config.numAttrs = ctypes.addressof(attributes), len(attributes)
        return config


class Launch(NamedTuple):
    """One launch of an operator's plan. It holds no address, so it serves any arrays that fit the plan."""

    kernel: "Kernel"
    config: LaunchConfig
    arguments: Sequence[object]  # for a pointer, None or an operand: its `position` in the call, and an `offset`


@functools.cache  # C keeps their address
def _attributes(cooperative: bool, cluster: Dim3 | None, pdl: bool) -> "ctypes.Array[CUlaunchAttribute]":
    values = {
        LaunchAttribute.COOPERATIVE: cooperative and (1,),
        LaunchAttribute.CLUSTER_DIMENSION: cluster,
        LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION: pdl and (1,),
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
