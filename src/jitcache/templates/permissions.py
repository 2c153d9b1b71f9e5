"""Who may read a source, so that no file which holds its text is more readable."""

import os
import stat
from collections.abc import Iterable

from jitcache.process import reraise_callers_timeout

# The groups that may read a file besides its owner, of which there is at most one. None stands for everyone.
Readers = tuple[int, ...] | None


def readers_of(file: str | int) -> Readers:
    """Take a path or a descriptor. Only the file's own mode counts, as it does for `cp`."""
    try:
        status = os.stat(file)
    except OSError as error:  # it has gone since it was read
        reraise_callers_timeout(error)
        return ()
    if status.st_mode & stat.S_IROTH:
        return None
    return (status.st_gid,) if status.st_mode & stat.S_IRGRP else ()


def narrowest(all_readers: Iterable[Readers]) -> Readers:
    """The readers that several files have in common."""
    limits = [set(each) for each in all_readers if each is not None]
    return tuple(set.intersection(*limits)) if limits else None


def is_within(readers: Readers, limit: Readers) -> bool:
    return narrowest([readers, limit]) == readers
