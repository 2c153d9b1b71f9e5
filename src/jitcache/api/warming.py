"""`warmup`: list every kernel that can be needed, and build them in parallel."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jitcache.api import lookup
from jitcache.api.lookup import Name
from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Artifact
from jitcache.artifacts.fetch import Destination
from jitcache.compiler.target import parse_list
from jitcache.errors import ArgumentError, JitCacheError, UnsupportedDeviceError
from jitcache.ops.call import FIRST_SM
from jitcache.ops.operator import Operator
from jitcache.ops.variants import Facts, Ladder, Variant, reachable
from jitcache.runtime import devices
from jitcache.runtime.devices import Device
from jitcache.runtime.kernel import Kernel
from jitcache.templates import search
from jitcache.templates.options import normalise
from jitcache.templates.template import Template

MAX_WORKERS = 16

Family = Callable[[Destination], list[Kernel]]  # the kernels that one name needs at a destination


class Job(NamedTuple):
    kernel: Kernel
    destination: Destination

    def fetch(self) -> Artifact:
        return self.kernel._fetch(self.destination)

    def __str__(self) -> str:
        return f"{self.kernel._source.entry} for {self.destination.target}"


def warmup(*names: Name, arch: object = None, **settings: object) -> list[Artifact]:
    """Build every variant that `settings` leave open; with no names, of each built-in operator.

    Without `arch`, build for the current device, and load the kernels too.
    """
    device = devices.host().device() if arch is None else None
    jobs = plan(families(names, settings), [device.destination] if device else destinations(arch))
    results = dict(run(jobs, Job.fetch))
    artifacts = []
    for job in jobs:
        result = results[job]
        if isinstance(result, JitCacheError):
            raise result
        artifacts.append(result)
    if device:
        _load(jobs, device)
    return artifacts


def _load(jobs: Sequence[Job], device: Device) -> None:
    with device.entered() as context:
        for job in jobs:
            job.kernel._load(context, 0)


def destinations(arch: object) -> list[Destination]:
    return [Destination(target) for target in dict.fromkeys(parse_list(arch))]


def families(names: Sequence[Name], settings: Mapping[str, Any]) -> list[Family]:
    """With several names, a setting goes to those that have it."""
    listed = [each for name in names for each in (name if isinstance(name, list | tuple) else [name])]
    found = [lookup.resolve(name) for name in listed] or list(lookup.builtins().values())
    include_dirs = search.directories(settings.get("include_dirs", ()))
    subjects = [each if isinstance(each, Operator) else Template.from_file(each, include_dirs) for each in found]
    unknown = set(settings).difference(*map(_settings_of, subjects))  # passed on, to be refused by name
    result = []
    for subject in subjects:
        own = {name: value for name, value in settings.items() if name in unknown or name in _settings_of(subject)}
        result.append(of_operator(subject, own) if isinstance(subject, Operator) else of_template(subject, own))
    return result


def _settings_of(subject: Operator | Template) -> set[str]:
    if isinstance(subject, Operator):
        return {*subject._axes, "variant"}
    params = subject.block.params
    return {*lookup.KEYWORDS, *(each.name for each in params), *("dtype" for each in params if each.is_dtype)}


def of_operator(operator: Operator, settings: Mapping[str, object]) -> Family:
    """The setting `variant` asks outright for those whose label holds that text."""
    axes = {name: value for name, value in settings.items() if name != "variant"}
    ladders = [ladder for choice in operator._combinations(axes) for ladder in operator._ladders(**choice)]
    asked = _asked_for(operator, ladders, settings["variant"]) if "variant" in settings else []

    def kernels(destination: Destination) -> list[Kernel]:
        if destination.target.sm < FIRST_SM:
            raise UnsupportedDeviceError(f"{operator._name} needs sm_{FIRST_SM} or later, not {destination}.")
        facts = Facts.of(destination.target.sm)
        for variant in asked:
            if obstacle := variant.obstacle(facts):
                raise UnsupportedDeviceError(
                    f"{operator._name}'s variant {variant.label!r} {obstacle}, so it cannot run on {destination}.\n"
                    f"  Leave the choice to jitcache: `jitcache list --arch {destination.target}` shows it."
                )
        return [each.kernel for each in asked or (each for ladder in ladders for each in reachable(ladder, facts))]

    return kernels


def _asked_for(operator: Operator, ladders: Sequence[Ladder], given: object) -> list[Variant]:
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)  # --set splits at commas
    variants = [variant for ladder in ladders for variant in ladder]
    if found := [each for each in variants if text.lower().replace(" ", "") in each.label.lower().replace(" ", "")]:
        return found
    labels = "; ".join(dict.fromkeys(each.label for each in variants))
    raise ArgumentError(f"{operator._name} has no variant {text!r}. It has: {labels}.")


def of_template(template: Template, settings: Mapping[str, Any]) -> Family:
    params = {name: value for name, value in settings.items() if name not in lookup.KEYWORDS}
    if typed := [each.name for each in template.block.params if each.is_dtype and "dtype" in params]:
        params = dict.fromkeys(typed, params.pop("dtype")) | params
    options = normalise(settings.get("options", ()), settings.get("defines", ()))
    kernels = [
        lookup.instantiate(template, each, settings.get("entry"), options)
        for each in template.combinations(params, settings.get("entry"))
    ]
    if not kernels:
        raise ArgumentError(f"{template.name}: an empty list of values leaves nothing to build.")
    return lambda destination: kernels


def plan(families: Sequence[Family], destinations: Sequence[Destination]) -> list[Job]:
    jobs = (Job(each, there) for there in destinations for family in families for each in family(there))
    return list({(keys.request(job.kernel._source, job.destination.target)): job for job in jobs}.values())


def run(
    jobs: Sequence[Job], work: Callable[[Job], Artifact], workers: int | None = None
) -> Iterator[tuple[Job, Artifact | JitCacheError]]:
    """Each job with its result, as it finishes. One failure does not stop the others."""

    def attempt(job: Job) -> tuple[Job, Artifact | JitCacheError]:
        try:
            return job, work(job)
        except JitCacheError as error:
            return job, error

    workers = min(workers or min(len(os.sched_getaffinity(0)), MAX_WORKERS), len(jobs))
    if workers <= 1:
        yield from map(attempt, jobs)
        return
    from concurrent.futures import ThreadPoolExecutor, as_completed

    pool = ThreadPoolExecutor(workers, "jitcache-warmup")
    try:
        for future in as_completed([pool.submit(attempt, job) for job in jobs]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
