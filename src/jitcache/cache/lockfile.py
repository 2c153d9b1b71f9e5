"""A lock on one key of a directory. The kernel frees it at once if its holder dies."""

import contextlib
import os

from jitcache.cache import files
from jitcache.cache.tier import this_process

_FIELD_BYTES = 200
_HOLDER, _PROGRESS = 0, _FIELD_BYTES  # offsets in the file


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
            os.close(files.open_no_follow(self.path, os.O_CREAT))  # filelock would leave its mode to the umask
            self._lock.acquire(blocking=False)
        except (self._held, FileNotFoundError):  # held, or someone has just emptied the cache
            return False
        files.join_group(self.path)
        self._write(_HOLDER, this_process())
        return True

    def release(self) -> None:
        # Unlinking lets two ranks hold "the" lock for a moment. By then the entry is there for both to
        # find, and it keeps lock files from piling up.
        files.remove(self.path)
        self._lock.release()

    def holder(self) -> str:
        return self._read(_HOLDER) or "another process"

    def set_progress(self, token: str) -> None:
        self._write(_PROGRESS, token)

    def progress(self) -> str:
        return self._read(_PROGRESS)

    # The file is opened each time, since NFS shows another node's write only between a close and an open.
    def _write(self, offset: int, text: str) -> None:
        with contextlib.suppress(OSError), open(self.path, "r+b", opener=files.open_no_follow) as file:
            os.pwrite(file.fileno(), text.encode().ljust(_FIELD_BYTES), offset)

    def _read(self, offset: int) -> str:
        with contextlib.suppress(OSError), open(self.path, "rb", opener=files.open_regular) as file:
            return os.pread(file.fileno(), _FIELD_BYTES, offset).decode(errors="replace").strip()
        return ""
