"""Compile, launch and check each operator on a device, with nothing but the driver and NumPy."""

from collections.abc import Iterator
from typing import NamedTuple

from jitcache.errors import JitCacheError
from jitcache.ops.framework.operator import AnyOperator
from jitcache.runtime.devices import Device
from jitcache.selftest.cases import CASES
from jitcache.selftest.lab import Lab, WrongResultError


class Outcome(NamedTuple):
    operator: str
    dtype: str
    device: str
    problem: str | None


def run(operator: AnyOperator, device: Device) -> Iterator[Outcome]:
    for dtype in map(str, operator.axes["dtype"].values):
        try:
            CASES[operator.name](operator, Lab(device, dtype))
            problem = None
        except (JitCacheError, WrongResultError) as error:
            problem = str(error)
        yield Outcome(operator.name, dtype, str(device), problem)
