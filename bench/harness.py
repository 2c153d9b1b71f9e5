"""What the benchmarks share: the product's interleaved rounds, tables, targets and saved results."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jitcache.tuning.timer import interleaved as interleaved

ROOT = Path(__file__).parents[1]
REPORTS = ROOT / "reports"


def rerun_over_standins() -> int:
    """Run this program again, with --preloaded, over a driver and a runtime that do nothing."""
    from support import standin

    with tempfile.TemporaryDirectory() as folder:
        names = ("TRITON_LIBCUDA_PATH", "JITCACHE_DIR", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR")
        variables = dict.fromkeys(names, folder) | {"LD_PRELOAD": str(standin.build(Path(folder)) / "libcuda.so.1")}
        return subprocess.run([sys.executable, *sys.argv, "--preloaded"], env=os.environ | variables).returncode


def row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(names: Sequence[str]) -> None:
    row(names)
    row(["---"] * len(names))


def table(names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    header(names)
    for cells in rows:
        row(cells)
    print()


def at_most(what: str, ratio: float, target: float) -> bool:
    print(f"{what}: {ratio:.2f}x (target: at most {target}x) {'met' if ratio <= target else 'MISSED'}")
    return ratio <= target


def save(name: str, results: object) -> None:
    REPORTS.mkdir(exist_ok=True)
    (REPORTS / f"{name}.json").write_text(json.dumps(results, indent=2))
