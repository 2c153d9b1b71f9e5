"""`jitcache doctor`"""

import re
from typing import Any

import click

from jitcache.artifacts.fetch import Destination
from jitcache.cli import doctor_text
from jitcache.cli.output import json_option, print_json
from jitcache.compat.catalogue import REDIRECTS
from jitcache.compiler import discovery
from jitcache.compiler.target import parse_list
from jitcache.doctor import binaries, system, twins, verdicts
from jitcache.doctor.binaries import Binary
from jitcache.errors import JitCacheError, NoDeviceError
from jitcache.runtime import devices


@click.command("doctor")
@click.argument("wanted", metavar="[PATH | PACKAGE]...", nargs=-1)
@click.option("--arch", multiple=True, metavar="A", help="Judge for this GPU. Default: this machine's.")
@click.option("--driver", metavar="VERSION", help="Judge for this driver, such as 535 or 12.2.")
@json_option
def command(wanted: tuple[str, ...], arch: tuple[str, ...], driver: str | None, as_json: bool) -> None:
    """Say which CUDA binaries cannot run on a GPU. Exits with 1 if any is missing its code.

    It reads the given files, folders, wheels and packages, or else all of this environment.
    """
    release = system.parse_driver(driver) if driver else None
    report: dict[str, Any] = {"gpus": [], "no_gpu": None}
    try:
        here = [device.destination for device in devices.host().devices]
        report["gpus"] = list(map(str, here))
    except NoDeviceError as error:
        here, report["no_gpu"] = [], error.args[0].partition("\n")[0]
    chosen = [Destination(target) for target in parse_list(arch)] if arch else here
    places = list({each.target.sm: each._replace(driver=release or each.driver) for each in chosen}.values())
    report["targets"] = [f"sm_{each.target.sm}" for each in places]
    report["driver"] = "{}.{}".format(*places[0].driver) if places and places[0].driver else None
    report["nvrtc"] = [{"name": str(each), "path": each.library} for each in discovery.survey().toolchains]
    report["trial_compiles"] = [system.trial_compile(each) for each in places]
    try:
        report["cache"] = system.cache_health()
    except (JitCacheError, OSError) as error:
        report["cache"] = {"problem": str(error)}
    report |= _judged(binaries.scan(wanted), places)
    (print_json if as_json else doctor_text.show)(report)
    missing = any(each["verdict"] == "missing" for each in report["binaries"])
    raise SystemExit(1 if missing or not places else 0)


def _judged(found: list[Binary], places: list[Destination]) -> dict[str, Any]:
    readable, cuda = [binary for binary in found if binary.units], twins.torchs_cuda()
    used = [{binary.path for binary in twins.loaded(readable, place, cuda)} for place in places]
    judged, unused = [], []
    for binary in readable if places else []:
        own = [
            verdicts.judge(binary.units, place)
            for place, paths in zip(places, used, strict=True)
            if binary.path in paths
        ]
        if own:
            judged.append(_row(binary, verdicts.worst(own)))
        else:
            unused.append(binary.path)
    skipped = [{"path": binary.path, "problem": binary.problem} for binary in found if binary.problem]
    return {"binaries": judged, "unused": unused, "skipped": skipped}


def _row(binary: Binary, verdict: verdicts.Verdict) -> dict[str, Any]:
    codes = {code for unit in binary.units for code in unit}
    redirect = next((each for each in REDIRECTS.values() if re.search(each.pattern, binary.path)), None)
    return {
        "path": binary.path,
        "package": binary.package,
        **verdict._asdict(),
        "sass": [str(target) for target in sorted({code.target for code in codes if not code.ptx})],
        "ptx": [str(target) for target in sorted({code.target for code in codes if code.ptx})],
        "units": len(binary.units),
        "replaced": [name.rpartition("::")[2] for name in redirect.functions] if redirect else [],
        "not_replaced": redirect.left if redirect else "any of its kernels",
    }
