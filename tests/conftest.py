import contextlib
import os

import hypothesis
import pytest
import standin

import jitcache
from jitcache import settings
from jitcache.emulator import machine
from jitcache.runtime import devices, fast

pytest.register_assert_rewrite("support")

from support import as_a_new_process, launchers  # noqa: E402
from support.devices import Emulated, Real, emulate  # noqa: E402
from support.system import Redis, Users  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips for lack of a tool")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (and --no-skips is on)"
    return report


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test starts as a new process would, with an empty cache and nothing of the user's settings."""
    for name in list(os.environ):
        if name.startswith("JITCACHE_") or name == "RANK":
            monkeypatch.delenv(name)
    monkeypatch.setenv("JITCACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # where the node-local tier goes
    jitcache.configure(**dict.fromkeys(settings.Settings._fields))
    as_a_new_process()
    machine.reset()
    devices.reset()
    return tmp_path / "cache"


@pytest.fixture
def lasting_cache(tmp_path_factory, monkeypatch):
    """One cache for the whole run, for the tests that are not about compiling."""
    base = tmp_path_factory.getbasetemp()
    monkeypatch.setenv("JITCACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))


@pytest.fixture
def device(request, lasting_cache):
    """Parametrised by `support.devices.on`."""
    return Emulated(request.param) if request.param else Real()


@pytest.fixture
def emulator():
    return emulate("sm_89")


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def standin_driver(tmp_path_factory):
    """The variables under which a new process finds the stand-in for libcuda, and can `import standin`."""
    folder = standin.build(tmp_path_factory.mktemp("standin"))
    return {"LD_LIBRARY_PATH": folder, "PYTHONPATH": standin.SOURCE.parent}


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def users():
    with contextlib.ExitStack() as stack:
        yield Users(stack)


@pytest.fixture(params=["python", "c"])
def either_launcher(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(fast, "available", False)
    elif fast.available:
        launchers.leave_launching_to_c(monkeypatch)
    else:
        pytest.skip("the C extension was not built")
