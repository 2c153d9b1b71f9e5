"""Keep a directory within its size, and free of what killed writers leave behind."""

import contextlib
import fcntl
import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jitcache.cache import files
from jitcache.cache.entry import KEY_PATTERN

DEFAULT_BOUND = 2 << 30
UNIT = 1024
LOW_WATER = 0.9  # evicting a tenth at a time keeps scans rare
STALE_SECONDS = 600

_OURS = rf"{KEY_PATTERN}(?:(\.entry)|\.lock|\.entry{files.TEMPORARY_PATTERN})"
_RESCANS = 8  # one each time that the ledger grows by an eighth of the size bound


class File(NamedTuple):
    used: float
    size: int
    path: str


class Inventory(NamedTuple):
    entries: list[File]  # the least recently used first
    stale_files: list[File]  # temporary files and locks, which may still be in use


def take_inventory(shards: Iterable[str]) -> Inventory:
    """List the regular files whose names jitcache gave. Any other file is not ours to touch."""
    found, now = Inventory([], []), time.time()
    for shard in shards:
        for name in files.listing(shard):
            if match := re.fullmatch(_OURS, name):
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(path := os.path.join(shard, name))
                    if stat.S_ISREG(status.st_mode):
                        # A clock that ran ahead would make its files look the newest for as long.
                        used = status.st_mtime if status.st_mtime < now + STALE_SECONDS else now - STALE_SECONDS
                        (found.entries if match[1] else found.stale_files).append(File(used, status.st_size, path))
    found.entries.sort()
    return found


def evict(entries: list[File], max_size: float, used_before: float = 0, dry_run: bool = False) -> list[File]:
    """Remove entries, oldest first, until the rest are small and new enough. Returns those that went."""
    excess, gone = sum(entry.size for entry in entries) - max_size, []
    for entry in entries:
        if excess <= 0 and entry.used >= used_before:
            break
        if dry_run or files.remove(entry.path):
            excess -= entry.size
            gone.append(entry)
    return gone


def sweep(leftovers: list[File], made_before: float, dry_run: bool = False) -> list[File]:
    """A live writer that loses its temporary file writes another. A lock that is held stays."""
    stale = [file for file in leftovers if file.used < made_before and not _is_held(file.path)]
    return [file for file in stale if dry_run or files.remove(file.path)]


def _is_held(path: str) -> bool:
    try:
        with open(path, "rb", opener=files.open_regular) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class SizeBound:
    """The size bound that a directory stores, so that all who share it evict to the same size."""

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
            if (bound := int(file.read(64))) >= UNIT:
                return bound
        return None

    def _infer(self) -> int:
        """A directory over the default was filled under a larger bound, so eviction stops at its present size."""
        if self._inferred is None:
            size = self._measure()
            self._inferred = math.ceil(size / LOW_WATER) if size > DEFAULT_BOUND else DEFAULT_BOUND
        return self._inferred


class Ledger:
    """A file whose length is the directory's size in KiB, so that a publish need not list the directory.

    Appends need no lock. Those that NFS loses are made good at the next rescan.
    """

    def __init__(self, root: str) -> None:
        self.path = os.path.join(root, "usage")

    def charge(self, size: int, max_size: int) -> bool:
        """Add an entry, and return whether it is time to rescan the directory."""
        units, limit = _units(size), max_size // UNIT
        try:
            files.make_directories(os.path.dirname(self.path))
            with open(self.path, "ab", buffering=0, opener=files.open_no_follow) as file:
                file.write(bytes(units))
                total = file.tell()
        except OSError:
            return True
        if total == units:
            files.join_group(self.path)
            return True
        step = max(limit // _RESCANS, 1)
        return total + total // UNIT >= limit or total // step != (total - units) // step

    def length(self) -> int:
        try:
            return os.lstat(self.path).st_size
        except OSError:
            return 0

    def settle(self, entries: Iterable[File], length_before: int) -> None:
        """Set the ledger to what was counted, plus what others have charged since the count began."""
        units = sum(_units(entry.size) for entry in entries) + max(self.length() - length_before, 0)
        with contextlib.suppress(OSError), open(self.path, "r+b", opener=files.open_no_follow) as file:
            file.truncate(units)


def _units(size: int) -> int:
    return -(-size // UNIT)


def trim(shards: Iterable[str], ledger: Ledger, max_size: int, published: str) -> int:
    """Rescan the directory after a publish, and evict if it is full. Returns the number of entries evicted."""
    length = ledger.length()
    entries, stale_files = take_inventory(shards)
    sweep(stale_files, time.time() - STALE_SECONDS)
    entries, gone = [entry._replace(size=_units(entry.size) * UNIT) for entry in entries], []
    if sum(entry.size + _units(entry.size) for entry in entries) >= max_size - UNIT and entries:
        kept = sum(entry.size for entry in entries if entry.path == published)
        gone = evict([entry for entry in entries if entry.path != published], max_size * LOW_WATER - kept)
    ledger.settle(set(entries) - set(gone), length)
    return len(gone)
