"""The doctor's report for people: the conclusion and the remedy first."""

import itertools
import os
import textwrap
from typing import Any

from jitcache.cli.output import say, table
from jitcache.compiler.target import Target
from jitcache.wording import byte_size, indented, plural

Report = dict[str, Any]

_BLACKWELL = 100


def show(report: Report) -> None:
    _conclude(report)
    rows = sorted(report["binaries"], key=lambda each: (each["package"], each["path"]))
    for package, members in itertools.groupby(rows, lambda each: each["package"]):
        say(f"\n{package}")
        table([[each["verdict"], os.path.basename(each["path"]), _contents(each)] for each in members])
    if report["unused"]:
        say(f"\nLeft out: {plural(len(report['unused']), 'library', 'libraries')} for other CUDA versions or GPUs.")
    if report["skipped"]:
        say("\nPassed over")
        table([[each["path"], each["problem"]] for each in report["skipped"]])
    say("\nThis machine")
    table(_machine(report))


def _conclude(report: Report) -> None:
    where = " and ".join(report["targets"]) + (f" under a CUDA {report['driver']} driver" if report["driver"] else "")
    missing = [each for each in report["binaries"] if each["verdict"] == "missing"]
    slow = sum(each["verdict"] == "ptx" for each in report["binaries"])
    total = plural(len(report["binaries"]), "CUDA binary", "CUDA binaries")
    if not report["targets"]:
        say("There is no GPU here to judge for. Name one, as in: jitcache doctor --arch L4")
    elif not missing:
        slowly = f" {slow} will start slowly, while the driver compiles PTX." if slow else ""
        say(f"Nothing is missing for {where}, in {total}.{slowly}")
    else:
        say(f"{len(missing)} of {total} cannot run on {where}.")
        for remedy in _remedies(report, missing):
            say(textwrap.fill(remedy, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))
        for each in missing:
            say(f"\n{each['path']}: {each['reason']}.")
            if each["replaced"]:
                say(f"  `jitcache run` replaces: {', '.join(each['replaced'])}")
            if each["not_replaced"]:
                say(f"  `jitcache run` does not replace: {each['not_replaced']}")
    for trial in report["trial_compiles"]:
        if trial["problem"]:
            say(f"\njitcache itself cannot compile for {trial['target']}:\n{indented(trial['problem'])}")


def _remedies(report: Report, missing: list[Report]) -> list[str]:
    remedies, packages = [], sorted({each["package"] for each in missing})
    targets = [Target.parse(each) for each in report["targets"]]
    if any(each["driver_too_old"] for each in missing):
        remedies.append("Update the driver, or install builds for an older CUDA.")
    if any(os.path.basename(each["path"]).startswith("libtorch_cuda") for each in missing):
        oldest, newest = min(targets).sm, max(targets).sm
        build = (
            "cu128 or cu130" if newest >= _BLACKWELL else "cu126 (sm_50 to sm_90)" if oldest < 75 else "cu126 or cu128"
        )
        remedies.append(f"torch itself cannot run here, and jitcache cannot fix that. Install its {build} build.")
    if any(each["replaced"] for each in missing):
        remedies.append("Start the server as `jitcache run -- COMMAND`, which replaces the kernels named below.")
    if caches := [package for package in packages if package.endswith("JIT cache")]:
        remedies.append(f"Remove the files below from {' and '.join(caches)}: they were built for another GPU.")
    if others := [package for package in packages if package not in (*caches, "torch")]:
        listed = ";".join(f"{target.sm // 10}.{target.sm % 10}" for target in targets)
        remedies.append(
            f"For every kernel, get builds of {', '.join(others)} for this GPU, "
            f'or build with TORCH_CUDA_ARCH_LIST="{listed}".'
        )
    return remedies


def _contents(binary: Report) -> str:
    parts = [" ".join(binary["sass"]), "PTX " + " ".join(binary["ptx"]) if binary["ptx"] else ""]
    if binary["specialised_missing"]:
        parts.append(f"{binary['specialised_missing']} of {binary['units']} units are specialised for other GPUs")
    return "; ".join(filter(None, parts))


def _machine(report: Report) -> list[list[str]]:
    rows = [["GPU", each] for each in report["gpus"]] or [["GPU", f"none: {report['no_gpu']}"]]
    rows += [[each["name"], each["path"]] for each in report["nvrtc"]] or [["NVRTC", "none found"]]
    for each in report["trial_compiles"]:
        rows.append(
            [
                "Trial compile",
                f"failed for {each['target']}" if each["problem"] else f"{each['chosen']} built {each['built']}",
            ]
        )
    cache = report["cache"]
    if "problem" in cache:
        return [*rows, ["Cache", cache["problem"]]]
    state = f"{byte_size(cache['free_bytes'])} free" if cache["writable"] else "not writable"
    damage = f", {cache['damaged']} damaged (run `jitcache verify --repair`)" if cache["damaged"] else ""
    entries = plural(cache["entries"], "entry", "entries")
    return [*rows, ["Cache", f"{cache['dir']} on {cache['file_system']}, {state}, {entries}{damage}"]]
