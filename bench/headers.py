"""What `get` costs with CuTe's headers: the first in a process, and a repeat."""

import importlib.metadata
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

ROUNDS = 5
TARGET = 0.05
KERNEL = """\
#include <cute/tensor.hpp>
__global__ void k(float* x) { cute::fill(cute::make_tensor(x, cute::Int<4>{}), 1.f); }
"""
PROGRAM = """
import json, sys, time, jitcache
times = []
for _ in range(11):
    started = time.perf_counter()
    jitcache.get(sys.argv[1], include_dirs=sys.argv[2:])
    times.append(time.perf_counter() - started)
print(json.dumps(times))
"""


def first_and_repeat(path: Path, include_dirs: list[str]) -> tuple[float, float]:
    """The medians over new processes, in milliseconds."""
    command = [sys.executable, "-c", PROGRAM, str(path), *include_dirs]
    runs = [json.loads(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(ROUNDS)]
    repeats = [seconds for run in runs for seconds in run[1:]]
    return 1e3 * statistics.median(run[0] for run in runs), 1e3 * statistics.median(repeats)


def main() -> None:
    checkout = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k.cu")
        path.write_text(KERNEL)
        results = {"include_dirs": first_and_repeat(path, [str(checkout)]), "the wheel": first_and_repeat(path, [])}
    rows = [(name, f"{first:.1f}", f"{again:.2f}", f"{again / first:.3f}") for name, (first, again) in results.items()]
    harness.table(["CuTe from", "First get (ms)", "Repeat (ms)", "Ratio"], rows)
    harness.save("headers", results)
    # `get` never reads the wheel's headers, so there a repeat has nothing to save.
    first, again = results["include_dirs"]
    sys.exit(not harness.at_most("a repeat against the first, by include_dirs", again / first, TARGET))


if __name__ == "__main__":
    main()
