"""`warmup`: list every kernel that can be needed, and build them in parallel."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jitcache import lookup
from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Artifact
from jitcache.artifacts.fetch import Destination, fetch
from jitcache.compiler.capabilities import DeviceCaps
from jitcache.compiler.target import parse_list
from jitcache.errors import ArgumentError, JitCacheError, UnsupportedDeviceError
from jitcache.lookup import Name
from jitcache.ops.framework.operator import FIRST_SM, AnyOperator, Operator
from jitcache.ops.framework.variants import Candidates, Variant, reachable
from jitcache.runtime import devices
from jitcache.runtime.devices import Device
from jitcache.runtime.kernel import Kernel
from jitcache.templates import search
from jitcache.templates.options import normalise
from jitcache.templates.template import Template

MAX_WORKERS = 16

Selection = Callable[[Destination], list[Kernel]]  # the kernels that one name needs at a destination


class Job(NamedTuple):
    kernel: Kernel
    destination: Destination

    def fetch(self) -> Artifact:
        return fetch(self.kernel.source, self.destination)

    def __str__(self) -> str:
        return f"{self.kernel.source.entry} for {self.destination.target}"


def warmup(*names: Name, arch: object = None, **settings: object) -> list[Artifact]:
    """Build kernels ahead of time, in parallel, and return their artifacts.

    Args:
        names: operators, templates or paths. By default, every built-in operator.
        arch: one or more SMs or GPUs' names, which need no GPU here. By default the current device, where the
            kernels are loaded too.
        settings: `dtype`, an operator's other settings, a template's parameters, or the keywords of `get`. Every
            variant that they leave open is built, and so is each value of a list.
    """
    device = devices.host().device() if arch is None else None
    jobs = plan(selections(names, settings), [device.destination] if device else destinations(arch))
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
            job.kernel.load(context, 0)


def destinations(arch: object) -> list[Destination]:
    return [Destination(target) for target in dict.fromkeys(parse_list(arch))]


def selections(names: Sequence[Name], settings: Mapping[str, Any]) -> list[Selection]:
    """What to build for each name. With several names, a setting goes to those that have it."""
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


def _settings_of(subject: AnyOperator | Template) -> set[str]:
    if isinstance(subject, Operator):
        return {*subject.axes, "variant"}
    params = subject.block.params
    return {*lookup.KEYWORDS, *(each.name for each in params), *("dtype" for each in params if each.is_dtype)}


def of_operator(operator: AnyOperator, settings: Mapping[str, object]) -> Selection:
    """An operator's reachable variants, or with the setting `variant` those whose label holds that text."""
    axes = {name: value for name, value in settings.items() if name != "variant"}
    per_kernel = [candidates for choice in operator.combinations(axes) for candidates in operator.candidates(**choice)]
    asked = _asked_for(operator, per_kernel, settings["variant"]) if "variant" in settings else []

    def kernels(destination: Destination) -> list[Kernel]:
        if destination.target.sm < FIRST_SM:
            raise UnsupportedDeviceError(f"{operator.name} needs sm_{FIRST_SM} or later, not {destination}.")
        caps = DeviceCaps.of(destination.target.sm)
        for variant in asked:
            if reason := variant.unsupported_reason(caps):
                raise UnsupportedDeviceError(
                    f"{operator.name}'s variant {variant.label!r} {reason}, so it cannot run on {destination}.\n"
                    f"  Leave the choice to jitcache: `jitcache list --arch {destination.target}` shows it."
                )
        return [
            each.kernel for each in asked or (each for candidates in per_kernel for each in reachable(candidates, caps))
        ]

    return kernels


def _asked_for(operator: AnyOperator, per_kernel: Sequence[Candidates], given: object) -> list[Variant]:
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)  # --set splits at commas
    variants = [variant for candidates in per_kernel for variant in candidates]
    if found := [each for each in variants if text.lower().replace(" ", "") in each.label.lower().replace(" ", "")]:
        return found
    labels = "; ".join(dict.fromkeys(each.label for each in variants))
    raise ArgumentError(f"{operator.name} has no variant {text!r}. It has: {labels}.")


def of_template(template: Template, settings: Mapping[str, Any]) -> Selection:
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


def plan(selections: Sequence[Selection], destinations: Sequence[Destination]) -> list[Job]:
    return distinct(
        Job(kernel, each) for each in destinations for selection in selections for kernel in selection(each)
    )


def distinct(jobs: Iterable[Job]) -> list[Job]:
    return list({keys.request(job.kernel.source, job.destination.target): job for job in jobs}.values())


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
