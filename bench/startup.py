"""Whole-process time to get one bfloat16 RMSNorm cubin for sm_89, with an empty cache and a full one.

All but Triton compile the same source, and the NVRTC users the same library. No GPU is needed.
A server has paid for most imports already, so it also shows the time after them, through a first launch.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from support import standin

from jitcache.compiler import discovery

PROGRAMS = Path(__file__).parent / "startup_programs"
TEMPLATE = harness.ROOT / "kernels_src/rmsnorm.cu"
PEERS = {"cuda.core": "with_cuda_core", "CuPy": "with_cupy", "Triton": "with_triton"}
INSTANCE = "__device__ auto instance = jitcache::rmsnorm<jitcache::bf16, true, false>;"
SCALE = 'extern "C" __global__ void scale(float* x, float factor) { x[threadIdx.x] *= factor; }'


def flattened(path: Path, seen: set[Path]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    text = path.read_text().replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda match: flattened(path.parent / match[1], seen), text)


def peers_source() -> str:
    """The template as one file, with the instance that jitcache builds."""
    return flattened(TEMPLATE, set()) + INSTANCE


def milliseconds(command: list[object], cache: Path, cold: bool) -> float:
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir(exist_ok=True)
    started = time.perf_counter()
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    elapsed = time.perf_counter() - started
    if finished.returncode or not any(cache.iterdir()) or int(finished.stdout or 9999) < 1000:
        sys.exit(f"{command} made no cubin:\n{finished.stderr}")
    return 1000 * elapsed


def first_launches(folder: Path, rounds: int) -> dict[str, float]:
    """From a warm cache."""
    (source := folder / "scale.cu").write_text(SCALE)
    environment = os.environ | {"LD_LIBRARY_PATH": str(standin.build(folder))}

    def run(name: str) -> float:
        program = PROGRAMS / f"launch_with_{name.replace('.', '_')}.py"
        command = [sys.executable, program, source, folder / f"launch-{name}"]
        return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    runs = {name: functools.partial(run, name) for name in ("jitcache", "cuda.core")}
    harness.interleaved(runs, 1)
    return harness.interleaved(runs, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "rmsnorm.cu")
        source.write_text(peers_source())
        library = discovery.discover().toolchains[0].library
        runs = {}
        for name, program in {"jitcache": "with_jitcache", **PEERS, "floor": "floor"}.items():
            cache, given = Path(folder, name), TEMPLATE if name == "jitcache" else source
            command = [sys.executable, PROGRAMS / f"{program}.py", given, cache, library]
            runs[name] = functools.partial(milliseconds, command, cache)
        if nvcc := shutil.which("nvcc"):
            command = [nvcc, "-cubin", "-arch=sm_89", "-o", Path(folder, "nvcc/out.cubin"), source]
            runs["nvcc"] = functools.partial(milliseconds, command, Path(folder, "nvcc"))
        for run in runs.values():  # fills the page cache and writes bytecode
            run(cold=True)
        cold = harness.interleaved({name: functools.partial(run, cold=True) for name, run in runs.items()}, rounds)
        runs.pop("nvcc", None)
        warm = harness.interleaved({name: functools.partial(run, cold=False) for name, run in runs.items()}, rounds)
        launches = first_launches(Path(folder), rounds)
    rows = [[name, f"{cold[name]:,.0f}", f"{warm[name]:,.0f}" if name in warm else ""] for name in cold]
    harness.table(["", "Cold (ms)", "Warm (ms)"], rows)
    harness.table(
        ["", "After import, through a launch (ms)"], [[name, f"{each:.1f}"] for name, each in launches.items()]
    )
    harness.at_most("warm, against the floor", warm["jitcache"] / warm["floor"], 2)
    harness.save("startup", {"cold": cold, "warm": warm})
    for label, times, target in (("cold", cold, 0.75), ("warm", warm, 0.25)):
        harness.at_most(f"{label}, against the fastest peer", times["jitcache"] / min(map(times.get, PEERS)), target)


if __name__ == "__main__":
    main()
