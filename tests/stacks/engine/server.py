"""Start `vllm serve` on loopback, over the rig."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from support import ROOT

BIN = Path(sys.executable).parent
# What a CPU needs. The batch is smaller than the longest prompt, so that prefill is chunked.
LIMITS = "--enforce-eager --max-model-len 64 --max-num-seqs 2 --max-num-batched-tokens 16 --kv-cache-memory-bytes 4M"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class StartError(Exception):
    """With the server's log."""


class Server:
    def __init__(self, port, log):
        self.url, self._log = f"http://127.0.0.1:{port}", log

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path):
        return _DIRECT.open(self.url + path).read().decode()

    def complete(self, prompts, **options):
        body = {"prompt": prompts, "max_tokens": 6, "temperature": 0, "return_token_ids": True, **options}
        request = urllib.request.Request(
            f"{self.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return json.load(_DIRECT.open(request))["choices"]


def environment(gpu, folder, driver):
    """vLLM's binaries link to libcuda, so they get the stand-in in the folder `driver`. They are loaded, and never run."""
    variables = {
        "JITCACHE_EMULATE": gpu,
        "LD_LIBRARY_PATH": driver,
        "PYTHONPATH": f"{ROOT}/tests/stacks/engine/rig:{ROOT}/tests",
        "RIG_TRITON_LOG": folder / "triton.log",
        "VLLM_CACHE_ROOT": driver / "vllm",
        "TRITON_HOME": folder,
        "VLLM_USE_FLASHINFER_SAMPLER": 0,
        "VLLM_DISABLE_SHARED_EXPERTS_STREAM": 1,  # a CPU has no second stream
        "VLLM_NO_USAGE_STATS": 1,
        "HF_HUB_OFFLINE": 1,
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return {name: str(value) for name, value in variables.items()}


@contextlib.contextmanager
def serving(model, variables, *options, run=()):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = Path(variables["RIG_TRITON_LOG"]).with_name("server.log")
    command = [
        BIN / "jitcache",
        "run",
        *run,
        "--",
        BIN / "vllm",
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *LIMITS.split(), *options],
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    server = Server(port, log)
    try:
        while "Application startup complete" not in server.log:
            if process.poll() is not None:
                raise StartError(server.log)
            time.sleep(0.5)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(server.log[-20_000:])
