"""What is kept of a run: log.txt, results.json and report.md. They hold each part's latest result."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_TRACEBACK_LINES = 60
_FAILURE = re.compile(
    r"FAILED |Traceback |ERROR|_+ ERROR |========= (?!COMPUTE-SAN|ERROR SUMMARY: 0|RACECHECK SUMMARY: 0)"
)


def summarise(verdict: str, seconds: float, lines: Sequence[str]) -> dict[str, Any]:
    """`verdict` comes from how the part ended. What it printed says whether it really did anything."""
    found = {word: [line for line in lines if line.startswith(f"{word} ")] for word in ("PASSED", "SKIPPED", "FAILED")}
    figures = [line for line in lines if line.startswith(("| ", "MACHINE ")) or "(target: " in line]
    if verdict == "passed" and found["SKIPPED"] and not (found["PASSED"] or figures):
        verdict = "skipped"
    traceback: Sequence[str] = []
    if verdict in ("FAILED", "TIMED OUT"):
        start = next((i for i, line in enumerate(lines) if _FAILURE.match(line)), max(len(lines) - _TRACEBACK_LINES, 0))
        traceback = lines[start : start + _TRACEBACK_LINES]
    return {
        "verdict": verdict,
        "seconds": round(seconds),
        "counts": ", ".join(f"{len(each)} {word.lower()}" for word, each in found.items() if each),
        "notes": found["FAILED"] + found["SKIPPED"],
        "figures": figures,
        "traceback": traceback,
    }


class Report:
    def __init__(self, folder: Path, title: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.title = folder, title
        saved = folder / "results.json"
        self.results: dict[str, dict[str, Any]] = json.loads(saved.read_text()) if saved.exists() else {}

    def log(self, line: str) -> None:
        print(line, flush=True)
        with open(self.folder / "log.txt", "a", encoding="utf-8") as file:
            print(line, file=file)

    def add(self, name: str, result: dict[str, Any]) -> None:
        self.results[name] = result
        (self.folder / "results.json").write_text(json.dumps(self.results, indent=1))
        sections = [self.overview(), *(_section(*each) for each in self.results.items())]
        (self.folder / "report.md").write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")

    def overview(self) -> str:
        rows = [f"| {name} | {it['verdict']} | {it['counts']} | {it['seconds']} |" for name, it in self.results.items()]
        return "\n".join([f"# {self.title}\n", "| Part | Verdict | Results | Seconds |", "|---|---|---|---|", *rows])


def _section(name: str, result: dict[str, Any]) -> str:
    traceback = ["```", *result["traceback"], "```"] if result["traceback"] else []
    blocks = [
        "\n".join(each) for each in (result["figures"], [f"- {note}" for note in result["notes"]], traceback) if each
    ]
    return "\n\n".join([f"## {name}", *blocks]) if blocks else ""
