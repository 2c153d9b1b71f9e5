"""This process's named counters, as `jitcache.stats()` reports them."""

from jitcache.process import state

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
    "tunings",
)


def add(name: str, amount: int = 1) -> None:
    with state.counter_lock:
        state.counters[name] = state.counters.get(name, 0) + amount


def snapshot() -> dict[str, int]:
    """Return this process's counters, by name."""
    with state.counter_lock:
        return {name: state.counters.get(name, 0) for name in NAMES}


def python_launches() -> int:
    """The launches that C could not repeat. `stats()` leaves it out, since programs expect that to stand still."""
    return state.counters.get("python_launches", 0)
