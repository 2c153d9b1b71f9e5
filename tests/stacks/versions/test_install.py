"""`pip install .` beside old and new releases of torch, and then the installed package at work in each."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys

import pytest
from support import CARRIED, ROOT, models

pytestmark = pytest.mark.timeout(1800)

REQUIREMENTS = {
    "torch-2.4": ROOT / "tests/stacks/versions/torch-2.4.txt",
    "torch-2.6": ROOT / "tests/stacks/versions/torch-2.6.txt",
    "newest": ROOT / "tests/rig/newest.txt",
}


def run(*command, **variables):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def packages(python):
    return {(each["name"], each["version"]) for each in json.loads(run(python, "-m", "pip", "list", "--format=json"))}


class Environment:
    """A real one, into which pip has then installed a copy of this checkout."""

    def __init__(self, folder, requirements):
        self.python = folder / "venv/bin/python"
        tools = [f"{name}=={importlib.metadata.version(name)}" for name in ("pytest", "pytest-timeout", "hypothesis")]
        uv("venv", folder / "venv")
        uv("pip", "install", "--python", self.python, "--requirement", requirements, "pip", *tools)
        self.before = packages(self.python)
        shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build"))
        run(self.python, "-m", "pip", "install", folder / "copy")

    def pytest(self, *arguments, rehearsed=False):
        """Run some of this checkout's tests on the installed package, and return pytest's last line."""
        rehearsal = (self.python, "tests/rig") if rehearsed else ()
        return run(*rehearsal, self.python, "-m", "pytest", "-q", "--no-skips", *arguments).splitlines()[-1]


@pytest.fixture(scope="module")
def environment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    yield Environment(folder, REQUIREMENTS[request.param])
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def saved_norms():
    """The environments have no Transformers, or not the same one."""
    CARRIED.mkdir(exist_ok=True)
    models.save_norms()


@pytest.mark.parametrize("environment", REQUIREMENTS, indirect=True)
class TestBesideTorch:
    def test_installing_changes_no_package(self, environment):
        after = packages(environment.python)
        assert environment.before <= after
        assert "jitcache" in dict(after - environment.before)
        run(environment.python, "-m", "pip", "check")

    def test_rmsnorm_on_smollm2_is_within_an_ulp_on_an_emulated_sm_61(self, environment, saved_norms):
        assert environment.pytest("tests/ops/test_real_model.py", "-k", "sm_61").startswith("3 passed")

    def test_rmsnorm_on_smollm2_is_within_an_ulp_on_rehearsed_cuda_tensors(self, environment, saved_norms):
        assert environment.pytest("tests/ops/test_real_model.py", "-m", "gpu", rehearsed=True).startswith("3 passed")

    def test_each_operator_compiles_whole_under_torch_compile(self, environment):
        assert " passed" in environment.pytest("tests/integrations/test_torch.py", "-k", "compiles_whole and sm_89")

    def test_locks_survive_a_fork_and_a_killed_holder(self, environment):
        summary = environment.pytest("tests/cache/test_single_flight.py", "-k", "had_forked or locks_are_refused")
        assert summary.startswith("2 passed")

    def test_selftest_passes_on_an_emulated_l4(self, environment, tmp_path):
        command = environment.python, "-m", "jitcache", "selftest", "--json"
        assert json.loads(run(*command, JITCACHE_EMULATE="L4", JITCACHE_DIR=str(tmp_path)))["ok"]
