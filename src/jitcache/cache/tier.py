"""What the store asks of a place that holds entries, and of a lock."""

import os
from typing import Protocol

from jitcache import log
from jitcache.cache.entry import KERNEL, Key
from jitcache.errors import current_rank
from jitcache.process import reraise_callers_timeout
from jitcache.templates.permissions import Readers


class Lock(Protocol):
    def try_acquire(self) -> bool: ...

    def release(self) -> None: ...

    def holder(self) -> str: ...

    def set_progress(self, token: str) -> None:
        """Show waiters that the work goes on. Never raises, and never waits for a server."""

    def progress(self) -> str:
        """The holder's latest token, or an empty string."""


class Tier(Protocol):
    """A place that holds entries. Any method may raise anything, which the store turns into a miss and a warning."""

    name: str  # an artifact's origin
    where: str  # for messages; holds no secret
    writable: bool

    def get(self, key: Key, use: bool) -> bytes | None:
        """Read an entry. With `use`, the read puts off the entry's eviction."""

    def put(self, key: Key, data: bytes, readers: Readers = None) -> None:
        """Write an entry. `readers` limits who can read a file, while a server has its own access control."""

    def flush(self, key: Key) -> None:
        """Wait for a `put` that goes on in the background, and raise its error."""

    def touch(self, key: Key) -> None:
        """Count a use that a nearer tier has served."""

    def remove(self, key: Key) -> bool: ...

    def keys(self, request: str | None = None, kind: str = KERNEL) -> list[Key]:
        """All the keys of every kind, or those of one request of one kind."""

    def lock(self, key: Key) -> Lock | None: ...


def this_process() -> str:
    """How a lock's holder names itself to those who wait."""
    rank = current_rank()
    return f"process {os.getpid()} on {os.uname().nodename}" + ("" if rank is None else f" (rank {rank})")


def warn_of_fault(tier: Tier, verb: str, error: Exception) -> str:
    """Warn once for each outage, and return the reason."""
    reraise_callers_timeout(error)
    reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error).rstrip(".")
    log.warn_once(("fault", tier.where), f"cannot {verb} the cache at {tier.where}: {reason}. Carrying on without.")
    return reason
