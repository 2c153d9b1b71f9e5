"""A lock on one key of a directory. The kernel frees it at once if its holder dies."""

import contextlib
import os

from jitcache.cache import files
from jitcache.cache.tier import this_process


class LockFile:
    def __init__(self, path: str) -> None:
        import filelock

        self.path = path
        self._held = filelock.Timeout  # not any TimeoutError, which may be the caller's alarm
        # A soft lock would outlive a killed holder; where flock is missing, no lock is better.
        self._lock = filelock.FileLock(path, fallback_to_soft=False)

    def try_acquire(self) -> bool:
        files.make_directories(os.path.dirname(self.path))
        try:
            self._lock.acquire(blocking=False)
        except (self._held, FileNotFoundError):  # held, or someone has just emptied the cache
            return False
        files.join_group(self.path)
        with contextlib.suppress(OSError), open(self.path, "r+b", opener=files.open_regular) as file:
            file.write(this_process().encode().ljust(200))
        return True

    def release(self) -> None:
        # Unlinking lets two ranks hold "the" lock for a moment. By then the entry is there for both to
        # find, and it keeps lock files from piling up.
        files.remove(self.path)
        self._lock.release()

    def holder(self) -> str:
        with contextlib.suppress(OSError), open(self.path, "rb", opener=files.open_regular) as file:
            if name := file.read(200).decode(errors="replace").strip():
                return name
        return "another process"
