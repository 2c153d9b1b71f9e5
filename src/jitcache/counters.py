"""This process's named counters, as `jitcache.stats()` reports them."""

from jitcache.process import PerProcess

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
    "tunings",
)


class _State(PerProcess):
    def reset(self) -> None:
        super().reset()
        self.counters: dict[str, int] = {}


state = _State()


def add(name: str, amount: int = 1) -> None:
    with state.lock:
        state.counters[name] = state.counters.get(name, 0) + amount


def snapshot() -> dict[str, int]:
    """Return this process's counters, by name."""
    with state.lock:
        return {name: state.counters.get(name, 0) for name in NAMES}


def value(name: str) -> int:
    return state.counters.get(name, 0)
