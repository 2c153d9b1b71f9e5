"""Work for a remote that no caller should wait for."""

import threading
import time
from collections import deque
from collections.abc import Callable

EXIT_SECONDS = 10

_LANES = 4

Job = Callable[[], object]


class Uploads:
    """The jobs of one request run in order, so that a lease is released only once its entry is there.

    No thread exists while there is nothing to do, which leaves the process free to fork.
    """

    def __init__(self) -> None:
        self._lanes: list[deque[Job]] = [deque() for _ in range(_LANES)]
        self._changed = threading.Condition()

    def submit(self, request: str, job: Job) -> None:
        """`job` must not raise."""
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

    def _work(self, lane: deque[Job]) -> None:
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
