"""Entries as immutable files in a directory, which may be on any file system."""

import contextlib
import errno
import os
import re
import time

from jitcache.cache import entry, files
from jitcache.cache.key import PATTERN, Key
from jitcache.cache.tier import Lock

SUBDIRECTORY = f"jitcache-v{entry.FORMAT_VERSION}"
SUFFIX = ".entry"
TOUCH_SECONDS = 3600

_SHARDS = frozenset(f"{number:02x}" for number in range(256))
_PASSING_ERRORS = (errno.ESTALE, errno.EBUSY, errno.ETXTBSY, errno.EAGAIN)
_ATTEMPTS = 3


class Directory:
    def __init__(self, where: str, name: str = "shared", writable: bool = True) -> None:
        self.where = where
        self.name = name
        self.writable = writable
        self.root = os.path.join(where, SUBDIRECTORY)

    def path(self, key: Key, suffix: str = SUFFIX) -> str:
        return os.path.join(self.root, key.request[:2], f"{key}{suffix}")

    def get(self, key: Key, use: bool) -> bytes | None:
        for _ in range(_ATTEMPTS):
            try:
                return self._read(self.path(key), use and self.writable)
            except (FileNotFoundError, NotADirectoryError):
                break
            except OSError as error:
                if error.errno not in _PASSING_ERRORS:
                    raise
        return None

    def _read(self, path: str, touch: bool) -> bytes:
        with open(path, "rb", opener=files.open_regular) as file:
            status = os.fstat(file.fileno())
            if touch and time.time() - status.st_mtime > TOUCH_SECONDS:
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
            return file.read() if status.st_size <= entry.MAX_BYTES else b""

    def put(self, key: Key, data: bytes) -> None:
        path = self.path(key)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                files.make_directories(os.path.dirname(path))
                with files.replacing(path) as file:
                    file.write(data)
                break
            except OSError as error:
                # ENOENT: someone emptied the cache under us.
                if error.errno not in (*_PASSING_ERRORS, errno.ENOENT) or attempt == _ATTEMPTS:
                    raise

    def keys(self, request: str | None = None) -> list[Key]:
        shards = [os.path.join(self.root, request[:2])] if request else self.shards()
        names = [name for shard in shards for name in _listing(shard) if name.startswith(request or "")]
        return [Key.parse(match[1]) for name in names if (match := re.fullmatch(rf"({PATTERN})\.entry", name))]

    def shards(self) -> list[str]:
        paths = [os.path.join(self.root, name) for name in _listing(self.root) if name in _SHARDS]
        return [path for path in paths if not os.path.islink(path)]

    def lock(self, key: Key) -> Lock:
        from jitcache.cache.lockfile import LockFile

        return LockFile(self.path(key, ".lock"))


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
