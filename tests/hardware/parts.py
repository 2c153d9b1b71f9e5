"""What the hardware run consists of, in order: correctness first, and then speed."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
CARRIED = ROOT / ".downloads/kit"  # what kit.py fetches and builds for a host that cannot
DECOMPRESSORS = ("zstandard", "lz4")
REHEARSAL = bool(os.environ.get("REHEARSAL"))

_CORES = len(os.sched_getaffinity(0))
_KERNEL_PARTS = ("elementwise", "attention", "experts", "linear", "delta_rule")
_TESTED = (*_KERNEL_PARTS, "norm", "router", "kv_cache", "weights", "quantized_experts")
_KERNEL_TESTS = [f"tests/ops/test_{name}.py" for name in _TESTED]
_TUNING = "tests/tuning"
_MAIN_JOB = "tests/gpu/test_main_job.py"
_PTX = "tests/gpu/test_ptx.py"


class Part(NamedTuple):
    commands: Sequence[Sequence[object]]
    needs: Sequence[str] = ("install",)
    variables: dict[str, str] | None = None
    skipped: str | None = None  # why its commands, even if they succeed, do not show what the part is for


def _python(*arguments: object) -> list[object]:
    return [sys.executable, *arguments]


def _pytest(*arguments: str, workers: int = _CORES) -> list[object]:
    reporting = ["-p", "hardware.progress", "-p", "no:cacheprovider", "-qq", "-rN", "--tb=short", "--disable-warnings"]
    parallel = ["-n", workers, "--dist", "worksteal"] if workers > 1 else []
    return _python("-m", "pytest", *reporting, *parallel, "-m", "gpu and not downloads", *arguments)


def _sanitized(tool: str) -> Part:
    """Every variant at small sizes. Without torch's caching, each tensor is an allocation with bounds of its own."""
    commands = [
        _python("-m", "jitcache", "selftest"),
        _python("bench/operators.py", "--small", "--check", *_KERNEL_PARTS),
    ]
    part = Part(commands, variables={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    folders = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if REHEARSAL:
        return part._replace(skipped="compute-sanitizer needs a GPU, so its programs ran without it")
    if not sanitizer:
        return Part([], skipped="compute-sanitizer is not installed")
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=jitcache"]
    options += ["--target-processes", "application-only", "--report-api-errors", "no"]  # probing a pointer is one
    return part._replace(commands=[[sanitizer, *options, *command] for command in commands])


def all_parts(site: Path) -> dict[str, Part]:
    """jitcache is installed into `site`."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check", "--quiet"]
    describe = "import jitcache._fastpath, torch; from jitcache.runtime.devices import host; "
    describe += "print('MACHINE', *host().devices, 'with torch', torch.__version__)"
    install = _python("-m", "pip", "install", *offline, "--target", site, ROOT, *sorted(CARRIED.glob("*.whl")))
    # These wheels suit one Python, so only the part that needs them installs them.
    carried = ["--target", site, "--find-links", CARRIED / "decompressors"]
    lacking = [name for name in DECOMPRESSORS if not importlib.util.find_spec(name)]
    add_decompressors = [_python("-m", "pip", "install", *offline, *carried, name) for name in lacking]
    operators = ["tests/ops", "tests/gpu", "tests/integrations"]
    prebuilt = [*_KERNEL_TESTS, "-k", "not e4m3_conversions"]  # that test compiles a kernel of its own
    sizes = ["--small"] if REHEARSAL else []
    return {
        "install": Part([install, _python("-c", describe)], needs=()),
        "main": Part([_pytest(_MAIN_JOB, workers=1)]),
        "operators": Part([_pytest(*operators, f"--deselect={_MAIN_JOB}", f"--deselect={_PTX}")]),
        "runtime": Part([_pytest("tests", *(f"--ignore={each}" for each in (*operators, _TUNING)))]),
        "tuning": Part([_pytest(_TUNING, workers=1)]),  # its timings need the GPU to themselves
        "ptx": Part([*add_decompressors, _pytest(_PTX)]),
        "memcheck": _sanitized("memcheck"),
        "racecheck": _sanitized("racecheck"),
        "nvrtc12": Part([_pytest("--prebuilt=own", *prebuilt)]),
        "older": Part([_pytest("--prebuilt=older", *prebuilt)]),
        "launch": Part([_python("bench/launch.py", "--real")], ("install", "main")),
        **{name: Part([_python("bench/operators.py", name, *sizes)], ("install", "main")) for name in _KERNEL_PARTS},
        "tune": Part([_python("-m", "hardware.tune", *sizes)], ("install", "main")),
    }
