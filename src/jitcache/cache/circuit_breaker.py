"""Bound the wait for a tier whose library can hang, and stop asking once it has failed."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class RefusedError(Exception):
    """The tier is alive and said no, as a read-only replica does. Other requests may still work."""


class CircuitBreaker:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._failure: str | None = None

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` under the deadline. It gets a thread, since no socket timeout bounds DNS or a slow reply."""
        if self._failure:
            raise OSError(self._failure)
        outcome: dict[str, Any] = {}

        def attempt() -> None:
            try:
                outcome["result"] = work()
            except Exception as error:
                outcome["error"] = error

        thread = threading.Thread(target=attempt, name="jitcache-tier", daemon=True)
        thread.start()
        thread.join(self._seconds)
        if "result" in outcome:
            result: T = outcome["result"]
            return result
        error = outcome.get("error", f"it did not answer within {self._seconds:g} s")
        if isinstance(error, RefusedError):
            raise error
        self._failure = str(error) or type(error).__name__
        raise OSError(self._failure)
