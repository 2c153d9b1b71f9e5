"""Bound the wait for a tier whose library can hang, and spare callers that wait until the tier is back."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from jitcache import log
from jitcache.process import reraise_callers_timeout

T = TypeVar("T")

PROBE_SECONDS = 2


class RefusedError(Exception):
    """The tier is alive and said no, as a read-only replica does. Other requests may still work."""


class CircuitBreaker:
    """A failure opens it, and then each call fails at once. A background thread probes the tier, and closes it."""

    def __init__(self, where: str, seconds: float, probe: Callable[[], object]) -> None:
        self.on_close: Callable[[], None] = lambda: None
        self._where, self._seconds, self._probe = where, seconds, probe
        self._failure: str | None = None
        self._has_recovered = False  # and no real request has confirmed it yet
        self._lock = threading.Lock()

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` under the deadline."""
        return self.run_unbounded(lambda: _bounded(work, self._seconds))

    def run_unbounded(self, work: Callable[[], T]) -> T:
        """Run `work` with no deadline and no new thread. This suits a background thread, for which nobody waits."""
        if failure := self._failure:
            raise OSError(failure)
        try:
            result = work()
        except RefusedError:
            raise
        except Exception as error:
            reraise_callers_timeout(error)
            self._open(reason := str(error) or type(error).__name__)
            raise OSError(reason) from None
        if self._has_recovered:
            self._has_recovered = False
            log.warned.discard(("fault", self._where))  # the next outage is news again
        return result

    def _open(self, reason: str) -> None:
        with self._lock:
            was_open, self._failure = self._failure, reason
        if not was_open:
            threading.Thread(target=_probe, args=(weakref.ref(self),), name="jitcache-probe", daemon=True).start()

    def _try_to_close(self) -> bool:
        try:
            _bounded(self._probe, self._seconds)
        except RefusedError:
            pass
        except Exception:
            return False
        self._failure, self._has_recovered = None, True
        log.info(f"the cache at {self._where} answers again")
        self.on_close()
        return True


def _probe(reference: "weakref.ref[CircuitBreaker]") -> None:
    """Probe the tier until it is back, or is no longer in use."""
    while True:
        time.sleep(PROBE_SECONDS)
        breaker = reference()
        if breaker is None or breaker._try_to_close():
            return
        del breaker


def _bounded(work: Callable[[], T], seconds: float) -> T:
    """Run `work` on a thread with a deadline, since no socket timeout bounds DNS or a slow reply."""
    outcome: dict[str, Any] = {}

    def attempt() -> None:
        try:
            outcome["result"] = work()
        except Exception as error:
            outcome["error"] = error

    thread = threading.Thread(target=attempt, name="jitcache-tier", daemon=True)
    thread.start()
    thread.join(seconds)
    if "result" not in outcome:
        raise outcome.pop("error", None) or OSError(f"it did not answer within {seconds:g} s")
    result: T = outcome["result"]
    return result
