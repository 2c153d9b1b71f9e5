"""What forks, cancelled threads and callers' signal handlers ask of the rest of the package."""

import os
from _thread import RLock, get_ident  # `threading` would add a millisecond to a warm start

MAX_WORKERS = 16


class Cancelled(BaseException):
    """Unwinds a thread whose batch was given up. Like KeyboardInterrupt, it passes `except Exception`."""


class Batch:
    """The threads of one parallel warmup."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.cancelled = False


class PerProcess:
    """The base of a module's state that a forked child must not inherit. Its `lock` is made anew there too."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.after_fork)

    def reset(self) -> None:
        """Give each attribute its first value."""
        self.lock = RLock()

    def after_fork(self) -> None:
        """Let go of what belongs to the parent, and start afresh."""
        self.reset()


batches: dict[int, Batch] = {}  # by thread
os.register_at_fork(after_in_child=batches.clear)


def current_batch() -> Batch | None:
    return batches.get(get_ident())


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
