"""Triton's own cache against jitcache's: the compile time of eight cold ranks, and the cost of a warm hit."""

import functools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import triton_key

RANKS, ROUNDS = 8, 9
BLOCKS = (128, 256, 512, 1024, 2048, 4096)
KERNELS = [(dtype, block) for dtype in ("bf16", "fp16") for block in BLOCKS]
MANAGERS = {"Triton": {}, "jitcache": {"TRITON_CACHE_MANAGER": "jitcache.compat.triton:CacheManager"}}


@triton.jit
def rmsnorm(out, x, weight, width, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    offset = tl.program_id(0) * width + column
    values = tl.load(x + offset, column < width, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(out + offset, values * scale * tl.load(weight + column, column < width), column < width)


def seconds_to_get(dtype: str, block: int) -> float:
    types = dict.fromkeys(("out", "x", "weight"), f"*{dtype}") | {"width": "i32", "eps": "fp32", "BLOCK": "constexpr"}
    source = ASTSource(rmsnorm, types, {"BLOCK": block})
    started = time.perf_counter()
    triton.compile(source, target=GPUTarget("cuda", 89, 32))
    return time.perf_counter() - started


def cpu_seconds() -> float:
    """Of this process, and of the ptxas that it ran."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def rank() -> None:
    started = time.perf_counter()
    triton_key()  # Triton hashes its own library before its first look-up, whatever the cache
    hashing = time.perf_counter() - started
    print("ready", flush=True)
    sys.stdin.readline()
    before = cpu_seconds()
    first, *later = (seconds_to_get(*kernel) for kernel in KERNELS)
    cpu = cpu_seconds() - before
    again = [seconds_to_get(*kernel) for kernel in KERNELS]
    times = {"first": hashing + first, "later": statistics.median(later), "again": statistics.median(again)}
    print(json.dumps({"cpu": cpu, **times}))


def run(count: int, folder: Path, manager: str) -> list[dict[str, float]]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JITCACHE_", "TRITON_"))}
    caches = {"TRITON_CACHE_DIR": str(folder / manager / "triton"), "JITCACHE_DIR": str(folder / manager / "jitcache")}
    quiet = {"TRITON_DEFAULT_FP_FUSION": "1"}  # Triton 3.9 warns unless it is set
    options = {
        "env": inherited | caches | quiet | MANAGERS[manager],
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
    }
    ranks = [subprocess.Popen([sys.executable, __file__, "rank"], text=True, **options) for _ in range(count)]
    for process in ranks:
        process.stdout.readline()
    for process in ranks:
        print(file=process.stdin, flush=True)
    return [json.loads(process.communicate()[0]) for process in ranks]


def main() -> None:
    warm: dict[str, list[dict[str, float]]] = {manager: [] for manager in MANAGERS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def warm_start(manager: str) -> float:
            warm[manager] += run(1, folder, manager)
            return warm[manager][-1]["first"]

        cold = {manager: sum(each["cpu"] for each in run(RANKS, folder, manager)) for manager in MANAGERS}
        first = harness.interleaved({manager: functools.partial(warm_start, manager) for manager in MANAGERS}, ROUNDS)

    def median(field: str) -> dict[str, float]:
        return {manager: statistics.median(each[field] for each in runs) for manager, runs in warm.items()}

    results = {
        f"CPU time of {RANKS} cold ranks for {len(KERNELS)} kernels": (cold, 0.333),
        "a process's first warm hit": (first, 1.2),
        "a warm hit on each further kernel": (median("later"), 1.2),
        "a second hit on the same kernel": (median("again"), 1.2),
    }
    rows = [[label, *(f"{1e3 * seconds:,.2f}" for seconds in times.values())] for label, (times, _) in results.items()]
    harness.table([f"Triton {triton.__version__}", *(f"{manager} (ms)" for manager in MANAGERS)], rows)
    for label, (times, target) in results.items():
        harness.at_most(label, times["jitcache"] / times["Triton"], target)
    harness.save("triton_cache", {label: times for label, (times, _) in results.items()})


if __name__ == "__main__":
    rank() if sys.argv[1:] == ["rank"] else main()
