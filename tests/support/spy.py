"""Watch what reaches the driver, from either launcher, on any device."""

import contextlib
import ctypes
from typing import NamedTuple
from unittest import mock

from jitcache import Operator
from jitcache.driver_api import PROTOTYPES
from jitcache.runtime import devices


class Launch(NamedTuple):
    kernel: str
    device: int
    sizes: tuple  # grid, block, shared bytes
    stream: int
    arguments: list


@contextlib.contextmanager
def replacing(name, spy):
    """`spy` gets the driver's own function, and then the call's arguments. C forgets every launch that it knew."""
    host = devices.host()
    real = host.driver.functions[name]
    host.driver.functions[name] = ctypes.CFUNCTYPE(ctypes.c_int, *PROTOTYPES[name])(
        lambda *arguments: spy(real, *arguments)
    )
    host.close()
    try:
        yield
    finally:
        host.driver.functions[name] = real
        host.close()


@contextlib.contextmanager
def launches(run=True):
    def spy(real, pointer, handle, parameters, extra):
        config, functions = pointer[0], devices.host().device().primary.functions.values()  # its context is current
        function = next(each for each in reversed(functions) if each.handle == handle)
        sizes = tuple(getattr(config, name) for name, _ in config._fields_[:7])
        arguments = [ctypes.string_at(parameters[i], each.size) for i, each in enumerate(function.signature)]
        seen.append(Launch(function.name, function.device.ordinal, sizes, config.hStream or 0, arguments))
        return real(pointer, handle, parameters, extra) if run else 0

    with replacing("cuLaunchKernelEx", spy):
        yield (seen := [])


@contextlib.contextmanager
def planned():
    """The launches that operators plan. None is made, and no result is written, so real sizes cost nothing."""
    seen = []
    with (
        mock.patch.object(Operator, "_launch", lambda operator, plan, *rest: seen.extend(plan.launches)),
        mock.patch.object(devices.host().platform, "on_allocate"),
    ):
        yield seen


@contextlib.contextmanager
def waits():
    """The streams that were made to wait for an event, in order."""

    def spy(real, stream, *rest):
        seen.append(stream or 0)
        return real(stream, *rest)

    with replacing("cuStreamWaitEvent", spy):
        yield (seen := [])
