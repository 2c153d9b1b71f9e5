"""Single flight for a compile that Triton runs.

Triton tells its cache manager when a compile starts and when it succeeds, but not when it fails. Nor is the manager
freed then, since the exception refers to it. So a thread holds the locks, and lets go once the frame of
`triton.compile` has left its stack.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from jitcache import settings
from jitcache.cache.entry import Key
from jitcache.cache.store import Hit, Query, Store

_POLL_SECONDS = 0.02


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


class Flight:
    def __init__(self, store: Store, query: Query, key: Key, what: str, compiling: FrameType) -> None:
        """`compiling` is the frame of `triton.compile`, in the calling thread."""
        self._store, self._query = store, query
        self._compiling: FrameType | None = compiling
        self._caller = threading.get_ident()
        self._hit: Hit | None = None
        self._decided, self._finished = threading.Event(), threading.Event()
        arguments = key, f"compile {what}", settings.current().lock_timeout
        self._holder = threading.Thread(target=self._hold, args=arguments, name="jitcache-triton")

    def wait(self) -> Hit | None:
        """Return what another rank has compiled, or None once it is this one's turn."""
        with contextlib.suppress(RuntimeError):  # no thread can start, so it compiles without the locks
            self._holder.start()
            self._decided.wait()
        if self._hit:
            self.finish()
        return self._hit

    def finish(self) -> None:
        self._finished.set()
        if self._holder.is_alive():
            self._holder.join()

    def _hold(self, key: Key, task: str, timeout: float) -> None:
        try:
            with self._store.single_flight(key, task, timeout, lambda: self._arrived() or self._abandoned()):
                if not self._arrived():
                    self._decided.set()
                    while not (self._finished.wait(_POLL_SECONDS) or self._abandoned()):
                        pass
        finally:
            self._compiling = None  # it refers to the manager, and so to this
            self._decided.set()

    def _arrived(self) -> bool:
        self._hit = self._hit or self._store.find(self._query)
        return self._hit is not None

    def _abandoned(self) -> bool:
        return not any(frame is self._compiling for frame in stack(sys._current_frames().get(self._caller)))
