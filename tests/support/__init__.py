"""What several test files share, and the benchmarks too, through the link bench/support."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import jitcache
from jitcache import counters, log
from jitcache.artifacts import stores

ROOT = Path(__file__).resolve().parents[2]
CARRIED = ROOT / ".downloads/kit"  # by `make gpu-kit`

SCALE = """\
// /// kernel
// entry = "scale<T, Unroll>"
// [params]
// T = ["float", "double", "int"]
// Unroll = 1
// ///
template <typename T, int Unroll>
__global__ void scale(T* out, const T* x, float factor, long long n) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] * factor * Unroll;
}
"""
FILL = "__global__ void fill(int* out, int value) { out[blockIdx.x * blockDim.x + threadIdx.x] = value; }"


def finish_uploads():
    """As a process does before it exits."""
    for thread in threading.enumerate():
        if thread.name == "jitcache-exit":
            thread.join(30)


def as_a_new_process():
    """Forget the memory tier, the counters and which warnings were given."""
    finish_uploads()
    for each in (stores.state.stores, counters.state.counters, log.warned):
        each.clear()


def clone(to):
    """Copy the checkout's sources, without what has been built or downloaded there."""
    built = ".*", "*.so", "*.egg-info", "build", "dist", "__pycache__"
    return shutil.copytree(ROOT, to, ignore=shutil.ignore_patterns(*built))


def start(*arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(process.args, status, out, err)


def start_python(code, **variables):
    return start("-c", "import json, os, sys, jitcache\n" + textwrap.dedent(code), **variables)


def python(code, **variables):
    """Run code in a new process, and return what its last line prints as JSON."""
    return last_json(finish(start_python(code, **variables)))


def last_json(finished):
    return json.loads(finished.stdout.splitlines()[-1])


def together(count, code, each=lambda rank: {}, **variables):
    """Run code in several processes that are released at the same moment. `each` gives a rank its own variables."""
    gate = "print('ready', flush=True); sys.stdin.readline()\n"
    processes = [
        start_python(gate + textwrap.dedent(code), RANK=rank, **each(rank), **variables) for rank in range(count)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return [last_json(finish(process)) for process in processes]


def cli(*arguments, status=0, **variables):
    finished = finish(start("-m", "jitcache", *arguments, **variables), status)
    assert "Traceback" not in finished.stderr
    return finished


def cli_json(*arguments, **keywords):
    return json.loads(cli(*arguments, "--json", **keywords).stdout)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def pinned_nvrtc(release):
    folder = ROOT / ".downloads" / f"nvrtc-{release}"
    if not folder.exists():
        import pytest  # the benchmarks use this package too, and run without it

        pytest.skip(f"`make test` downloads NVRTC {release}")
    return folder


def fill(disk):
    """Leave no room on a file system, and return the file that takes it all."""
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return disk / "filler"


def files_under(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def entry_files(folder):
    return sorted(Path(folder).rglob("*.entry"))


def numbered(number):
    """A distinct kernel that is quick to compile."""
    return jitcache.from_source(f"__global__ void k(int* out) {{ *out = {number}; }}")


def origins(*numbers):
    """Where a new process would get these kernels from."""
    as_a_new_process()
    found = [numbered(number).compile(89).origin for number in numbers]
    finish_uploads()
    return found


SIX_VARIANTS = """
    import random
    kernels = [jitcache.from_source(f"__global__ void k(int* out) {{ *out = {n}; }}") for n in range(6)]
    cubins = {kernel: kernel.compile(89).cubin for kernel in random.sample(kernels, 6)}
    print(json.dumps([jitcache.stats()["compiles"], [cubins[kernel].hex() for kernel in kernels]]))
"""


def compiles_in_all(results):
    """Of processes that ran SIX_VARIANTS, all of which must have got the right cubins."""
    right = [numbered(number).compile(89).cubin.hex() for number in range(6)]
    assert all(cubins == right for _, cubins in results)
    return sum(compiles for compiles, _ in results)
