"""Host memory that plays the part of device memory: allocate it, and track which device has it."""

import ctypes
import os
import sys
import threading
import weakref

import numpy as np

from jitcache.emulator.access import POISON
from jitcache.emulator.global_memory import Extent
from jitcache.emulator.ptx import round_up
from jitcache.errors import ArgumentError

_ALIGNMENT = 256  # as cuMemAlloc gives


def allocate(size: int, label: str, fill: int = POISON) -> Extent:
    """Allocate with unused bytes on both sides, so that an overrun cannot land in a neighbour."""
    owner = np.full(size + 3 * _ALIGNMENT, fill, np.uint8)
    start = round_up(owner.ctypes.data + _ALIGNMENT, _ALIGNMENT)
    return Extent(start, start + size, label, owner=owner)


def is_readable(address: int) -> bool:
    """Whether the host can read this address. Linux is asked, since a GPU's pointer would crash a read."""
    reading, writing = os.pipe()
    try:
        return os.write(writing, (ctypes.c_char * 1).from_address(address)) == 1
    except OSError:
        return False
    finally:
        os.close(reading)
        os.close(writing)


def storage_of(array: object) -> tuple[Extent, object]:
    """The whole buffer behind a NumPy array or a torch CPU tensor, and the object that it dies with."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor) and array.device.type == "cpu":
        storage = array.untyped_storage()
        return Extent(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), "a placed array"), storage
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"on_device takes a NumPy array or a torch CPU tensor, not a {type(array).__name__}.")
    while isinstance(array.base, np.ndarray):
        array = array.base
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(min(reach, 0) for reach in reaches)
    size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
    return Extent(start, start + size, "a placed array", array.flags.writeable), array


class Placements:
    """Which emulated device holds which bytes."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[Extent, int]] = {}  # by start
        self._lock = threading.RLock()  # a finalizer may run while it is held

    def add(self, extent: Extent, device: int, until_death_of: object = None) -> None:
        with self._lock:
            is_new = extent.start not in self._placed
            self._placed[extent.start] = extent, device
        if until_death_of is not None and is_new:
            weakref.finalize(until_death_of, self.remove, extent.start).atexit = False

    def remove(self, start: int) -> bool:
        with self._lock:
            return self._placed.pop(start, None) is not None

    def device_of(self, address: int) -> int | None:
        return next((device for extent, device in self._all() if extent.start <= address < extent.end), None)

    def on(self, device: int) -> list[Extent]:
        return [extent for extent, holder in self._all() if holder == device]

    def _all(self) -> list[tuple[Extent, int]]:
        with self._lock:
            return list(self._placed.copy().values())
