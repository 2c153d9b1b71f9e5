import contextlib
import functools
from pathlib import Path

import pytest
from stacks.launching import ForkServer
from stacks.sglang.server import Server
from support import cli


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """One cache for all, since the models share most of their kernels."""
    return {"JITCACHE_DIR": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="session")
def forks(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def find(gpus, run, **variables):
            log = tmp_path_factory.mktemp("sglang") / "imports.log"
            program = Path(__file__).with_name("fork_server.py")
            return stack.enter_context(contextlib.closing(ForkServer(program, gpus, run, variables, log)))

        yield find


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def serving(forks, variables, model, tmp_path):
    """Start a server in a fork of a process that has imported SGLang, which takes a fraction of the time."""

    def serving(gpus, *options, run=(), frozen=False, **rig):
        own = {"JITCACHE_DIR": str(tmp_path / "cache"), "JITCACHE_ON_MISS": "error"} if frozen else variables
        if frozen:
            cli("warmup", "--model", model, "--arch", gpus.partition(",")[0], **own)
        return forks(gpus, run, **rig).serving(Server(model, options, tmp_path / "server.log"), own)

    return serving
