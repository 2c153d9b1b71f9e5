import contextlib
import functools
from pathlib import Path

import pytest
from stacks.engine.server import Server
from stacks.launching import ForkServer
from support import cli


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    """Find the fork server for some GPUs and the options of `jitcache run`. Each takes 2 GB, so only one is kept."""
    with contextlib.ExitStack() as stack:

        @functools.lru_cache(1)
        def find(gpu, run):
            stack.close()
            program, folder = Path(__file__).with_name("fork_server.py"), tmp_path_factory.mktemp("vllm")
            variables = {"VLLM_CACHE_ROOT": str(folder), "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
            return stack.enter_context(
                contextlib.closing(ForkServer(program, gpu, run, variables, folder / "imports.log"))
            )

        yield find


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JITCACHE_DIR", folder := str(tmp_path / "cache"))
    return folder


@pytest.fixture
def serving(fork_server, cache, tmp_path):
    """Start a server on a cache of the test's own. A frozen one may use only what `warmup --model` built."""

    def serving(model, gpu, *options, run=(), frozen=False, **variables):
        if frozen:
            has_fp8_cache = "--kv-cache-dtype" in options
            cli(
                "warmup",
                "--model",
                model,
                "--arch",
                gpu.partition(",")[0],
                *["--set=kv_cache_dtype=fp8"] * has_fp8_cache,
            )
        own = {"JITCACHE_DIR": cache, "JITCACHE_ON_MISS": "error" if frozen else "compile"}
        return fork_server(gpu, run).serving(Server(model, options, tmp_path / "server.log"), own | variables)

    return serving
