"""A backend as a tier: reads under a deadline, writes in the background, and leases that renew themselves."""

import contextlib
import functools
import importlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from jitcache import counters
from jitcache.cache.circuit_breaker import CircuitBreaker, RefusedError
from jitcache.cache.key import KERNEL, Key
from jitcache.cache.remote import backend as backends
from jitcache.cache.remote.backend import Backend
from jitcache.cache.remote.uploads import Uploads
from jitcache.cache.tier import Lock, this_process, warn_of_fault
from jitcache.templates.permissions import Readers

T = TypeVar("T")

_MAX_POSTPONED = 256
_SLOWEST_BYTES_PER_SECOND = 100_000
_NO_REQUEST = "0" * 64


class Remote:
    name = "remote"
    writable = True

    def __init__(self, backend: Backend) -> None:
        self.where = backend.where
        self._backend = backend
        probe = functools.partial(self._explained, lambda: backend.keys(_NO_REQUEST, KERNEL))
        self._breaker = CircuitBreaker(self.where, backends.TIMEOUT_SECONDS, probe)
        self._breaker.on_close = self._resume
        self._uploads = Uploads()
        self._postponed: deque[tuple[Key, bytes]] = deque(maxlen=_MAX_POSTPONED)  # by an outage
        self._failures: dict[Key, Exception] = {}  # of each key's last upload
        self._queued_bytes = 0

    def get(self, key: Key, use: bool) -> bytes | None:
        return self.ask(lambda: self._backend.get(key, use))

    def put(self, key: Key, data: bytes, readers: Readers = None) -> None:
        """Returns at once. `flush` says how it went."""
        self._queued_bytes += len(data)
        self._uploads.submit(key.request, functools.partial(self._upload, key, data))

    def flush(self, key: Key) -> None:
        seconds = 2 * backends.TIMEOUT_SECONDS + self._queued_bytes / _SLOWEST_BYTES_PER_SECOND
        if not self._uploads.wait(key.request, seconds):
            raise OSError(f"an upload did not finish within {seconds:.0f} s")
        if failure := self._failures.get(key):
            raise failure

    def touch(self, key: Key) -> None:
        pass

    def remove(self, key: Key) -> bool:
        with contextlib.suppress(OSError, RefusedError):
            self.ask(lambda: self._backend.remove(key))
            return True
        return False

    def keys(self, request: str | None = None, kind: str = KERNEL) -> list[Key]:
        """List the keys of one request. With none it lists nothing, since a fleet's whole store is too large."""
        return self.ask(lambda: self._backend.keys(request, kind)) if request else []

    def scan(self, kind: str) -> Iterator[Key]:
        """Every key of a kind. Only a command that needs them all should ask."""
        pages = self._backend.scan(kind)  # a generator, which asks nothing yet
        while (page := self.ask(lambda: next(pages, None))) is not None:
            yield from page

    def sweep(self, dry_run: bool) -> int:
        return self.ask_unbounded(lambda: self._backend.sweep(dry_run))

    def lock(self, key: Key) -> Lock:
        return _Lock(self, self._backend.lease(key), functools.partial(self._uploads.submit, key.request))

    def ask(self, work: Callable[[], T]) -> T:
        self._import_client()  # which on a busy node can take longer than the deadline
        return self._breaker.run(functools.partial(self._explained, work))

    def ask_unbounded(self, work: Callable[[], T]) -> T:
        self._import_client()
        return self._breaker.run_unbounded(functools.partial(self._explained, work))

    def _import_client(self) -> None:
        try:
            importlib.import_module(self._backend.library)
        except ImportError:
            package = self._backend.library.partition(".")[0]
            raise RefusedError(f"its client is missing: pip install {package}") from None

    def _explained(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except RefusedError:
            raise
        except Exception as error:
            raise self._backend.explain(error) from None

    def _upload(self, key: Key, data: bytes) -> None:
        try:
            self.ask_unbounded(lambda: self._backend.put(key, data))
            self._failures.pop(key, None)
        except Exception as error:
            self._failures[key] = type(error)(str(error))  # without the traceback, which holds the data
            if not isinstance(error, RefusedError):
                self._postponed.append((key, data))
            counters.add("write_errors")
            warn_of_fault(self, "write to", error)
        self._queued_bytes -= len(data)

    def _resume(self) -> None:
        for _ in range(len(self._postponed)):
            self.put(*self._postponed.popleft())


class _Lock:
    """Its holder keeps renewing it, so that it lapses within seconds of a kill or a stop."""

    def __init__(self, remote: Remote, lease: backends.Lease, after_uploads: Callable[..., None]) -> None:
        self._remote, self._lease, self._after_uploads = remote, lease, after_uploads
        self._released = threading.Event()
        self._progress = ""  # goes out with the next renewal
        self._busy = threading.Lock()  # a renewal in flight could bring a released lease back

    def try_acquire(self) -> bool:
        if not self._remote.ask(lambda: self._lease.acquire(this_process())):
            return False
        threading.Thread(target=self._keep_renewing, name="jitcache-lease", daemon=True).start()
        return True

    def release(self) -> None:
        self._after_uploads(self._release)

    def holder(self) -> str:
        return self._remote.ask(self._lease.holder) or "another process"

    def set_progress(self, token: str) -> None:
        self._progress = token

    def progress(self) -> str:
        return self._remote.ask(self._lease.progress)

    def _keep_renewing(self) -> None:
        while not self._released.wait(backends.LEASE_SECONDS / 3):
            with self._busy, contextlib.suppress(Exception):  # then it lapses, and at worst another node compiles too
                if not self._released.is_set():
                    self._lease.renew(self._progress)

    def _release(self) -> None:
        self._released.set()
        with self._busy, contextlib.suppress(Exception):
            self._remote.ask_unbounded(self._lease.release)
