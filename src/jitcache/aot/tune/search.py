"""Find the fastest right variant, and number of splits, for each decision of one call's plan."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache import log
from jitcache.aot import warmup
from jitcache.aot.tune.cases import Case, Measure, Tensor
from jitcache.artifacts.tunings import FAILING, WRONG, Bucket, describe_candidate
from jitcache.errors import CompileError, JitCacheError, LaunchError, NotWarmedError, UnsupportedDeviceError
from jitcache.ops.framework import winners
from jitcache.ops.framework.plan import Choice, Decision
from jitcache.ops.framework.variants import Variant
from jitcache.runtime import launcher
from jitcache.runtime.devices import Device
from jitcache.runtime.kernel import Kernel
from jitcache.runtime.launch_errors import is_fault
from jitcache.tuning.timer import interleaved

_SPLIT_FACTORS = 0.5, 2.0, 0.25, 4.0, 0.0  # of two that come to the same splits, the earlier is taken
_MOST_RESPLIT = 3  # of the fastest variants, so many are tried with other splits
_IN_THE_RUNNING = 1.5  # what takes longer than this many times the best is not timed again
_LEAST_GAIN, _LEAST_MICROSECONDS = 0.03, 0.5  # a guess is kept unless it loses by both, since less may be noise
_BUDGET_MICROSECONDS = 100_000  # for the rounds that decide
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 21

_REFUSALS = CompileError, LaunchError, UnsupportedDeviceError


class _Candidate(Choice):
    """A choice that remembers what the plan made of it."""

    room = 1, 1  # the plan's guess at its splits, and the most that it allows
    launches = 0  # of the whole plan

    def splits(self, guess: int, most: int) -> int:
        self.room = guess, most
        return super().splits(guess, most)

    @property
    def parts(self) -> int:
        return self.splits(*self.room)

    def resplit(self) -> list["_Candidate"]:
        """The same variant at each other number of splits that a factor gives."""
        by_parts = {self.parts: self}
        for factor in _SPLIT_FACTORS:
            other = _Candidate(self.variant, factor)
            by_parts.setdefault(other.splits(*self.room), other)
        return list(by_parts.values())[1:]

    def __str__(self) -> str:
        return describe_candidate(self.variant.label, self.parts)


class _Entrant(NamedTuple):
    """Something that is ready to be timed, with its first two times."""

    measure: Measure
    first: tuple[float, float]

    @classmethod
    def of(cls, measure: Measure) -> "_Entrant":
        return cls(measure, (measure(), measure()))

    @property
    def time(self) -> float:
        return min(self.first)


class Search:
    """Settles a call's decisions in turn. Each candidate is timed as part of the whole operator."""

    def __init__(self, case: Case, workers: int | None, on_step: Callable[[], None]) -> None:
        """Run the call untuned, to learn its `decisions`."""
        self._case, self._device, self._workers, self._on_step = case, case.device, workers, on_step
        self._settled: dict[str, Choice] = {}  # by shape
        found: dict[str, Decision] = {}

        def note(decision: Decision) -> None:
            found.setdefault(decision.shape, decision)

        with _counting_launches() as launched:
            try:
                with winners.overridden(note):
                    case.call()
            except (*_REFUSALS, NotWarmedError) as error:
                if not found:
                    raise
                _raise_if_fatal(error, self._device, f"{case.name}, untuned")
        self.decisions = list(found.values())
        self._most_launches = len(launched) or math.inf  # so that a tuned call never takes more of the host's time

    def settle(self, decision: Decision, barred: Mapping[str, str]) -> tuple[Bucket | None, dict[str, str]]:
        """The result, unless no candidate was right, and the reason for each rejection.

        `barred` has such a reason for each variant that must not be tried.
        """
        eligible = decision.eligible()
        entrants: dict[_Candidate, _Entrant] = {}
        distinct = list({each.kernel: each for each in (*eligible, decision.guess)}.values())  # labels may share one
        rejected = self._compile(distinct) | {
            each.label: barred[each.label] for each in distinct if each.label in barred
        }

        def enter(candidate: _Candidate) -> None:
            if isinstance(outcome := self._try(decision, candidate), str):
                rejected[str(candidate)] = outcome
            else:
                entrants[candidate] = outcome
            self._on_step()

        guess = _Candidate(decision.guess)
        for variant in distinct:
            if variant.label not in rejected:
                enter(guess if variant == decision.guess else _Candidate(variant))
        for candidate in _in_the_running(entrants)[:_MOST_RESPLIT]:
            for other in candidate.resplit():
                enter(other)
        if not (allowed := {each: it for each, it in entrants.items() if each.launches <= self._most_launches}):
            return None, rejected

        baselines = {name: _Entrant.of(measure) for name, measure in self._baselines.items()}
        finalists = {each: entrants[each] for each in (*_in_the_running(allowed), guess) if each in entrants}
        final = _final_times([*finalists.items(), *baselines.items()])
        winner = min(_in_the_running(allowed), key=final.__getitem__)
        if guess in allowed and final[guess] - final[winner] < max(_LEAST_GAIN * final[guess], _LEAST_MICROSECONDS):
            winner = guess
        self._settled[decision.shape] = winner
        bucket = Bucket(
            counts={name: int(count) for name, count in decision.counts.items()},
            guess=decision.guess.label,
            winner=winner.variant.label,
            split_factor=winner.split_factor,
            splits=winner.parts,
            kernels=winners.sources_digest([decision.guess, winner.variant]),
            contest=winners.sources_digest(eligible),
            guess_microseconds=final.get(guess),
            winner_microseconds=final[winner],
            microseconds={str(each): final.get(each, _rounded(entrant.time)) for each, entrant in entrants.items()},
            rejected=rejected,
            baselines={name: final[name] for name in baselines if final[name]},  # the emulator does not time torch
        )
        return bucket, rejected

    @functools.cached_property
    def _baselines(self) -> dict[str, Measure]:
        return self._case.baselines()

    def keep(self, decision: Decision, bucket: Bucket) -> None:
        """Take a stored winner as settled, so that later decisions are timed beside what will run."""
        if winner := winners.winner_among(decision.candidates, bucket):
            self._settled[decision.shape] = Choice(winner, bucket.split_factor)

    def _compile(self, variants: Sequence[Variant]) -> dict[str, str]:
        """Compile in parallel, and never while something is timed. Returns the reason for each label that failed."""
        labels = {warmup.Job(each.kernel, self._device.destination): each.label for each in variants}
        failed = {}
        for job, result in warmup.run(list(labels), warmup.Job.fetch, self._workers):
            if isinstance(result, _REFUSALS):
                log.info(f"passed over {job}: {result.args[0]}")
                failed[labels[job]] = "does not compile"
            elif isinstance(result, JitCacheError):
                raise result
            self._on_step()
        return failed

    def _try(self, decision: Decision, candidate: _Candidate) -> _Entrant | str:
        """Check a candidate, both when it is called and when it is replayed. A reason holds no text of an error's."""
        choices = {**self._settled, decision.shape: candidate}

        def decide(asked: Decision) -> Choice | None:
            """Later kernels with the same guess change along with this one, since they may share work for its tile."""
            if asked.shape in choices:
                return choices[asked.shape]
            alike = (each for each in asked.eligible() if each.label == candidate.variant.label)
            return next(map(Choice, alike), None) if asked.guess.label == decision.guess.label else None

        def call() -> Sequence[Tensor]:
            with winners.overridden(decide):
                return self._case.call()

        try:
            with _counting_launches() as launched:
                fault = self._case.fault_of(call)
            candidate.launches = len(launched)
            if fault:
                return f"{WRONG}, with {fault}"
            measure, latest_fault = self._case.measure(call)
            entrant = _Entrant.of(measure)
            return f"{WRONG} when replayed, with {fault}" if (fault := latest_fault()) else entrant
        except (*_REFUSALS, RuntimeError) as error:  # torch may be the first to hear of a fault
            _raise_if_fatal(error, self._device, f"{self._case.name}, with {candidate}")
            if not isinstance(error, _REFUSALS):
                raise
            log.info(f"passed over {self._case.name} with {candidate}: {error.args[0]}")
            return FAILING if is_fault(error) else "does not fit this GPU"


