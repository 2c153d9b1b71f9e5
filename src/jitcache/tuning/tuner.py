"""Settle one problem: take a stored result that still holds, or else time every candidate.

Which kernels a candidate launches is known only once it has run. So a stored winner is run first, and its result
holds if it launched what it did when it was timed.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jitcache import counters, log, settings
from jitcache.artifacts import keys, stores
from jitcache.artifacts.tunings import Problem, Tuning
from jitcache.cache.entry import ANY_TOOLCHAIN, TUNING, Key, digest
from jitcache.cache.store import Hit
from jitcache.compiler.target import Target
from jitcache.errors import CompileError, JitCacheError, LaunchError, NotWarmedError, UnsupportedDeviceError
from jitcache.log import progress
from jitcache.runtime import arrays, launcher, streams
from jitcache.runtime.devices import Device
from jitcache.runtime.kernel import Kernel
from jitcache.runtime.launch_errors import is_fault
from jitcache.tuning.snapshot import Snapshot
from jitcache.tuning.timer import Timer
from jitcache.wording import indented, plural

_ANY_TARGET = Target(0)


class Outcome(NamedTuple):
    winner: int
    result: Any  # of the one call whose effects remain
    is_final: bool  # later calls need not ask again
    is_empty: bool  # the call had no work to do, and so says nothing of the candidates
    is_untuned: bool = False  # there was no result, and none could be made


class _Trial(NamedTuple):
    result: Any
    launches: list[launcher.LaunchEvent]
    kernels: str | None  # a digest; None if the candidate was passed over

    @property
    def has_launched(self) -> bool:
        return any(each.kernels for each in self.launches)


class Tuner:
    """Finds the winner for one call of a tuned function that has none yet. Close it afterwards."""

    def __init__(
        self, problem: Problem, run: Callable[[int], Any], arguments: Sequence[object], device: Device, stream: int
    ) -> None:
        self._problem, self._run, self._device, self._stream = problem, run, device, stream
        self._subject = f"{problem.name} at {problem.key} on {device}"
        self._store = stores.current()
        self._is_capturing = streams.is_capturing(device.driver, stream)
        self._has_zero = any(map(is_zero, arguments))
        self._snapshot = Snapshot([] if self._is_capturing else arguments, device.host)
        self._outer = launcher.current_hook()  # a tuned function that calls this one
        self._seen: dict[int, str | None] = {}  # what each candidate that has been run launched
        self._errors: dict[int, tuple[type[JitCacheError], str]] = {}  # a traceback would keep arrays alive

    def close(self) -> None:
        self._snapshot.close()

    def settle(self) -> Outcome:
        if outcome := self._from_cache():
            return outcome
        on_miss = settings.current().on_miss
        if self._is_capturing or on_miss == "error":
            return self._untuned()
        if on_miss == "warn":
            counters.add("frozen_misses")
            log.warning(f"{self._subject} has no tuning result, so it is tuned now.")
        lock, timeout = Key(self._problem.request, ANY_TOOLCHAIN, TUNING), settings.current().lock_timeout
        task = f"tune {self._subject}"
        while True:
            with self._store.single_flight(lock, task, timeout, lambda: bool(self._stored())) as report_progress:
                if not self._stored():
                    winner, is_final = self._tune(report_progress)
                    break
            if outcome := self._from_cache():
                return outcome
        return self._accept(winner, self._try(winner), is_final)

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
            winner, timed = tuning.winner, tuning.kernels[tuning.winner]
            trial = self._try(winner)
            if trial.kernels != timed:
                if self._is_empty(trial) or (self._is_capturing and trial.kernels):  # the latter is in the graph now
                    return self._accept(winner, trial, is_final=False)
                if self._undo(winner, trial).kernels != timed:
                    continue
                trial = self._try(winner)
            self._store.use(hits[0])
            stores.record(hits[0].entry)
            return self._accept(winner, trial, is_final=True)
        return None

    def _untuned(self) -> Outcome:
        for index, label in enumerate(self._problem.candidates):
            trial = self._try(index)
            if self._is_empty(trial):
                return self._accept(index, trial, is_final=False)
            if trial.kernels:
                why = "a CUDA graph is being captured" if self._is_capturing else "this process is frozen"
                message = f"{self._subject} has no tuning result, and {why}, so it runs with {label}."
                log.warn_once(("untuned", self._problem.name, why), message)
                return self._accept(index, trial, is_final=not self._is_capturing)._replace(is_untuned=True)
            self._undo(index, trial)
        raise self._all_failed()

    def _tune(self, report_progress: Callable[[], None]) -> tuple[int, bool]:
        """Return the candidate to run, and whether it has won. Nothing wins a call that has no work."""
        candidates, started = self._problem.candidates, time.monotonic()
        trials: list[_Trial] = []
        times: list[float | None] = []
        try:
            with (
                contextlib.closing(Timer(self._device)) as timer,
                progress(f"tuning {self._problem.name}", len(candidates)) as advance,
            ):
                for index in range(len(candidates)):
                    trials.append(self._undo(index, self._try(index, may_count=False))._replace(result=None))
                    times.append(self._time(index, trials[-1], timer))
                    report_progress()
                    advance()
        except BaseException:
            with contextlib.suppress(Exception):  # after a fault, nothing works on the device
                self._snapshot.restore()
            raise
        empty = [index for index, trial in enumerate(trials) if self._is_empty(trial)]
        if empty and not any(trial.kernels and trial.has_launched for trial in trials):
            return empty[0], False
        timed = [(milliseconds, index) for index, milliseconds in enumerate(times) if milliseconds is not None]
        if not timed:
            raise self._all_failed()
        _, winner = min(timed)
        kernels = [self._seen[index] for index in range(len(candidates))]
        stores.record(self._store.publish(Tuning(self._problem, kernels, times, winner, time.time()).to_entry()))
        counters.add("tunings")
        log.info(
            f"tuned {self._subject} in {time.monotonic() - started:.1f} s: "
            f"{candidates[winner]} is the fastest of {plural(len(timed), 'candidate')}"
        )
        return winner, True

    def _time(self, index: int, trial: _Trial, timer: Timer) -> float | None:
        if not trial.kernels or (trial.launches and not trial.has_launched):  # empty grids would always win
            return None
        stream = trial.launches[-1].stream if trial.launches else self._stream
        work = functools.partial(self._run, index)
        with launcher.hooked(None):
            work()  # so that the C launcher knows it
            self._snapshot.restore()
            return timer.shortest(work, self._snapshot.restore, stream)

    def _try(self, index: int, may_count: bool = True) -> _Trial:
        """A candidate's first run. An enclosing tuned function hears only of a run whose effects may remain."""
        self._snapshot.forget_launches()
        return self._run_hooked(index, self._outer if may_count else None)

    def _undo(self, index: int, first: _Trial) -> _Trial:
        """Take back a first run's effects, and return a second run, which no longer sets anything up."""
        self._snapshot.restore()
        if not first.has_launched and not first.kernels:
            return first
        second = self._run_hooked(index, None)
        self._snapshot.restore()
        return second

    def _run_hooked(self, index: int, outer: launcher.Hook | None) -> _Trial:
        launches: list[launcher.LaunchEvent] = []
        identities: set[str] = set()
        identify = functools.cache(kernel_digest)

        def note(launch: launcher.LaunchEvent) -> None:
            if outer:
                outer(launch)
            identities.update(kernels := tuple(map(identify, launch.kernels)))
            if not self._is_capturing:
                self._snapshot.before_launch(launch, kernels)
            launches.append(launch._replace(written=[]))

        try:
            with launcher.hooked(note):
                result = self._run(index)
        except (CompileError, UnsupportedDeviceError, NotWarmedError, LaunchError) as error:
            if is_fault(error) or (self._is_capturing and launches):
                error.add_note(f"That was {self._problem.name} with {self._problem.candidates[index]}.")
                raise
            log.info(f"passed over {self._problem.name} with {self._problem.candidates[index]}: {error.args[0]}")
            self._seen[index], self._errors[index] = None, (type(error), error.args[0])
            return _Trial(None, launches, None)
        self._seen[index] = kernels = digest(("kernel", each) for each in sorted(identities))
        return _Trial(result, launches, kernels)

    def _is_empty(self, trial: _Trial) -> bool:
        """Whether it launched nothing for lack of work. A candidate may also just use another library's kernels."""
        return bool(trial.kernels and not trial.has_launched and (trial.launches or self._has_zero))

    def _accept(self, index: int, trial: _Trial, is_final: bool) -> Outcome:
        if not trial.kernels:
            kind, message = self._errors[index]
            raise kind(message)
        return Outcome(index, trial.result, is_final, is_empty=not is_final and self._is_empty(trial))

    def _all_failed(self) -> JitCacheError:
        (kind, message), labels = self._errors[0], self._problem.candidates
        return kind(
            f"none of the {plural(len(labels), 'candidate')} of {self._subject} can run. With {labels[0]}:\n"
            f"{indented(message)}\n  JITCACHE_LOG=info shows why each was passed over."
        )


def is_zero(argument: Any) -> bool:
    """Whether it is an array with no elements, or a count of none."""
    return (
        0 in getattr(argument, "shape", ()) if arrays.library_of(argument) else type(argument) is int and not argument
    )


def kernel_digest(kernel: Kernel) -> str:
    """A digest of its source, entry and options."""
    return digest([("request", keys.request(kernel.source, _ANY_TARGET)), ("member", kernel.member or "")])
