"""Put a test's every launch through the C fast path, which otherwise sees only the later ones."""

import contextlib
import threading

from jitcache import counters
from jitcache.runtime import fastpath
from jitcache.runtime.function import Function
from jitcache.runtime.kernel import Kernel


def leave_launching_to_c(monkeypatch):
    """Python only registers, and then C is asked again. What C declines even so, Python launches."""
    in_python, launch, state = Kernel._launch_in_python, Function.launch, threading.local()

    def register_then_retry(kernel, configuration, arguments):
        if getattr(state, "phase", None) == "retrying":
            return in_python(kernel, configuration, arguments)
        try:
            state.phase = "registering"
            in_python(kernel, configuration, arguments)
            state.phase = "retrying"
            return kernel[configuration](*arguments)
        finally:
            state.phase = None

    def launch_unless_registering(*arguments):
        if getattr(state, "phase", None) != "registering":
            launch(*arguments)

    monkeypatch.setattr(Kernel, "_launch_in_python", register_then_retry)
    monkeypatch.setattr(Function, "launch", launch_unless_registering)


def python_launches():
    return counters.value("python_launches")


@contextlib.contextmanager
def only_in_c():
    before = python_launches()
    yield
    assert python_launches() == before, "a launch fell back to Python"


def twice(launch):
    """Launch in Python, and then in C."""
    launch()
    if fastpath.available:
        with only_in_c():
            launch()
