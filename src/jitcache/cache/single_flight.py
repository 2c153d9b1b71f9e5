"""Single flight: of all who miss one key, one builds it while the others wait.

Locks only save work. When one cannot be had, in time or at all, the caller builds for itself.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from jitcache import counters, log
from jitcache.cache.key import Key
from jitcache.cache.tier import Lock, Tier
from jitcache.process import raise_if_cancelled, reraise_callers_timeout

_FIRST_POLL, _LONGEST_POLL = 0.01, 0.2
_ANNOUNCE_SECONDS = 10


@contextlib.contextmanager
def acquire(tiers: Sequence[Tier], key: Key, task: str, timeout: float, arrived: Callable[[], bool]) -> Iterator[None]:
    """Hold each tier's lock on `key`, or stop waiting early because the entry has `arrived`.

    `task` completes "waiting for another process to ...".
    """
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as held:
        for tier in tiers:
            try:
                lock = tier.lock(key)
                if lock is None:
                    continue
                if not _wait_for(lock, task, deadline, arrived):
                    break
                held.callback(_release, lock)
            except Exception as error:
                reraise_callers_timeout(error)
                log.warn_once(
                    ("fault", tier.where),
                    f"cannot lock in the cache at {tier.where} ({error}); ranks may each compile for themselves.",
                )
        yield


def _wait_for(lock: Lock, task: str, deadline: float, arrived: Callable[[], bool]) -> bool:
    if lock.try_acquire():
        return True
    counters.add("lock_waits")
    started, pause, announced = time.monotonic(), _FIRST_POLL, False
    while (now := time.monotonic()) < deadline:
        if not announced and now - started > _ANNOUNCE_SECONDS:
            announced = True
            log.warning(f"waiting up to {deadline - now:.0f} s more for {lock.holder()} to {task}.")
        time.sleep(min(pause, deadline - now))
        raise_if_cancelled()
        pause = min(pause * 1.5, _LONGEST_POLL)
        if arrived():
            return False
        if lock.try_acquire():
            return True
    counters.add("lock_timeouts")
    log.warning(f"{lock.holder()} still holds the lock after JITCACHE_LOCK_TIMEOUT, so this one will {task}.")
    return False


def _release(lock: Lock) -> None:
    with contextlib.suppress(Exception):  # a lock that was lost or taken over needs no release
        lock.release()
