"""The wall time of `jitcache doctor` over a whole environment: that of the given interpreter, or of stock vLLM."""

import json
import os
import subprocess
import sys
import time

import harness

TARGET_SECONDS = 3


def main() -> None:
    python = sys.argv[1] if len(sys.argv) > 1 else harness.ROOT / ".downloads/vllm/bin/python"
    variables = {**os.environ, "PYTHONPATH": str(harness.ROOT / "src")}
    reports = []

    def seconds() -> float:
        started = time.perf_counter()
        command = [python, "-m", "jitcache", "doctor", "--arch=H100", "--json"]
        reports.append(json.loads(subprocess.run(command, capture_output=True, env=variables).stdout))
        return time.perf_counter() - started

    first = seconds()  # it may have to read the folders from disk
    median = harness.interleaved({"doctor": seconds}, 5)["doctor"]
    outcome = "met" if median < TARGET_SECONDS else "MISSED"
    print(f"{len(reports[0]['binaries'])} CUDA binaries in {median:.1f} s (target: under {TARGET_SECONDS} s) {outcome}")
    print(f"The first run took {first:.1f} s.")


if __name__ == "__main__":
    main()
