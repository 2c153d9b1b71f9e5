"""What the remote tier asks of a server's client."""

from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

from jitcache.cache.circuit_breaker import RefusedError
from jitcache.cache.entry import Key

TIMEOUT_SECONDS = 5
LEASE_SECONDS = 3


class Lease(Protocol):
    """A lock that lapses unless it is renewed within LEASE_SECONDS."""

    def acquire(self, holder: str) -> bool: ...

    def renew(self, progress: str) -> None: ...

    def release(self) -> None: ...

    def holder(self) -> str: ...

    def progress(self) -> str:
        """The token of the holder's latest renewal."""


class Backend(Protocol):
    """A server's client, made from its URL. A malformed URL raises ValueError, and any method may block."""

    where: str  # holds no secret
    library: str  # the module of its client

    def get(self, key: Key, use: bool) -> bytes | None: ...

    def put(self, key: Key, data: bytes) -> None: ...

    def remove(self, key: Key) -> None: ...

    def keys(self, request: str, kind: str) -> list[Key]: ...

    def scan(self, kind: str) -> Iterator[list[Key]]:
        """Every key of a kind, with few requests for each page."""

    def lease(self, key: Key) -> Lease: ...

    def sweep(self, dry_run: bool) -> int:
        """Remove the leases that killed holders have left, and return how many there were."""

    def explain(self, error: Exception) -> OSError | RefusedError:
        """Reword the client's error. Its own words are never passed on, since a server may quote a secret in them."""


class Misconfigured:
    """Stands for a malformed URL, in which there is no telling which part is the password."""

    where = "JITCACHE_REMOTE"
    library = __name__

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RefusedError(self._problem)

    get = put = remove = keys = scan = lease = sweep = explain = _refuse
