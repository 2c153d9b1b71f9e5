"""Make plans follow what `warmup --tune` has stored. Only planning comes here: C replays a known plan as it is."""

import bisect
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

_tables: dict[tuple[Device, str, str], "_Table"] = {}  # by operator and shape; empty where nothing is stored
_overrides: list[Decider] = []
settings.listeners.append(_tables.clear)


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
        _tables.clear()
        fastpath.end_session()


def problem_of(decision: Decision, device: Device) -> Problem:
    """What a result is stored under. It steers only GPUs with the same name and as many SMs."""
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
    if (table := _tables.get(identity)) is None:
        entry = stored(problem_of(decision, device))
        table = _tables[identity] = _Table(tunings.buckets_of(entry) if entry else [])
    bucket = table.bucket_for(decision.counts)
    # Where the heuristics see a difference between this call and the one that was timed, they are believed.
    if not bucket or bucket.guess != decision.guess.label:
        return None
    if (pair := (bucket.winner, bucket.kernels)) not in table.loaded:
        table.loaded[pair] = _loaded(bucket, decision, device, stream)
    winner = table.loaded[pair]
    return Choice(winner, bucket.split_factor) if winner and decision.allows(winner) else None


def _loaded(bucket: Bucket, decision: Decision, device: Device, stream: int) -> Variant | None:
    """A bucket's winner, unless its kernel cannot be had. A result that only adds speed must not fail a request."""
    winner = winner_among(decision.candidates, bucket)
    if not winner or winner == decision.guess:
        return winner
    try:
        with device.entered() as context:
            winner.kernel.load(context, stream)
    except (NotWarmedError, CompileError, ToolchainError):
        log.warn_once(
            ("winner", decision.operator, winner.label),
            f"{decision.operator} was tuned to {winner.label!r}, which is not in the cache and cannot be compiled, "
            f"so it runs with {decision.guess.label!r}. `jitcache warmup --tune` builds it again.",
        )
        return None
    return winner


class _Table:
    """One shape's buckets."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.loaded: dict[tuple[str, str], Variant | None] = {}
        self._buckets = {tuple(sorted(each.counts.items())): each for each in buckets}
        self._bounds = functools.cache(self._find_bounds)

    def bucket_for(self, counts: Mapping[str, int]) -> Bucket | None:
        """Narrow the buckets down by each count in turn: to the least that is no smaller, or else to the greatest."""
        fixed: tuple[tuple[str, int], ...] = ()
        for name, count in counts.items():
            if not (bounds := self._bounds(fixed, name)):
                return None
            bound = bounds[min(bisect.bisect_left(bounds, count), len(bounds) - 1)]
            if not bound / REACH <= count <= bound * REACH:
                return None
            fixed += ((name, bound),)
        return self._buckets.get(tuple(sorted(fixed)))

    def _find_bounds(self, fixed: tuple[tuple[str, int], ...], name: str) -> list[int]:
        matching = (each.counts for each in self._buckets.values() if set(fixed) <= each.counts.items())
        return sorted({counts[name] for counts in matching if name in counts})
