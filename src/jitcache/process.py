"""The state of this process, and what becomes of it in a forked child."""

import os
from _thread import RLock, get_ident  # `threading` would add a millisecond to a warm start
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threading import Condition

    from jitcache.artifacts.recording import Recorder
    from jitcache.cache.store import Store
    from jitcache.compiler.pool import Worker
    from jitcache.compiler.toolchain import Toolchain
    from jitcache.runtime.devices import Host
    from jitcache.runtime.watching import Watcher

MAX_WORKERS = 16


class Cancelled(BaseException):
    """Unwinds a thread whose batch was given up. Like KeyboardInterrupt, it passes `except Exception`."""


class Batch:
    """The threads of one parallel warmup."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.cancelled = False


class State:
    def __init__(self) -> None:
        # A child inherits these.
        self.warned: set[object] = set()  # the topics of warnings that are given once
        self.recorded: set[tuple[str, str]] = set()  # each manifest's path with each table that was noted for it
        self.prebuilt: list[str] = []  # from add_prebuilt
        self.logger_level: int | None = None  # the program's own, while a setting overrides it
        self.cuda_started_in: int | None = None  # a process id
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lock = RLock()  # held while the store or the host is made
        self.counter_lock = RLock()
        self.counters: dict[str, int] = {}
        self.stores: dict[object, Store] = {}  # at most one, by the settings that it was made from
        self.lock_files: dict[object, int] = {}  # the descriptor of each that is open
        self.host: Host | None = None
        self.watched: dict[int, Watcher] = {}  # by thread
        self.idle_workers: dict[Toolchain, list[Worker]] = {}
        self.compiling: set[object] = set()  # a token for each busy worker
        self.pool_changed: Condition | None = None
        self.batches: dict[int, Batch] = {}  # by thread
        self.recording_lock = RLock()
        self.recorders: dict[str, Recorder] = {}  # by the manifest's path

    def after_fork(self) -> None:
        """The parent's locks may be held, its driver handles are void, and its compile workers are its own."""
        for workers in self.idle_workers.values():
            for worker in workers:
                worker.disown()
        for descriptor in self.lock_files.values():  # or the lock would outlive a killed parent
            os.close(descriptor)
        if self.host:
            self.host.close()
        self._start_afresh()


state = State()
os.register_at_fork(after_in_child=state.after_fork)


def current_batch() -> Batch | None:
    return state.batches.get(get_ident())


def raise_if_cancelled() -> None:
    """Ctrl-C reaches only the main thread, so a long wait in any other calls this now and then."""
    if (batch := current_batch()) and batch.cancelled:
        raise Cancelled


def reraise_callers_timeout(error: BaseException) -> None:
    """An alarm handler's TimeoutError can surface anywhere, and is an OSError. The system's own has an errno."""
    if isinstance(error, TimeoutError) and error.errno is None:
        raise error


def default_workers() -> int:
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)
