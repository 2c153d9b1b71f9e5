"""The wall time of `jitcache doctor` over this interpreter's whole environment. `make stacks` runs it beside vLLM."""

import json
import subprocess
import sys
import time

import harness


def main() -> None:
    reports = []

    def seconds() -> float:
        started = time.perf_counter()
        finished = subprocess.run(
            [sys.executable, "-m", "jitcache", "doctor", "--arch=H100", "--json"], capture_output=True
        )
        reports.append(json.loads(finished.stdout))
        return time.perf_counter() - started

    median = harness.interleaved({"doctor": seconds}, 5)["doctor"]
    print(f"{len(reports[0]['binaries'])} CUDA binaries in {median:.1f} s (target: under 3 s)")


if __name__ == "__main__":
    main()
