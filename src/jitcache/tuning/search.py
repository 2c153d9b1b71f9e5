"""Settle one problem: take a stored result that still holds, or else time every candidate.

Which kernels a candidate launches is known only once it has run. So a stored winner is run first, and its result
holds if it launched what it did when it was timed.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jitcache import counters, log, settings
from jitcache.artifacts import stores
from jitcache.artifacts.tunings import Problem, Tuning
from jitcache.cache.key import TUNING, Key, digest
from jitcache.cache.store import Hit
from jitcache.errors import CompileError, JitCacheError, LaunchError, NotWarmedError, UnsupportedDeviceError
from jitcache.progress import progress
from jitcache.runtime import streams, watching
from jitcache.runtime.devices import Device
from jitcache.runtime.launch_errors import is_fault
from jitcache.tuning import spelling
from jitcache.tuning.snapshot import Snapshot
from jitcache.tuning.timing import Timer
from jitcache.wording import indented, plural


class Outcome(NamedTuple):
    winner: int
    result: Any  # of the one call whose effects remain
    is_final: bool  # later calls need not ask again


class _Trial(NamedTuple):
    result: Any
    launches: list[watching.Launched]
    kernels: str | None  # a digest; None if the candidate was passed over


class Search:
    def __init__(
        self, problem: Problem, run: Callable[[int], Any], restored: Mapping[str, object], device: Device, stream: int
    ) -> None:
        self._problem, self._run, self._device, self._stream = problem, run, device, stream
        self._subject = f"{problem.name} at {problem.key} on {device}"
        self._store = stores.current()
        self._is_capturing = streams.is_capturing(device.driver, stream)
        self._snapshot = Snapshot({} if self._is_capturing else restored, device, stream)
        self._seen: dict[int, str | None] = {}  # what each candidate that has been run launched
        self._errors: dict[int, JitCacheError] = {}

    def settle(self) -> Outcome:
        if outcome := self._from_cache():
            return outcome
        on_miss = settings.current().on_miss
        if self._is_capturing or on_miss == "error":
            return self._untuned()
        if on_miss == "warn":
            log.warning(f"{self._subject} has no tuning result, so it is tuned now.")
        # Each candidate may need a compile, and a rank that gave up waiting might not agree with the others.
        timeout = settings.current().lock_timeout * len(self._problem.candidates)
        lock = Key(self._problem.request, "0" * 64, TUNING)
        while True:
            with self._store.single_flight(lock, f"tune {self._subject}", timeout, lambda: bool(self._stored())):
                if not self._stored():
                    winner = self._tune()
                    break
            if outcome := self._from_cache():
                return outcome
        return self._accept(winner, self._try(winner), is_final=True)

    def _stored(self) -> list[Hit]:
        """The results that nothing seen so far contradicts, the newest first."""
        hits = [
            hit
            for hit in self._store.find_all(self._problem.request, TUNING)
            if all(Tuning.of(hit.entry).kernels[index] in (kernels, None) for index, kernels in self._seen.items())
            and self._seen.get(Tuning.of(hit.entry).winner, "not run") is not None
        ]
        return sorted(hits, key=lambda hit: -Tuning.of(hit.entry).created)

    def _from_cache(self) -> Outcome | None:
        while hits := self._stored():
            tuning = Tuning.of(hits[0].entry)
            trial = self._try(tuning.winner)
            if trial.kernels == tuning.kernels[tuning.winner]:
                self._store.use(hits[0])
                return self._accept(tuning.winner, trial, is_final=True)
            if self._is_capturing and trial.kernels:  # it is in the graph now
                return self._accept(tuning.winner, trial, is_final=False)
            self._undo(trial)
        return None

    def _untuned(self) -> Outcome:
        for index, label in enumerate(self._problem.candidates):
            trial = self._try(index)
            if trial.kernels:
                why = "a CUDA graph is being captured" if self._is_capturing else "this process is frozen"
                message = f"{self._subject} has no tuning result, and {why}, so it runs with {label}."
                log.warn_once(("untuned", self._problem.name, why), message)
                return self._accept(index, trial, is_final=not self._is_capturing)
            self._undo(trial)
        raise self._all_failed()

    def _tune(self) -> int:
        candidates, timer, started = self._problem.candidates, Timer(self._device), time.monotonic()
        times: list[float | None] = []
        try:
            with progress(f"tuning {self._problem.name}", len(candidates)) as advance:
                for index in range(len(candidates)):
                    times.append(self._time(index, timer))
                    advance()
        except BaseException:
            with contextlib.suppress(Exception):  # after a fault, nothing works on the device
                self._snapshot.restore()
            raise
        timed = [(milliseconds, index) for index, milliseconds in enumerate(times) if milliseconds is not None]
        if not timed:
            raise self._all_failed()
        _, winner = min(timed)
        kernels = [self._seen[index] for index in range(len(candidates))]
        self._store.publish(Tuning(self._problem, kernels, times, winner, time.time()).to_entry())
        counters.add("tunings")
        log.info(
            f"tuned {self._subject} in {time.monotonic() - started:.1f} s: "
            f"{candidates[winner]} is the fastest of {plural(len(timed), 'candidate')}"
        )
        return winner

    def _time(self, index: int, timer: Timer) -> float | None:
        trial = self._try(index)  # this compiles and loads
        self._undo(trial)
        if not trial.kernels:
            return None
        stream = trial.launches[-1].stream if trial.launches else self._stream
        work, reset = functools.partial(self._run, index), functools.partial(self._undo, trial)
        with watching.into(None):
            work()  # so that the C launcher knows it
            reset()
            return timer.measure(work, reset, stream)

    def _try(self, index: int) -> _Trial:
        launches: list[watching.Launched] = []
        try:
            with watching.into(launches):
                result = self._run(index)
        except (CompileError, UnsupportedDeviceError, NotWarmedError, LaunchError) as error:
            if is_fault(error) or (self._is_capturing and launches):
                error.add_note(f"That was {self._problem.name} with {self._problem.candidates[index]}.")
                raise
            log.info(f"passed over {self._problem.name} with {self._problem.candidates[index]}: {error.args[0]}")
            self._seen[index], self._errors[index] = None, error
            return _Trial(None, launches, None)
        identities = {spelling.identify(kernel) for kernel in {each.kernel for each in launches}}
        self._seen[index] = kernels = digest(("kernel", each) for each in sorted(identities))
        return _Trial(result, launches, kernels)

    def _undo(self, trial: _Trial) -> None:
        self._snapshot.restore({each.stream for each in trial.launches})

    def _accept(self, index: int, trial: _Trial, is_final: bool) -> Outcome:
        if not trial.kernels:
            raise self._errors[index]
        if (outer := watching.current()) is not None:  # a tuned function that calls this one
            outer += trial.launches
        return Outcome(index, trial.result, is_final)

    def _all_failed(self) -> JitCacheError:
        first, labels = self._errors[0], self._problem.candidates
        return type(first)(
            f"none of the {plural(len(labels), 'candidate')} of {self._subject} can run. With {labels[0]}:\n"
            f"{indented(first.args[0])}\n  JITCACHE_LOG=info shows why each was passed over."
        )
