"""Reading and writing single files where others read and write too."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

TEMPORARY_PATTERN = r"\.[0-9a-f]{16}\.tmp"


def make_directories(path: str) -> None:
    """Like `os.makedirs`, and each new directory joins its parent's group."""
    if not os.path.isdir(path):
        make_directories(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            join_group(path)


def join_group(path: str) -> None:
    """Give `path` to the group that shares its directory, as the setgid bit would have."""
    with contextlib.suppress(OSError):
        folder = os.stat(os.path.dirname(path))
        if folder.st_mode & stat.S_IWGRP and folder.st_gid != os.lstat(path).st_gid:
            os.lchown(path, -1, folder.st_gid)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    # Ranks in containers share pids, clocks and seeds, so the name comes from the kernel's generator.
    temporary = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        with open(temporary, "xb") as file:  # not mkstemp, whose mode 600 would lock other users out
            join_group(temporary)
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
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a regular file")
    return descriptor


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
