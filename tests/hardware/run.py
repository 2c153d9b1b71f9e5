"""Install jitcache from this folder, with no network, and run all that needs a GPU. docs/hardware.md has the parts."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from hardware.parts import REHEARSAL, ROOT, Part, all_parts
from hardware.report import Report, summarise

PART_SECONDS = 1800 if REHEARSAL else 540
_BLOCKING = ("FAILED", "TIMED OUT", "not run")


def run_command(
    command: Sequence[object], environment: Mapping[str, str], deadline: float, report: Report, lines: list[str]
) -> str:
    """Its output goes to the report and to `lines` as it comes."""
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that its workers can be stopped with it
    )

    def stop() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    (timer := threading.Timer(deadline - time.monotonic(), stop)).start()
    try:
        for line in process.stdout:
            lines.append(line.rstrip("\n"))
            report.log(lines[-1])
        status = process.wait()
    finally:
        timer.cancel()
        stop()
    return "passed" if status == 0 else "TIMED OUT" if time.monotonic() >= deadline else "FAILED"


def run_part(part: Part, environment: Mapping[str, str], deadline: float, report: Report, lines: list[str]) -> str:
    for command in part.commands:
        verdict = run_command(command, {**environment, **(part.variables or {})}, deadline, report, lines)
        if verdict != "passed":
            return verdict
    return f"skipped: {part.skipped}" if part.skipped else "passed"


def run_parts(parts: Mapping[str, Part], environment: Mapping[str, str], seconds: float, report: Report) -> bool:
    """Whether nothing failed or was left out. A failure stops only the parts that need the one that failed."""
    end, blocked = time.monotonic() + seconds, set()
    for name, part in parts.items():
        report.log(f"==== {name}")
        started, lines = time.monotonic(), []
        if missing := blocked.intersection(part.needs):
            verdict = f"not run: it needs {' and '.join(sorted(missing))}"
        elif started >= end:
            verdict = "not run: out of time"
        else:
            verdict = run_part(part, environment, min(started + PART_SECONDS, end), report, lines)
        report.add(name, summarise(verdict, time.monotonic() - started, lines))
        report.log(f"==== {name}: {report.results[name]['verdict']}")
        if verdict.startswith(_BLOCKING):
            blocked.add(name)
    return not blocked


def environment_for(scratch: Path) -> dict[str, str]:
    """Nothing of the user's cache or settings takes part, so the emulator cannot pass for a GPU."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JITCACHE_")}
    folders = [str(scratch / "site"), os.environ.get("PYTHONPATH"), str(ROOT / "tests")]  # the last for progress.py
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "JITCACHE_DIR": str(scratch / "cache"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # each core has a process of its own
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        parts = all_parts(Path(scratch, "site"))
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
        parser.add_argument("--out", type=Path, default=ROOT / "reports/hardware", help="the folder for three files")
        parser.add_argument("--minutes", type=float, default=float("inf"), help="stop, and report, after this long")
        options = parser.parse_args()
        if unknown := set(options.parts) - set(parts):
            parser.error(f"no such part: {', '.join(sorted(unknown))}")
        chosen = {name: part for name, part in parts.items() if name in ("install", *(options.parts or parts))}
        title = "Rehearsal: no GPU ran this, and its times mean nothing" if REHEARSAL else "Hardware report"
        report = Report(options.out, title)
        passed = run_parts(chosen, environment_for(Path(scratch)), 60 * options.minutes, report)
    print(f"\n{report.overview()}\n\nWrote {options.out / 'report.md'}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
