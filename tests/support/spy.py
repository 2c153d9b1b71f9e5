"""Watch what reaches the driver, from either launcher, on any device."""

import contextlib
import ctypes
from typing import NamedTuple

from jitcache.runtime import devices, fast, function


class Launch(NamedTuple):
    kernel: str
    device: int
    sizes: tuple  # grid, block, shared bytes
    stream: int
    arguments: list


@contextlib.contextmanager
def replacing(name, spy):
    """`spy` gets the driver's own function, and then the call's arguments. C has to learn each launch anew."""
    functions = devices.host().driver.functions
    real = functions[name]
    functions[name] = type(real)(lambda *arguments: spy(real, *arguments))
    fast._forget()
    try:
        yield
    finally:
        functions[name] = real
        fast._forget()


@contextlib.contextmanager
def launches(run=True):
    def spy(real, handle, *configuration):
        *sizes, stream, parameters, _ = configuration
        loaded = next(each for each in reversed(function._loaded.values()) if each.handle == handle)
        arguments = [ctypes.string_at(parameters[i], each.size) for i, each in enumerate(loaded.signature)]
        seen.append(Launch(loaded.name, loaded.device.ordinal, tuple(sizes), stream or 0, arguments))
        return real(handle, *configuration) if run else 0

    with replacing("cuLaunchKernel", spy):
        yield (seen := [])


@contextlib.contextmanager
def waits():
    """The streams that were made to wait for an event, in order."""

    def spy(real, stream, *rest):
        seen.append(stream or 0)
        return real(stream, *rest)

    with replacing("cuStreamWaitEvent", spy):
        yield (seen := [])
