"""A CPU stand-in for the driver and the GPU, switched on by `JITCACHE_EMULATE`."""

from typing import TypeVar

from jitcache.emulator import host, machine
from jitcache.errors import ArgumentError

__all__ = ["on_device"]

_Array = TypeVar("_Array")


def on_device(array: _Array, device: int = 0) -> _Array:
    """Make a NumPy array or a torch CPU tensor, with all its views, memory of an emulated device.

    Args:
        array: what to place. It is returned.
        device: an index into the devices that JITCACHE_EMULATE names.
    """
    emulated = machine.current()
    if device not in range(len(emulated.sms)):
        raise ArgumentError(f"there is no emulated device {device!r}: JITCACHE_EMULATE names {len(emulated.sms)}.")
    extent, owner = host.storage_of(array)
    emulated.placements.add(extent, device, until_death_of=owner)
    return array
