"""Start `vllm serve` on loopback, on the rig."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path
from subprocess import PIPE

# What a CPU needs. The batch is smaller than the longest prompt, so that prefill is chunked.
LIMITS = "--max-model-len 64 --max-num-seqs 2 --max-num-batched-tokens 16 --kv-cache-memory-bytes 4M"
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


def environment(gpu):
    """The variables that give vLLM one GPU, keep it on loopback and turn its telemetry off."""
    return {
        "RIG_GPUS": gpu,
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",
    }


class ForkServer:
    """fork_server.py under `jitcache run`. vLLM asks about the GPU as it is imported, so each GPU needs its own."""

    def __init__(self, gpu, run_options, folder):
        program = Path(__file__).with_name("fork_server.py")
        command = [sys.executable, "-m", "jitcache", "run", *run_options, "--", sys.executable, program]
        variables = os.environ | environment(gpu) | {"VLLM_CACHE_ROOT": str(folder)}
        self._log = folder / "imports.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, bufsize=0, env=variables, stdin=PIPE, stdout=PIPE, stderr=log)

    def close(self):
        self._process.kill()
        self._process.communicate()

    @contextlib.contextmanager
    def serving(self, model, options, variables, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        arguments = ["serve", str(model), "--host", "127.0.0.1", "--port", str(port), *LIMITS.split(), *options]
        request = {"arguments": arguments, "variables": variables, "log": str(log)}
        log.write_text("")
        self._process.stdin.write(f"{json.dumps(request)}\n".encode())
        answers, server = self._process.stdout, Server(port, log)
        pid = answers.readline()
        assert pid, self._log.read_text()
        try:
            while "Application startup complete" not in server.log:
                if select.select([answers], [], [], 0.5)[0]:  # it has exited
                    raise StartError(server.log)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(pid), signal.SIGKILL)
            answers.readline()
            print(server.log[-20_000:])
