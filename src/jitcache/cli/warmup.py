"""`jitcache warmup`"""

import json
import time
from collections import Counter
from typing import Any

import click

from jitcache import lookup, ops
from jitcache.aot import delivery, models, replay, selecting, warmup
from jitcache.artifacts.artifact import Artifact, entry_of
from jitcache.artifacts.fetch import Destination
from jitcache.cache.store import Hit
from jitcache.cli import entries
from jitcache.cli.output import as_usage, complain, json_option, print_json, say, table
from jitcache.log import progress
from jitcache.runtime import devices
from jitcache.wording import plural

_FIRST_WITH_BFLOAT16 = 80
_MOST_MISSES = 5  # that are explained in full; an empty cache has hundreds


@click.command("warmup")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--arch", multiple=True, metavar="A", help="sm_90, 8.0;9.0, L4... Default: this machine's GPUs.")
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Fix dtype, or a template's parameter.")
@click.option("--manifest", "manifests", multiple=True, metavar="FILE", help="Build what JITCACHE_RECORD captured.")
@click.option("--model", metavar="DIR_OR_CONFIG", help="Build what a Hugging Face model needs.")
@click.option("--upgrade", "upgrading", is_flag=True, help="Build what replaces an earlier release's built-in kernels.")
@click.option("--check", is_flag=True, help="Compile nothing, and exit with 1 if anything is missing.")
@click.option("-j", "--jobs", "workers", type=click.IntRange(1), help="Compiles at once. Default: one for each core.")
@json_option
def command(
    names: tuple[str, ...],
    arch: tuple[str, ...],
    pairs: tuple[str, ...],
    manifests: tuple[str, ...],
    model: str | None,
    upgrading: bool,
    check: bool,
    workers: int | None,
    as_json: bool,
) -> None:
    """Build kernels ahead of time.

    NAME is an operator, a template on JITCACHE_PATH, a file, a directory of them, or PACKAGE:PATH.
    The default is every operator. With --arch, no GPU is needed. Nor is one for --upgrade, which keeps each
    kernel's target.
    """
    started = time.monotonic()
    work = delivery.checking() if check else delivery.building()
    given, has_other_source = parse_settings(pairs), bool(manifests or model or upgrading)
    if has_other_source and not names and set(given) - ({"dtype"} if model else set()):
        raise click.UsageError("--set applies to NAME, and --set dtype to --model.")
    with as_usage():
        selections = selecting.selections(names, given) if names or not has_other_source else []
    selections += [selection for path in manifests for selection in replay.selections(path)]
    if model:
        lacks_bfloat16 = any(each.target.sm < _FIRST_WITH_BFLOAT16 for each in _destinations(arch))
        needs = models.needs(model, given.get("dtype"), lacks_bfloat16)
        selections += [selecting.of_operator(getattr(ops, name), own) for name, own in needs.items()]
    jobs = warmup.plan(selections, _destinations(arch)) if selections else []
    if upgrading:
        sms = {each.target.sm for each in warmup.destinations(arch)} if arch else None
        upgrades = (job for job in warmup.upgrades() if not sms or job.destination.target.sm in sms)
        jobs = warmup.distinct([*jobs, *upgrades])
    results = {}
    with progress("warming", len(jobs)) as advance:
        for job, result in warmup.run(jobs, work, workers):
            results[job] = result
            advance()
    evicted = {} if check else delivery.evicted(each for each in results.values() if isinstance(each, Artifact))
    results = {job: evicted.get(each, each) if isinstance(each, Artifact) else each for job, each in results.items()}
    built = [
        entries.summary(Hit(entry_of(result), result.origin))
        for job in jobs
        if isinstance(result := results[job], Artifact)
    ]
    failed = {job: str(result) for job in jobs if not isinstance(result := results[job], Artifact)}
    compiled = sum(each["origin"] == "compiled" for each in built)
    if as_json:
        errors = [{"kernel": str(job), "error": error} for job, error in failed.items()]
        print_json({"compiled": compiled, "cached": len(built) - compiled, "artifacts": built, "errors": errors})
    else:
        table(entries.rows(built))
        (_explain_misses if check else _explain_failures)(failed)
        counts = f"{compiled} compiled, {len(built) - compiled} cached" + (
            f", {len(failed)} {'missing' if check else 'failed'}" if failed else ""
        )
        say(f"{plural(len(jobs), 'kernel')}: {counts} in {time.monotonic() - started:.1f} s")
    raise SystemExit(1 if failed else 0)


def _explain_failures(failed: dict[warmup.Job, str]) -> None:
    """One mistake in a template fails each of its variants alike, and is shown once."""
    by_cause = {"".join(error.splitlines()[1:2]) or error: error for error in failed.values()}
    for error in by_cause.values():
        complain(error)


def _explain_misses(failed: dict[warmup.Job, str]) -> None:
    jobs = list(failed)
    for error in dict.fromkeys(failed[job] for job in jobs[:_MOST_MISSES]):
        complain(error)
    if rest := Counter(job.kernel.source.name for job in jobs[_MOST_MISSES:]):
        names = ", ".join(f"{name} ({count})" for name, count in rest.items())
        complain(f"also missing: {names}. --json explains each.")


def _destinations(arch: tuple[str, ...]) -> list[Destination]:
    if arch:
        return warmup.destinations(arch)
    return list({device.sm: device.destination for device in devices.host().devices}.values())


def parse_settings(pairs: tuple[str, ...]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs. A key that is repeated, or has values with commas between, gets them all."""
    parsed: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals and text):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.", param_hint="--set")
        whole = "<" in text or (key in lookup.KEYWORDS and key != "entry")
        parsed.setdefault(key, []).extend([text] if whole else map(_typed, text.split(",")))
    return parsed


def _typed(text: str) -> object:
    try:
        return json.loads(text.lower() if text.strip().lower() in ("true", "false") else text)
    except ValueError:
        return text.strip()
