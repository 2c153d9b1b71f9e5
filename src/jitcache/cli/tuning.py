"""The part of `jitcache warmup` that `--tune` adds: its requirements, and its report."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import __version__, dtypes
from jitcache.aot import selecting, warmup
from jitcache.aot.models import Model
from jitcache.aot.tune import workloads
from jitcache.aot.tune.workloads import Limits, Mode, Workload
from jitcache.artifacts.tunings import COPY, Bucket, describe_candidate, faulty
from jitcache.cli.output import say, table
from jitcache.errors import ArgumentError, JitCacheError, NoDeviceError
from jitcache.ops.framework.operator import HALVES
from jitcache.runtime import devices
from jitcache.runtime.devices import Device
from jitcache.wording import listed, plural

if TYPE_CHECKING:
    from jitcache.aot.tune.session import Result

_REPORT_VERSION = 1


class Tuned(NamedTuple):
    device: Device
    results: list["Result"]

    @property
    def winners(self) -> list[warmup.Job]:
        """The jobs that build every variant which plans now select, though no guess may lead to it."""
        kernels = [kernel for each in self.results if each.entry for kernel in selecting.of_winners(each.entry)]
        return [warmup.Job(kernel, self.device.destination) for kernel in kernels]


def gpus() -> list[Device]:
    """The first GPU of each model. This fails before anything is built, if tuning cannot work here."""
    try:
        found = devices.host().devices
    except NoDeviceError as error:
        cause = error.args[0].splitlines()[0]
        raise NoDeviceError(
            f"--tune times kernels on this machine's GPU, but {cause}\n"
            "  Tune on a machine with that model of GPU, and share or export its cache."
        ) from None
    if not importlib.util.find_spec("torch"):
        raise JitCacheError(
            "--tune checks each result with torch, which is not installed. Run it where the server runs."
        )
    return list({(each.name, each.sm, each.multiprocessors): each for each in reversed(found)}.values())[::-1]


def workloads_for(
    device: Device,
    model: Model | None,
    names: Sequence[str],
    given: Mapping[str, Any],
    tensor_parallel: int,
    limits: Limits,
) -> list[Workload]:
    """A model's layers. With no model, the usual ones of the named operators, or else of all."""
    if model:
        return [workloads.of(shape, device.sm, limits) for shape in model.shapes(device.sm, tensor_parallel)]
    wanted = [dtypes.name_of(each) for each in given.get("dtype", ["float16"])]
    found = [workloads.of(shape, device.sm, limits) for dtype in HALVES for shape in workloads.usual_shapes(dtype)]
    if chosen := [each for each in found if each.dtype in wanted and (not names or each.operator in names)]:
        return chosen
    tunable = listed(dict.fromkeys(each.operator for each in found))
    raise ArgumentError(f"there is nothing to tune here. Only {tunable} have a choice, in {listed(HALVES, 'or')}.")


def run(own: Sequence[Workload], device: Device, mode: Mode, workers: int | None) -> Tuned:
    from jitcache.aot.tune import session  # which imports torch

    return Tuned(device, session.run(own, device, mode, workers))


def problems(tuned: Tuned) -> Iterator[str]:
    """Each bucket that has no result, and each variant that has a bug, even though it never wins."""
    for result in tuned.results:
        subject = f"{result.decision.operator} at {result.decision.shape} on {tuned.device.name}"
        if missing := [counts for counts, rejected in result.gaps if not rejected]:
            more = f", and for {plural(len(missing) - 1, 'more bucket')}" * (len(missing) > 1)
            yield f"{subject} is not tuned for {_named(missing[0])}{more}."
        for counts, rejected in result.gaps:
            if rejected:
                reasons = "; ".join(f"{label}: {why}" for label, why in rejected.items())
                yield f"no variant of {subject} is right for {_named(counts)}. Please report this.\n  {reasons}"
        found = {label: why for each in result.buckets for label, why in faulty(each.rejected).items()}
        for label, why in found.items():
            yield f"for {subject}, {label!r} is {why}, and so cannot win. Please report this."


def print_text(tuned: Tuned) -> None:
    for result in tuned.results:
        if result.buckets:
            say(f"\n{result.decision.operator} at {result.decision.shape}")
            names = [*result.decision.counts, "winner", "µs", "untuned", "copy", "torch"]
            table([names, *(_row(each, list(result.decision.counts)) for each in result.buckets)])
            for label, why in {label: why for each in result.buckets for label, why in each.rejected.items()}.items():
                say(f"  passed over {label}: {why}")
    buckets = [each for result in tuned.results for each in result.buckets]
    timed, changed = sum(each.timed for each in tuned.results), sum(map(_is_changed, buckets))
    say(
        f"\n{plural(len(buckets), 'bucket')} on {tuned.device.name}: {timed} timed now, {changed} with a better variant"
    )
    if tuned.device.host.platform.uses_host_memory:
        say("The emulator's times count instructions. They say nothing of a GPU, and no GPU will follow them.")


def as_json(everything: Sequence[Tuned]) -> dict[str, Any]:
    """A report to send. It is made of versions, sizes, labels and times, and never of a path or an error's text."""
    import torch

    return {
        "version": _REPORT_VERSION,
        "jitcache": __version__,
        "torch": torch.__version__,
        "gpus": [
            {
                "name": device.name,
                "sm": device.sm,
                "multiprocessors": device.multiprocessors,
                "driver": "{}.{}".format(*device.driver.version),
                "emulated": device.host.platform.uses_host_memory,
                "shapes": list(map(_shape_as_json, results)),
            }
            for device, results in everything
        ],
    }


def _shape_as_json(result: "Result") -> dict[str, Any]:
    decision, digests = result.decision, ("kernels", "contest")
    return {
        "operator": decision.operator,
        "settings": dict(decision.settings),
        "sizes": dict(decision.sizes),
        "timed": result.timed,
        "buckets": [{k: v for k, v in each._asdict().items() if k not in digests} for each in result.buckets],
        "missing": [{"counts": counts, "rejected": rejected} for counts, rejected in result.gaps],
    }


def _row(bucket: Bucket, names: Sequence[str]) -> list[object]:
    ways = {name: time for name, time in bucket.baselines.items() if name != COPY}
    fastest = min(ways, key=ways.__getitem__, default=None)
    return [
        *(bucket.counts[name] for name in names),
        describe_candidate(bucket.winner, bucket.splits),
        _time(bucket.winner_microseconds),
        "rejected" if bucket.guess_microseconds is None else _time(bucket.guess_microseconds),
        _time(bucket.baselines.get(COPY)),
        f"{_time(ways[fastest])} ({fastest})" if fastest else _time(None),
    ]


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:,.1f}"


def _is_changed(bucket: Bucket) -> bool:
    return (bucket.winner, bucket.split_factor) != (bucket.guess, 1)


def _named(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={count}" for name, count in counts.items())
