"""A backend as a tier: reads under a deadline, writes in the background, and leases that renew themselves."""

import contextlib
import functools
import importlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from jitcache import counters
from jitcache.cache.circuit_breaker import CircuitBreaker, RefusedError
from jitcache.cache.entry import KERNEL, Key
from jitcache.cache.remote import backend as backends
from jitcache.cache.remote.backend import Backend
from jitcache.cache.tier import Lock, this_process, warn_of_fault
from jitcache.errors import JitCacheError
from jitcache.templates.permissions import Readers

T = TypeVar("T")

EXIT_SECONDS = 10

_LANES = 4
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
        self._uploads = _Uploads()
        self._postponed: deque[tuple[Key, bytes]] = deque(maxlen=_MAX_POSTPONED)  # by an outage
        self._failures: dict[Key, Exception] = {}  # of each key's last upload
        self._queued_bytes = 0

    def get(self, key: Key, use: bool) -> bytes | None:
        return self.ask(lambda: self._backend.get(key, use))

    def put(self, key: Key, data: bytes, readers: Readers = None) -> None:
        """Start an upload, and return at once. `flush` says how it went."""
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

    def scan(self, kinds: Iterable[str]) -> Iterator[Key]:
        """Every key of these kinds. Only a command that needs them all should ask."""
        pages = (page for kind in kinds for page in self._backend.scan(kind))  # which asks nothing yet
        try:
            while (page := self.ask(lambda: next(pages, None))) is not None:
                yield from page
        except (OSError, RefusedError) as error:
            raise JitCacheError(f"cannot list the cache at {self.where}: {error}.") from None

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
    """A lease that its holder keeps renewing, so that it lapses within seconds of a kill or a stop."""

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


class _Uploads:
    """Work for a remote that no caller should wait for.

    The jobs of one request run in order, so that a lease is released only once its entry is there. No thread exists
    while there is nothing to do, which leaves the process free to fork.
    """

    def __init__(self) -> None:
        self._lanes: list[deque[Callable[[], object]]] = [deque() for _ in range(_LANES)]
        self._changed = threading.Condition()

    def submit(self, request: str, job: Callable[[], object]) -> None:
        """Queue a job, which must not raise."""
        lane = self._lanes[int(request[:2], 16) % _LANES]
        with self._changed:
            was_idle = not any(self._lanes)
            lane.append(job)
            if len(lane) > 1:
                return
        try:
            if was_idle:
                threading.Thread(target=self._delay_exit, name="jitcache-exit", daemon=False).start()
            threading.Thread(target=self._work, args=(lane,), name="jitcache-upload", daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down
            self._work(lane)

    def wait(self, request: str, seconds: float) -> bool:
        """Wait for what has been submitted for this request so far."""
        done = threading.Event()
        self.submit(request, done.set)
        return done.wait(seconds)

    def _work(self, lane: deque[Callable[[], object]]) -> None:
        while True:
            lane[0]()
            with self._changed:
                lane.popleft()
                self._changed.notify_all()
                if not lane:
                    return

    def _delay_exit(self) -> None:
        """Python waits for this thread, also in a child of multiprocessing, where no atexit handler runs."""
        deadline = None
        with self._changed:
            while any(self._lanes) and (deadline is None or time.monotonic() < deadline):
                self._changed.wait(0.1)
                if deadline is None and not threading.main_thread().is_alive():
                    deadline = time.monotonic() + EXIT_SECONDS
