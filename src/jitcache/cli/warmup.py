"""`jitcache warmup`"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import click

from jitcache import log, lookup, settings
from jitcache.aot import libraries, models, replay, selecting, warmup
from jitcache.aot.tune.workloads import Limits, Mode
from jitcache.artifacts import misses, stores
from jitcache.artifacts.artifact import Artifact, entry_of
from jitcache.artifacts.fetch import Destination
from jitcache.cache import location
from jitcache.cache.directory import Directory
from jitcache.cache.store import Hit
from jitcache.cli import entries, tuning
from jitcache.cli.output import as_usage, complain, json_option, print_json, say, table
from jitcache.errors import JitCacheError, NotWarmedError
from jitcache.log import progress
from jitcache.runtime import devices
from jitcache.wording import byte_size, plural

_TOKENS, _CONTEXT = 2048, 8192  # up to which --tune goes by default
_MOST_MISSES = 5  # that are explained in full; an empty cache has hundreds


@click.command("warmup")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--arch", multiple=True, metavar="A", help="sm_90, 8.0;9.0, L4... Default: this machine's GPUs.")
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Fix dtype, or a template's parameter.")
@click.option("--manifest", "manifests", multiple=True, metavar="FILE", help="Build what JITCACHE_RECORD captured.")
@click.option("--model", metavar="DIR_OR_CONFIG", help="Build what a Hugging Face model needs.")
@click.option(
    "--library", "library_names", multiple=True, metavar="PATH_OR_PACKAGE", help="Build its kernels from PTX."
)
@click.option("--match", "pattern", metavar="REGEX", help="Only a library's kernels with this in their mangled names.")
@click.option("--upgrade", "upgrading", is_flag=True, help="Build what replaces an earlier release's built-in kernels.")
@click.option("--tune", is_flag=True, help="Also time the variants on this machine's GPUs, and store the winners.")
@click.option("--retune", is_flag=True, help="As --tune, and time again what is already stored.")
@click.option("--tp", type=click.IntRange(1), metavar="N", help="Tune for N-way tensor parallelism. Default: 1.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help=f"Tune steps up to N. Default: {_TOKENS}.")
@click.option("--max-context", type=click.IntRange(1), metavar="N", help=f"Tune up to N keys. Default: {_CONTEXT}.")
@click.option("--check", is_flag=True, help="Compile nothing, and exit with 1 if anything is missing.")
@click.option("-j", "--jobs", "workers", type=click.IntRange(1), help="Compiles at once. Default: one for each core.")
@json_option
def command(
    names: tuple[str, ...],
    arch: tuple[str, ...],
    pairs: tuple[str, ...],
    manifests: tuple[str, ...],
    model: str | None,
    library_names: tuple[str, ...],
    pattern: str | None,
    upgrading: bool,
    tune: bool,
    retune: bool,
    tp: int | None,
    max_tokens: int | None,
    max_context: int | None,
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
    work = _prepare_to_check() if check else _prepare_to_build()
    given, has_other_source = parse_settings(pairs), bool(manifests or model or library_names or upgrading)
    if pattern is not None and not library_names:
        raise click.UsageError("--match applies to --library.")
    if has_other_source and not names and set(given) - ({"dtype", "kv_cache_dtype"} if model else set()):
        raise click.UsageError("--set applies to NAME, and --set dtype and kv_cache_dtype to --model.")
    if not (tune := tune or retune) and (tp or max_tokens or max_context):
        raise click.UsageError("--tp, --max-tokens and --max-context apply to --tune.")
    if tune and arch:
        raise click.UsageError("--tune times this machine's GPUs, so it takes no --arch.")
    if retune and check:
        raise click.UsageError("--check times nothing, so it goes with --tune, and not with --retune.")
    if not model and (tp or (tune and has_other_source)):
        raise click.UsageError("only --model tells --tune a model's shapes, so add that.")
    gpus, limits = tuning.gpus() if tune else [], Limits(max_tokens or _TOKENS, max_context or _CONTEXT)
    with as_usage():
        selections = selecting.selections(names, given) if names or not has_other_source else []
    selections += [selection for path in manifests for selection in replay.selections(path)]
    selections += [libraries.of_name(name, pattern) for name in library_names]
    described = models.Model(model, given.get("dtype"), given.get("kv_cache_dtype")) if model else None
    selections += [described.kernels] if described else []
    to_tune = {gpu: tuning.workloads_for(gpu, described, names, given, tp or 1, limits) for gpu in gpus}
    jobs = warmup.plan(selections, _destinations(arch)) if selections else []
    if upgrading:
        sms = {each.target.sm for each in warmup.destinations(arch)} if arch else None
        upgrades = (job for job in warmup.upgrades() if not sms or job.destination.target.sm in sms)
        jobs = warmup.distinct([*jobs, *upgrades])
    results = _run(jobs, work, workers)
    mode: Mode = "none" if check else "all" if retune else "missing"
    tuned = [tuning.run(own, gpu, mode, workers) for gpu, own in to_tune.items()]
    jobs = warmup.distinct([*jobs, *(job for each in tuned for job in each.winners)])
    results |= _run([job for job in jobs if job not in results], work, workers)
    if not check:
        jobs = _without_unbuildable(results, jobs)
    evicted = {} if check else _evicted(each for each in results.values() if isinstance(each, Artifact))
    results = {job: evicted.get(each, each) if isinstance(each, Artifact) else each for job, each in results.items()}
    built = [
        entries.summary(Hit(entry_of(result), result.origin))
        for job in jobs
        if isinstance(result := results[job], Artifact)
    ]
    failed = {job: str(result) for job in jobs if not isinstance(result := results[job], Artifact)}
    compiled = sum(each["origin"] == "compiled" for each in built)
    if as_json and tune:  # a report to send, which the artifacts' and errors' paths must stay out of
        counted = {"compiled": compiled, "cached": len(built) - compiled, "failed": len(failed)}
        print_json(tuning.as_json(tuned) | counted)
        (_explain_misses if check else _explain_failures)(failed)
    elif as_json:
        errors = [{"kernel": str(job), "error": error} for job, error in failed.items()]
        print_json({"compiled": compiled, "cached": len(built) - compiled, "artifacts": built, "errors": errors})
    else:
        table(entries.rows(built))
        for each in tuned:
            tuning.print_text(each)
        (_explain_misses if check else _explain_failures)(failed)
        counts = f"{compiled} compiled, {len(built) - compiled} cached" + (
            f", {len(failed)} {'missing' if check else 'failed'}" if failed else ""
        )
        say(f"{plural(len(jobs), 'kernel')}: {counts} in {time.monotonic() - started:.1f} s")
    problems = [problem for each in tuned for problem in tuning.problems(each)]
    for problem in problems:
        complain(problem)
    raise SystemExit(1 if failed or problems else 0)


def _run(
    jobs: list[warmup.Job], work: Callable[[warmup.Job], Artifact], workers: int | None
) -> dict[warmup.Job, Artifact | JitCacheError]:
    results = {}
    with progress("warming", len(jobs)) as advance:
        for job, result in warmup.run(jobs, work, workers):
            results[job] = result
            advance()
    return results


def _prepare_to_build() -> Callable[[warmup.Job], Artifact]:
    """Set this process up to build kernels that other nodes will find too, and return the function for one job."""
    settings.configure(on_miss="compile")  # this is how a frozen cache gets filled
    if keyring := stores.current().keyring:
        keyring.require_signatures()
    if settings.current().max_size:
        stores.shared().bound.store()  # even if every kernel turns out to be there
    return _build


def _prepare_to_check() -> Callable[[warmup.Job], Artifact]:
    """Set this process up to miss where a frozen one on another node would, and return the function for one job."""
    settings.configure(on_miss="error", local_dir="off")
    misses.index_of(stores.current()).is_held = True
    return _check


def _without_unbuildable(
    results: dict[warmup.Job, Artifact | JitCacheError], jobs: list[warmup.Job]
) -> list[warmup.Job]:
    """Warn of the entries that only a real run can make, and leave them out. That run may well come after this."""
    if absent := [result for job in jobs if isinstance(result := results[job], NotWarmedError)]:
        others = f"\n  That is the first of {len(absent)}; `warmup --check` lists them." * (len(absent) > 1)
        log.warning(f"{absent[0]}{others}")
    return [job for job in jobs if not isinstance(results[job], NotWarmedError)]


def _evicted(artifacts: Iterable[Artifact]) -> dict[Artifact, JitCacheError]:
    """An error for each of these that later ones have pushed out of the only tier that could keep it."""
    tiers = stores.current().tiers
    if settings.current().remote or not (tiers and isinstance(shared := tiers[-1], Directory) and shared.writable):
        return {}
    error = JitCacheError(
        f"these kernels do not all fit in {shared.where}, so some were evicted again. "
        f"Raise JITCACHE_MAX_SIZE from {byte_size(shared.bound.get())}."
    )
    return {each: error for each in artifacts if each.origin != "prebuilt" and not _is_in(shared, each)}


def _is_in(shared: Directory, artifact: Artifact) -> bool:
    return os.path.exists(shared.path(entry_of(artifact).key))


def _build(job: warmup.Job) -> Artifact:
    """Fail if the kernel could not be stored, although a server could use it from memory."""
    artifact = job.fetch(for_others=True)
    if problem := stores.current().persist(entry_of(artifact), artifact.origin):
        raise JitCacheError(problem)
    return artifact


def _check(job: warmup.Job) -> Artifact:
    artifact, store = job.fetch(), stores.current()
    if artifact.origin == "shared" and settings.current().remote:
        shared, remote = stores.shared(), store.tiers[-1].patient()
        if not location.network_file_system(shared.where) and not store.read(remote, entry_of(artifact).key):
            raise NotWarmedError(
                f"{job} is in this node's {shared.where}, but other nodes would not find it in {remote.where}.\n  "
                f"{misses.outages_of(store)}Run the same warmup without --check."
            )
    return artifact


def _explain_failures(failed: dict[warmup.Job, str]) -> None:
    """One mistake in a template fails each of its variants alike, and is shown once."""
    by_cause = {"".join(error.splitlines()[1:2]) or error: error for error in failed.values()}
    for error in by_cause.values():
        complain(error)


def _explain_misses(failed: dict[warmup.Job, str]) -> None:
    jobs = list(failed)
    for error in dict.fromkeys(failed[job] for job in jobs[:_MOST_MISSES]):
        complain(error)
    if rest := Counter(job.name for job in jobs[_MOST_MISSES:]):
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