@contextlib.contextmanager
def _counting_launches() -> Iterator[list[Kernel]]:
    launched: list[Kernel] = []
    with launcher.hooked(lambda event: launched.extend(event.kernels)):
        yield launched


def _raise_if_fatal(error: Exception, device: Device, subject: str) -> None:
    """After a kernel's fault, nothing more works on that GPU in this process."""
    if device.driver.functions["cuCtxSynchronize"]():
        raise LaunchError(f"tuning stopped at a fault in {subject}. Please report it.\n  {error.args[0]}") from None


def _in_the_running(entrants: Mapping[_Candidate, _Entrant]) -> list[_Candidate]:
    """Those that may yet win, the fastest first."""
    ranked = sorted(entrants, key=lambda each: entrants[each].time)
    return [each for each in ranked if entrants[each].time <= _IN_THE_RUNNING * entrants[ranked[0]].time]


def _final_times(entrants: Sequence[tuple[object, _Entrant]]) -> dict[object, float]:
    if all(len(set(each.first)) == 1 for _, each in entrants):  # more runs would say the same
        return {name: _rounded(each.time) for name, each in entrants}
    rounds = int(_BUDGET_MICROSECONDS / max(sum(each.time for _, each in entrants), 1))
    times = interleaved({name: each.measure for name, each in entrants}, min(max(rounds, _LEAST_ROUNDS), _MOST_ROUNDS))
    return {name: _rounded(each) for name, each in times.items()}


def _rounded(microseconds: float) -> float:
    return round(microseconds, 2)
