"""Tune a model's layers on one GPU, once for all ranks, and store each shape's winners."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from jitcache import counters, log, settings
from jitcache.aot.tune import cases
from jitcache.aot.tune.cases import Case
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

    def __init__(self, decision: Decision, device: Device) -> None:
        self._decision, self._problem = decision, winners.problem_of(decision, device)
        self._entry = winners.stored(self._problem)
        self._buckets = {_identity(each): each for each in (tunings.buckets_of(self._entry) if self._entry else ())}
        self._asked: dict[object, tuple[dict[str, int], dict[str, str]]] = {}
        self._timed: set[object] = set()

    def ask(self, decision: Decision, is_stale: bool) -> Bucket | None:
        """Note a bucket as wanted, and return it if it was timed among the same candidates, with the same guess."""
        identity, contest = _identity(decision), (decision.guess.label, winners.sources_digest(decision.eligible()))
        self._asked.setdefault(identity, (dict(decision.counts), {}))
        bucket = self._buckets.get(identity)
        if bucket and identity not in self._timed and (is_stale or (bucket.guess, bucket.contest) != contest):
            del self._buckets[identity]
        return self._buckets.get(identity)

    def add(self, decision: Decision, bucket: Bucket | None, rejected: dict[str, str]) -> None:
        self._timed.add(identity := _identity(decision))
        self._asked[identity] = dict(decision.counts), rejected
        if bucket:
            self._buckets[identity] = bucket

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
        results = []
        for workload in workloads:
            tables: dict[str, _Table] = {}
            for sizes in workload.calls:
                try:
                    _settle(
                        Case(bench, workload.operator, workload.dtype, sizes), tables, mode, workers, report_progress
                    )
                except torch.cuda.OutOfMemoryError:
                    log.warning(f"{device} has too little free memory to tune {workload.operator} at {sizes}.")
                bench.release()
                report_progress()
                advance()
            results += [table.finish() for table in tables.values()]
        for result in results:  # before the next rank looks, which may be on another node
            if result.entry and result.timed and (problem := store.persist(result.entry, "compiled")):
                raise JitCacheError(problem)
    return results


def _settle(
    case: Case, tables: dict[str, _Table], mode: Mode, workers: int | None, on_step: Callable[[], None]
) -> None:
    search = Search(case, workers, on_step)
    for decision in search.decisions:
        if decision.shape not in tables:
            tables[decision.shape] = _Table(decision, case.device)
        if bucket := tables[decision.shape].ask(decision, is_stale=mode == "all"):
            search.keep(decision, bucket)
        elif mode != "none":
            tables[decision.shape].add(decision, *search.settle(decision))


def _identity(bucket: Bucket | Decision) -> object:
    return tuple(sorted(bucket.counts.items()))
