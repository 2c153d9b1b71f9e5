"""Make plans follow what `warmup --tune` has stored. Only planning comes here: C replays a known plan as it is."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jitcache import log, settings
from jitcache.artifacts import keys, stores, tunings
from jitcache.artifacts.tunings import Bucket, Problem, Tuning
from jitcache.cache.entry import TUNING, Entry, digest
from jitcache.compiler.target import Target
from jitcache.errors import CompileError, NotWarmedError, ToolchainError
from jitcache.ops.framework.plan import Choice, Decider, Decision
from jitcache.ops.framework.variants import Variant
from jitcache.runtime import fastpath
from jitcache.runtime.devices import Device

REACH = 4  # a bucket says nothing of a count that differs from its own by more than this factor

_buckets: dict[tuple[Device, str, str], list[Bucket]] = {}  # by operator and shape; empty where nothing is stored
_overrides: list[Decider] = []
settings.listeners.append(_buckets.clear)


def decider(device: Device, stream: int) -> Decider:
    return _overrides[-1] if _overrides else functools.partial(_follow, device, stream)


@contextlib.contextmanager
def overridden(decide: Decider) -> Iterator[None]:
    """Have `decide` make every plan's decisions. Afterwards, plans look for stored winners anew."""
    _overrides.append(decide)
    fastpath.end_session()
    try:
        yield
    finally:
        _overrides.pop()
        _buckets.clear()
        fastpath.end_session()


def problem_of(decision: Decision, device: Device) -> Problem:
    """What a result is stored under. The emulator's GPUs have names of their own, and so steer no real one."""
    return tunings.plan_problem(decision.operator, decision.shape, device.name, device.sm, device.multiprocessors)


def stored(problem: Problem) -> Entry | None:
    """The newest result in any tier."""
    store = stores.current()
    hits = store.find_all(problem.request, TUNING, is_optional=True)
    if not hits:
        return None
    store.use(hit := max(hits, key=lambda each: (Tuning.of(each.entry).created, each.entry.key)))
    stores.record(hit.entry)
    return hit.entry


def sources_digest(variants: Iterable[Variant]) -> str:
    return digest((each.label, keys.request(each.kernel.source, Target(0))) for each in variants)


def winner_among(variants: Sequence[Variant], bucket: Bucket) -> Variant | None:
    """A bucket's winner, provided that it and the guess that it beat are still the code that was checked and timed."""
    by_label = {each.label: each for each in variants}
    guess, winner = by_label.get(bucket.guess), by_label.get(bucket.winner)
    return winner if guess and winner and sources_digest([guess, winner]) == bucket.kernels else None


def _follow(device: Device, stream: int, decision: Decision) -> Choice | None:
    identity = device, decision.operator, decision.shape
    if (buckets := _buckets.get(identity)) is None:
        entry = stored(problem_of(decision, device))
        buckets = _buckets[identity] = tunings.buckets_of(entry) if entry else []
    bucket = _bucket_for(buckets, decision.counts)
    # Where the heuristics see a difference between this call and the one that was timed, they are believed.
    if not bucket or bucket.guess != decision.guess.label:
        return None
    if not (winner := winner_among(decision.eligible(), bucket)):
        return None
    try:
        with device.entered() as context:
            winner.kernel.load(context, stream)
    except (NotWarmedError, CompileError, ToolchainError):
        if winner == decision.guess:
            raise
        _buckets[identity] = [each._replace(guess="") if each.winner == winner.label else each for each in buckets]
        log.warn_once(
            ("winner", decision.operator, winner.label),
            f"{decision.operator} was tuned to {winner.label!r}, which is neither in the cache nor can be compiled, "
            f"so it runs with {decision.guess.label!r}. `jitcache warmup --tune` builds it again.",
        )
        return None
    return Choice(winner, bucket.split_factor)


def _bucket_for(buckets: Sequence[Bucket], counts: Mapping[str, int]) -> Bucket | None:
    """Narrow the buckets down by each count in turn: to the least that is no smaller, or else to the greatest."""
    for name, count in counts.items():
        if not (bounds := sorted({each.counts[name] for each in buckets if name in each.counts})):
            return None
        bound = next((each for each in bounds if each >= count), bounds[-1])
        if not bound / REACH <= count <= bound * REACH:
            return None
        buckets = [each for each in buckets if each.counts.get(name) == bound]
    return buckets[0] if buckets else None
