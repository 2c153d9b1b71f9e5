"""Run all that needs a GPU, correctness first, and write reports/hardware.md.

Each part is stopped before ten minutes are up, and can be run alone. The report keeps each part's last run.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import harness

import jitcache
from jitcache.runtime import devices

LIMIT_SECONDS = 570
PYTEST = ["-m", "pytest", "-q", "-m", "gpu"]
PARTS = {
    "selftest": ["-m", "jitcache", "selftest"],
    "operators": [*PYTEST, "tests/ops"],
    "runtime": [*PYTEST, "tests", "--ignore=tests/ops", "--ignore=tests/emulator"],
    "instructions": [*PYTEST, "tests/emulator"],  # checks the emulator's expectations against hardware
    "launch": ["bench/launch.py", "--real"],
    "elementwise": ["bench/operators.py", "elementwise"],
    "attention": ["bench/operators.py", "attention"],
    "experts": ["bench/operators.py", "experts"],
}


def run(arguments: list[str], limit: float = LIMIT_SECONDS) -> tuple[str, str]:
    """A verdict, and the end of what was printed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        finished = subprocess.run([sys.executable, *arguments], cwd=harness.ROOT, timeout=limit, **pipes)
        verdict, output = "FAILED" if finished.returncode else "passed", finished.stdout
    except subprocess.TimeoutExpired as expired:
        verdict, output = "TIMED OUT", expired.stdout or b""
    return verdict, output.decode(errors="replace")[-20_000:]


def run_parts(parts: dict[str, list[str]], machine: str, folder: Path) -> bool:
    """Stops at the first part that fails: the speed of a wrong kernel is of no interest."""
    (folder / "hardware").mkdir(parents=True, exist_ok=True)
    for name, arguments in parts.items():
        started = time.monotonic()
        verdict, output = run(arguments)
        heading = f"{name}: {verdict} in {time.monotonic() - started:.0f} s"
        print(heading, flush=True)
        (folder / f"hardware/{name}.md").write_text(f"## {heading}\n\n{machine}\n\n```\n{output}\n```\n")
        sections = [path.read_text() for each in PARTS if (path := folder / f"hardware/{each}.md").exists()]
        (folder / "hardware.md").write_text("\n".join(["# Hardware report\n", *sections]))
        if verdict != "passed":
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--out", type=Path, default=harness.REPORTS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    try:
        host = devices.host()
    except jitcache.NoDeviceError as error:
        sys.exit(f"This needs a GPU: {error}")
    if host.machine:
        sys.exit("This needs a GPU: unset JITCACHE_EMULATE.")
    chosen = {name: PARTS[name] for name in PARTS if name in (options.parts or PARTS)}
    passed = run_parts(chosen, ", ".join(map(str, host.devices)), options.out)
    print(f"Wrote {options.out / 'hardware.md'}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
