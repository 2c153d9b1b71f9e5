"""This process's named counters, as `jitcache.stats()` reports them."""

import os
import threading

NAMES = (
    "compiles",
    "compile_errors",
    "memory_hits",
    "local_hits",
    "prebuilt_hits",
    "shared_hits",
    "remote_hits",
    "evictions",
    "damaged",
    "write_errors",
    "lock_waits",
    "lock_timeouts",
    "loads",
    "python_launches",
)

_counts = dict.fromkeys(NAMES, 0)
_lock = threading.Lock()


def add(name: str, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


def snapshot() -> dict[str, int]:
    """This process's counters, by name."""
    with _lock:
        return dict(_counts)


def reset() -> None:
    global _lock
    _lock = threading.Lock()
    _counts.update(dict.fromkeys(NAMES, 0))


os.register_at_fork(after_in_child=reset)
