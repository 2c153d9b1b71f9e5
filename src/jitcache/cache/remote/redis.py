"""Redis and Redis Cluster. A request is a hash, with a field for each toolchain that has built it."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from jitcache.cache.circuit_breaker import RefusedError
from jitcache.cache.entry import FORMAT_VERSION, KEY_PATTERN, MAX_BYTES, Key, qualifier
from jitcache.cache.remote import backend

_URL = re.compile(r"(rediss?://)(?:[^/?#]*@)?([\w.\-]+|\[[0-9a-fA-F:]+\])(:\d+)?(/\d*)?(?:\?[^@]*)?")
_PAGE = 100


class _WrongServerError(Exception):
    """The server is of the wrong kind. The message is ours, so it is safe to show."""


def prefix(kind: str) -> str:
    return f"jitcache:{qualifier(kind, ':')}v{FORMAT_VERSION}:"


class Redis:
    library = "redis"

    def __init__(self, url: str) -> None:
        if not (match := _URL.fullmatch(url)):
            raise ValueError("it must be redis://[USER:PASSWORD@]HOST[:PORT][/DB], with the password percent-encoded")
        self.where = "".join(filter(None, match.groups()))
        self._url = url
        self._connected: Any = None

    def get(self, key: Key, use: bool) -> bytes | None:
        import redis

        client, name = self._client(), prefix(key.kind) + key.request
        if client.hstrlen(name, key.toolchain) > MAX_BYTES:
            return b""
        data: bytes | None = client.hget(name, key.toolchain)
        # The first release sets an expiry, which a user who may only read could not put off.
        if data and use and client.ttl(name) >= 0:
            with contextlib.suppress(redis.ResponseError):
                client.persist(name)
        return data

    def put(self, key: Key, data: bytes) -> None:
        client, name = self._client(), prefix(key.kind) + key.request
        client.hset(name, key.toolchain, data)
        client.persist(name)

    def remove(self, key: Key) -> None:
        self._client().hdel(prefix(key.kind) + key.request, key.toolchain)

    def keys(self, request: str, kind: str) -> list[Key]:
        fields = self._client().hkeys(prefix(kind) + request)
        names = [f"{request}-{field.decode(errors='replace')}" for field in sorted(fields)]
        return [Key.parse(name, kind) for name in names if re.fullmatch(KEY_PATTERN, name)]

    def scan(self, kind: str) -> Iterator[list[Key]]:
        names = self._client().scan_iter(match=prefix(kind) + "[0-9a-f]" * 64, count=1000)
        while page := list(itertools.islice(names, _PAGE)):
            yield [key for name in page for key in self.keys(name[-64:].decode(), kind)]

    def lease(self, key: Key) -> backend.Lease:
        return _Lease(self._client, f"{prefix(key.kind)}lock:{key}")

    def sweep(self, dry_run: bool) -> int:
        return 0  # the server expires them

    def explain(self, error: Exception) -> OSError | RefusedError:
        import ssl

        import redis.exceptions as errors

        cause = error.__cause__ or error.__context__
        if isinstance(error, _WrongServerError):
            return OSError(str(error))
        if isinstance(cause, ssl.SSLCertVerificationError):
            return OSError(f"its TLS certificate is not accepted ({cause.verify_message}); ?ssl_ca_certs= names a CA")
        if isinstance(cause, ssl.SSLError):
            return OSError(f"TLS failed ({cause.reason}); for a server without it, write redis://")
        if isinstance(error, errors.AuthenticationError):
            return OSError("it refused the password")
        if isinstance(error, errors.ClusterError | errors.RedisClusterException):
            return OSError("the cluster is down, or one of its nodes cannot be reached")
        if isinstance(error, errors.ResponseError):
            return RefusedError(f"it refused the request ({type(error).__name__})")
        if isinstance(error, errors.ConnectionError | errors.TimeoutError):
            return OSError("it cannot be reached")
        return OSError(f"it is not Redis, or the URL has a wrong option ({type(error).__name__})")

    def _client(self) -> Any:
        if self._connected is None:
            import redis.backoff
            import redis.retry

            # One retry at once, for a connection that was dropped while it lay idle.
            options: dict[str, Any] = {"retry": redis.retry.Retry(redis.backoff.NoBackoff(), 1)}
            options |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), backend.TIMEOUT_SECONDS)
            client = redis.Redis.from_url(self._url, **options)
            mode = _mode_of(client)
            if mode == b"sentinel":
                raise _WrongServerError("it is a Redis Sentinel. Give an address that leads to the primary")
            self._connected = redis.RedisCluster.from_url(self._url, **options) if mode == b"cluster" else client
        return self._connected


def _mode_of(client: Any) -> bytes | None:
    """HELLO is allowed to every user, unlike INFO. A proxy may not know it."""
    import redis

    try:
        reply = client.execute_command("HELLO")
    except redis.ResponseError:
        return None
    fields = reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
    mode: bytes | None = fields.get(b"mode")
    return mode


class _Lease:
    def __init__(self, client: Callable[[], Any], name: str) -> None:
        self._client, self._name = client, name
        self._lock: Any = None

    def acquire(self, holder: str) -> bool:
        self._lock = self._client().lock(self._name, backend.LEASE_SECONDS, blocking=False, thread_local=False)
        return bool(self._lock.acquire(token=f"{os.urandom(8).hex()} {holder}"))

    def renew(self, progress: str) -> None:
        self._lock.reacquire()
        if progress:
            self._client().set(f"{self._name}:progress", progress, px=int(backend.LEASE_SECONDS * 1000))

    def release(self) -> None:
        from redis.exceptions import LockError

        with contextlib.suppress(LockError):  # it has lapsed
            self._lock.release()

    def holder(self) -> str:
        token: bytes = self._client().get(self._name) or b""
        return token[:200].decode(errors="replace").partition(" ")[2]

    def progress(self) -> str:
        token: bytes = self._client().get(f"{self._name}:progress") or b""
        return token.decode(errors="replace")
