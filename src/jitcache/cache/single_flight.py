"""Single flight: of all who miss one key, one builds it while the others wait.

Locks only save work. When one cannot be had, in time or at all, the caller builds for itself.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence

from jitcache import counters, log
from jitcache.cache.entry import Key
from jitcache.cache.tier import Lock, Tier
from jitcache.process import raise_if_cancelled, reraise_callers_timeout

_FIRST_POLL, _LONGEST_POLL = 0.01, 0.2
_ANNOUNCE_SECONDS = 10


@contextlib.contextmanager
def acquire(
    tiers: Sequence[Tier], key: Key, task: str, timeout: float, arrived: Callable[[], bool]
) -> Iterator[Callable[[], None]]:
    """Hold each tier's lock on `key`, or stop waiting early because the entry has `arrived`.

    Yields a function with which to report progress. A wait ends after `timeout` seconds without such a report.
    `task` completes "waiting for another process to ...".
    """
    with contextlib.closing(_Locks(task, timeout, arrived)) as locks:
        for tier in tiers:
            try:
                if (lock := tier.lock(key)) and not locks.take(lock):
                    break
            except Exception as error:
                reraise_callers_timeout(error)
                log.warn_once(
                    ("fault", tier.where),
                    f"cannot lock in the cache at {tier.where} ({error}); ranks may each compile for themselves.",
                )
        yield locks.report_progress


class _Locks:
    """The locks that this process holds on one key. The waits for them share a deadline."""

    def __init__(self, task: str, timeout: float, arrived: Callable[[], bool]) -> None:
        self._task, self._timeout, self._arrived = task, timeout, arrived
        self._deadline = time.monotonic() + timeout
        self._held: list[Lock] = []

    def take(self, lock: Lock) -> bool:
        if is_held := lock.try_acquire() or self._wait_for(lock):
            self._held.append(lock)
        return is_held

    def report_progress(self) -> None:
        for lock in self._held:
            lock.set_progress(os.urandom(8).hex())

    def close(self) -> None:
        while self._held:
            with contextlib.suppress(Exception):  # a lock that was lost or taken over needs no release
                self._held.pop().release()

    def _wait_for(self, lock: Lock) -> bool:
        counters.add("lock_waits")
        started, pause, announced, progress = time.monotonic(), _FIRST_POLL, False, lock.progress()
        while (now := time.monotonic()) < self._deadline:
            if not announced and now - started > _ANNOUNCE_SECONDS:
                announced = True
                log.warning(f"waiting for {lock.holder()} to {self._task}.")
            time.sleep(min(pause, self._deadline - now))
            raise_if_cancelled()
            pause = min(pause * 1.5, _LONGEST_POLL)
            if self._arrived():
                return False
            if lock.try_acquire():
                return True
            if (latest := lock.progress()) not in ("", progress):
                progress, self._deadline = latest, time.monotonic() + self._timeout
                self.report_progress()  # to those who wait behind this process, at a nearer tier
        counters.add("lock_timeouts")
        log.warning(f"{lock.holder()} still holds the lock after JITCACHE_LOCK_TIMEOUT, so this one will {self._task}.")
        return False
