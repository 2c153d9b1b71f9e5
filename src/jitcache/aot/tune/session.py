"""Tune a model's layers on one GPU, once for all ranks, and store each shape's winners."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from jitcache import counters, log, settings
from jitcache.aot.tune import cases
from jitcache.aot.tune.cases import Bench, Case
from jitcache.aot.tune.search import Search
from jitcache.aot.tune.workloads import Mode, Workload
from jitcache.artifacts import stores, tunings
from jitcache.artifacts.tunings import Bucket
from jitcache.cache.entry import ANY_TOOLCHAIN, TUNING, Entry, Key, digest
from jitcache.errors import JitCacheError
from jitcache.log import progress
from jitcache.ops.framework import winners
from jitcache.ops.framework.plan import Decision
from jitcache.runtime.devices import Device


class Result(NamedTuple):
    """What is known of one operator at one shape."""

    decision: Decision
    entry: Entry | None  # as it is stored; None if it has no bucket
    buckets: list[Bucket]  # those that were asked for
    timed: int  # how many of them in this run
    gaps: list[tuple[dict[str, int], dict[str, str]]]  # the counts that have none, with each candidate's rejection


class _Table:
    """One shape's buckets, from those that are stored to those that will be."""

    def __init__(self, decision: Decision, device: Device, is_stale: bool) -> None:
        self.faulty: dict[str, str] = {}  # why each variant that has shown a bug in any bucket was rejected
        self._decision, self._problem, self._is_stale = decision, winners.problem_of(decision, device), is_stale
        self._entry = winners.stored(self._problem)
        self._buckets = {_identity(each): each for each in (tunings.buckets_of(self._entry) if self._entry else ())}
        self._asked: dict[object, tuple[dict[str, int], dict[str, str]]] = {}
        self._timed: set[object] = set()

    def ask(self, decision: Decision) -> Bucket | None:
        """Note a bucket as wanted, and return it if it was timed among the same candidates, with the same guess."""
        identity, contest = _identity(decision), (decision.guess.label, winners.sources_digest(decision.eligible()))
        self._asked.setdefault(identity, (dict(decision.counts), {}))
        if not (bucket := self._buckets.get(identity)):
            return None
        if identity not in self._timed and (self._is_stale or (bucket.guess, bucket.contest) != contest):
            del self._buckets[identity]
            return None
        self.faulty |= tunings.faulty(bucket.rejected)
        return bucket

    def add(self, decision: Decision, bucket: Bucket | None, rejected: dict[str, str]) -> None:
        self._timed.add(identity := _identity(decision))
        self._asked[identity] = dict(decision.counts), rejected
        self.faulty |= tunings.faulty(rejected)
        if bucket:
            self._buckets[identity] = bucket

    def drop_faulty_winners(self) -> int:
        """A bucket stands for counts that were never checked, so a variant that is wrong at any may win at none."""
        dropped = [identity for identity, bucket in self._buckets.items() if bucket.winner in self.faulty]
        for identity in dropped:
            del self._buckets[identity]
        return len(dropped)

    def finish(self) -> Result:
        if self._timed and (self._buckets or self._entry):
            # Another node's clock may be ahead, and the newest result is the one that is followed.
            created = max(time.time(), tunings.Tuning.of(self._entry).created + 1 if self._entry else 0)
            entry = tunings.plan_entry(self._problem, dict(self._decision.settings), [*self._buckets.values()], created)
            self._entry = stores.current().publish(entry)
            counters.add("tunings")
        buckets = [self._buckets[each] for each in self._asked if each in self._buckets]
        gaps = [gap for identity, gap in self._asked.items() if identity not in self._buckets]
        return Result(self._decision, self._entry, buckets, len(self._timed), gaps)


def run(workloads: Sequence[Workload], device: Device, mode: Mode, workers: int | None = None) -> list[Result]:
    """Hold one lock for the model of GPU throughout, since even a rank that only checks would disturb the timings."""
    store, timeout = stores.current(), settings.current().lock_timeout
    lock = Key(digest([("tuning", "plans"), ("gpu", device.name)]), ANY_TOOLCHAIN, TUNING)
    with (
        store.single_flight(lock, f"tune on its {device.name}", timeout, lambda: False) as report_progress,
        progress(f"tuning {device.name}", sum(len(each.calls) for each in workloads)) as advance,
        cases.opened(device) as bench,
        torch.inference_mode(),
    ):
        session = _Session(bench, mode, workers, report_progress)
        results = [result for workload in workloads for result in session.tune(workload, advance)]
        for result in results:  # before the next rank looks, which may be on another node
            if result.entry and result.timed and (problem := store.persist(result.entry, "compiled")):
                raise JitCacheError(problem)
    return results


class _Session(NamedTuple):
    bench: Bench
    mode: Mode
    workers: int | None
    on_step: Callable[[], None]

    def tune(self, workload: Workload, on_bucket: Callable[[], None]) -> list[Result]:
        tables: dict[str, _Table] = {}
        for sizes in workload.calls:
            self._visit(workload, sizes, tables)
            on_bucket()
        while sum(table.drop_faulty_winners() for table in tables.values()):
            for sizes in workload.calls:
                self._visit(workload, sizes, tables)
        return [table.finish() for table in tables.values()]

    def _visit(self, workload: Workload, sizes: Sequence[object], tables: dict[str, _Table]) -> None:
        """Settle those of one call's decisions that have no bucket yet."""
        device = self.bench.device
        try:
            search = Search(Case(self.bench, workload.operator, workload.dtype, sizes), self.workers, self.on_step)
            for decision in search.decisions:
                if not (table := tables.get(decision.shape)):
                    table = tables[decision.shape] = _Table(decision, device, is_stale=self.mode == "all")
                if bucket := table.ask(decision):
                    search.keep(decision, bucket)
                elif self.mode != "none":
                    table.add(decision, *search.settle(decision, table.faulty))
        except torch.cuda.OutOfMemoryError:
            log.warning(f"{device} has too little free memory to tune {workload.operator} at {sizes}.")
        self.bench.release()
        self.on_step()


def _identity(bucket: Bucket | Decision) -> object:
    return tuple(sorted(bucket.counts.items()))
