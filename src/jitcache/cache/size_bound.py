"""The size bound that a directory stores, so that all who share it evict to the same size."""

import contextlib
import math
import os
from collections.abc import Callable

from jitcache.cache import eviction, files

DEFAULT = 2 << 30


class SizeBound:
    def __init__(self, root: str, setting: int | None, measure: Callable[[], int]) -> None:
        """`setting` is JITCACHE_MAX_SIZE, and `measure` adds up the directory's entries."""
        self._path, self._setting, self._measure = os.path.join(root, "max-size"), setting, measure
        self._inferred: int | None = None

    def get(self) -> int:
        return self._setting or self._stored() or self._infer()

    def store(self) -> None:
        """Make the bound in force the directory's own. Only a setting replaces one that is there."""
        if (bound := self.get()) != self._stored() and (self._setting or not os.path.lexists(self._path)):
            with contextlib.suppress(OSError):
                files.make_directories(os.path.dirname(self._path))
                with files.replacing(self._path) as file:
                    file.write(b"%d\n" % bound)

    def _stored(self) -> int | None:
        with contextlib.suppress(OSError, ValueError), open(self._path, "rb", opener=files.open_regular) as file:
            if (bound := int(file.read(64))) >= eviction.UNIT:
                return bound
        return None

    def _infer(self) -> int:
        """A directory that is over the default was filled under a larger bound. Eviction will stop at today's size."""
        if self._inferred is None:
            size = self._measure()
            self._inferred = math.ceil(size / eviction.LOW_WATER) if size > DEFAULT else DEFAULT
        return self._inferred
