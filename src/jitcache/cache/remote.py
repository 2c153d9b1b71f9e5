"""The remote tier: Redis, which also gives one compile across nodes."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jitcache.cache.circuit_breaker import CircuitBreaker, RefusedError
from jitcache.cache.entry import FORMAT_VERSION, MAX_BYTES
from jitcache.cache.key import KERNEL, PATTERN, Key, qualifier
from jitcache.cache.tier import Lock, this_process

T = TypeVar("T")

TIMEOUT_SECONDS = 5
LEASE_SECONDS = 3
KEEP_SECONDS = 30 * 86400

_URL = re.compile(r"(rediss?://)(?:[^/?#]*@)?([\w.\-]+|\[[0-9a-fA-F:]+\])(:\d+)?(/\d*)?(?:\?[^@]*)?")


def prefix(kind: str) -> str:
    return f"jitcache:{qualifier(kind, ':')}v{FORMAT_VERSION}:"


class Remote:
    """A request is a hash, with a field for each toolchain that has built it."""

    name = "remote"
    writable = True

    def __init__(self, url: str) -> None:
        self._url = url
        match = _URL.fullmatch(url)
        # In a malformed URL there is no telling which part is the password.
        self.where = "".join(filter(None, match.groups())) if match else "JITCACHE_REMOTE"
        self._breaker = CircuitBreaker(TIMEOUT_SECONDS)
        self._client: Any = None

    def get(self, key: Key, use: bool) -> bytes | None:
        def fetch(client: Any) -> bytes | None:
            name = prefix(key.kind) + key.request
            if client.hstrlen(name, key.toolchain) > MAX_BYTES:
                return b""
            data: bytes | None = client.hget(name, key.toolchain)
            if data and use:
                client.pipeline(transaction=False).expire(name, KEEP_SECONDS).execute(raise_on_error=False)
            return data

        return self.ask(fetch)

    def put(self, key: Key, data: bytes) -> None:
        name = prefix(key.kind) + key.request
        self.ask(lambda client: (client.hset(name, key.toolchain, data), client.expire(name, KEEP_SECONDS)))

    def keys(self, request: str | None = None, kind: str = KERNEL) -> list[Key]:
        """List the keys of one request. With none it lists nothing, since a fleet's whole store is too large."""
        fields = self.ask(lambda client: client.hkeys(prefix(kind) + request)) if request else []
        names = [f"{request}-{field.decode(errors='replace')}" for field in sorted(fields)]
        return [Key.parse(name, kind) for name in names if re.fullmatch(PATTERN, name)]

    def scan(self) -> Iterator[Key]:
        """Every kernel's key, a page at a time. Only a command that needs them all should ask."""
        cursor = None
        while cursor != 0:
            cursor, names = self.ask(functools.partial(_page, cursor or 0))
            for name in names:
                yield from self.keys(name.decode(errors="replace").removeprefix(prefix(KERNEL)))

    def lock(self, key: Key) -> Lock:
        return _Lease(self, f"{prefix(key.kind)}lock:{key}")

    def ask(self, work: Callable[[Any], T]) -> T:
        if not _URL.fullmatch(self._url):
            raise OSError("it must be redis://[USER:PASSWORD@]HOST[:PORT][/DB], with the password percent-encoded")
        try:
            import redis.backoff
            import redis.retry
        except ImportError:
            raise OSError("its client is missing: pip install redis") from None

        def attempt() -> T:
            try:
                if self._client is None:
                    # One retry at once, for a connection that was dropped while it lay idle.
                    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
                    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), TIMEOUT_SECONDS)
                    self._client = redis.Redis.from_url(self._url, retry=retry, **timeouts)
                return work(self._client)
            # The error's own words are never passed on, since a server may quote the password in them.
            except redis.AuthenticationError:
                raise OSError("it refused the password") from None
            except redis.ResponseError as error:
                raise RefusedError(f"it refused the request ({type(error).__name__})") from None
            except (redis.ConnectionError, redis.TimeoutError):
                raise OSError("it cannot be reached") from None
            except Exception as error:
                raise OSError(f"it is not Redis, or the URL has a wrong option ({type(error).__name__})") from None

        return self._breaker.run(attempt)


def _page(cursor: int, client: Any) -> Any:
    return client.scan(cursor, match=prefix(KERNEL) + "[0-9a-f]" * 64, count=1000)


class _Lease:
    """A lock that its holder keeps renewing, so that it lapses within seconds of a kill or a stop."""

    def __init__(self, remote: Remote, name: str) -> None:
        self._remote, self._name = remote, name
        self._lock = remote.ask(lambda client: client.lock(name, LEASE_SECONDS, blocking=False, thread_local=False))
        self._released = threading.Event()

    def try_acquire(self) -> bool:
        token = f"{os.urandom(8).hex()} {this_process()}"
        if not self._remote.ask(lambda _: self._lock.acquire(token=token)):
            return False
        threading.Thread(target=self._renew, name="jitcache-lease", daemon=True).start()
        return True

    def _renew(self) -> None:
        with contextlib.suppress(Exception):  # then it lapses, and at worst another node compiles too
            while not self._released.wait(LEASE_SECONDS / 3):
                self._lock.reacquire()

    def release(self) -> None:
        def release_if_ours(_: object) -> None:
            from redis.exceptions import LockError

            with contextlib.suppress(LockError):
                self._lock.release()

        self._released.set()
        self._remote.ask(release_if_ours)

    def holder(self) -> str:
        token = self._remote.ask(lambda client: client.get(self._name)) or b""
        return token[:200].decode(errors="replace").partition(" ")[2] or "another process"
