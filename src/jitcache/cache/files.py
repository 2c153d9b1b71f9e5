"""Reading and writing single files where others read and write too."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from jitcache.templates.permissions import Readers

TEMPORARY_PATTERN = r"\.[0-9a-f]{16}\.tmp"

# Whatever the umask, others may never write: they could then run code on the GPUs of all who read.
_FILE_MODE, _DIRECTORY_MODE = 0o664, 0o775


def make_directories(path: str) -> None:
    """Make a directory and its parents. Each new one joins its parent's group."""
    if not os.path.isdir(path):
        make_directories(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, _DIRECTORY_MODE)
            join_group(path)


def join_group(path: str) -> None:
    """Give `path` to the group that shares its directory, as the setgid bit would have."""
    with contextlib.suppress(OSError):
        folder = os.stat(os.path.dirname(path))
        if folder.st_mode & stat.S_IWGRP and folder.st_gid != os.lstat(path).st_gid:
            os.lchown(path, -1, folder.st_gid)


def restrict(descriptor: int, folder: str, readers: tuple[int, ...]) -> None:
    """Close a file to all but its owner and the group in `readers`, which gets no more than `folder` gives a group."""
    os.fchmod(descriptor, 0o600)
    for group in readers:
        with contextlib.suppress(OSError, OverflowError):  # the owner is not in that group
            os.fchown(descriptor, -1, group)
            status = os.stat(folder)
            os.fchmod(descriptor, 0o600 | status.st_mode & (0o060 if status.st_gid == group else 0o040))


@contextlib.contextmanager
def replacing(path: str, readers: Readers = None) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, and that only `readers` can ever have opened."""
    mode = _FILE_MODE if readers is None else 0o600
    # Ranks in containers share pids, clocks and seeds, so the name comes from the kernel's generator.
    temporary = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            join_group(temporary)
            if readers:
                restrict(file.fileno(), os.path.dirname(path), readers)
            yield file
            file.flush()
            os.fsync(file.fileno())  # on NFS, a full disk may show only here
            written = os.fstat(file.fileno())
        try:
            os.replace(temporary, path)
        except FileNotFoundError:
            # NFS reports this when it repeats a rename that had succeeded.
            if not os.path.exists(path) or not os.path.samestat(os.stat(path), written):
                raise
    except BaseException:
        remove(temporary)
        raise


def open_regular(path: str, flags: int) -> int:
    """An opener that never waits, as opening a named pipe would."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, _FILE_MODE)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a regular file")
    return descriptor


def open_no_follow(path: str, flags: int) -> int:
    """The opener for a file that is written in place, where someone may have put a symbolic link."""
    return open_regular(path, flags | os.O_NOFOLLOW)


def listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: str) -> bool:
    """Remove a file, and return whether it is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
