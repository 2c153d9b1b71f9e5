"""A tuning result, and how it is laid out in a cache entry."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jitcache.cache.entry import TUNING, DamagedError, Entry, Key, digest
from jitcache.compiler.target import Target

COPY = "copy"  # among a bucket's baselines
WRONG, FAILING = "wrong", "failing to run"  # how the reasons for a rejection start that mean a bug

_KEY_VERSION = 1
_MOST_SPLIT_FACTOR = 64


class Problem(NamedTuple):
    """What is tuned. It is all known before the function is called, and makes the key's request."""

    name: str  # the function's
    definition: str  # a digest of its source
    candidates: list[str]  # each as its keyword arguments
    key: str  # the caller's
    gpu: str
    target: str

    @property
    def request(self) -> str:
        fields = [(name, value) for name, value in self._asdict().items() if name != "candidates"]
        candidates = [("candidate", each) for each in self.candidates]
        return digest([("tuning", str(_KEY_VERSION)), *fields, *candidates])


class Tuning(NamedTuple):
    problem: Problem
    kernels: list[str | None]  # for each candidate, a digest of what it launched; None if it was passed over
    milliseconds: list[float | None]
    winner: int
    created: float  # in seconds since 1970

    @classmethod
    def of(cls, entry: Entry) -> "Tuning":
        problem = Problem(*(entry.metadata[name] for name in Problem._fields))
        return cls(problem, *(entry.metadata[name] for name in cls._fields[1:]))

    @property
    def key(self) -> Key:
        """The kernels take the toolchain's place, so that results for two versions of a kernel can share a cache."""
        return Key(self.problem.request, digest(("kernels", each or "") for each in self.kernels), TUNING)

    def to_entry(self) -> Entry:
        fields = self._asdict()
        return Entry(self.key, fields.pop("problem")._asdict() | fields, ())


class Bucket(NamedTuple):
    """What `warmup --tune` found for one kernel of a built-in operator, at one shape and one number of tokens."""

    counts: dict[str, int]  # at which it was timed; it also stands for somewhat smaller ones
    guess: str  # the label of the variant that an untuned plan selects
    winner: str  # a label too
    split_factor: float
    splits: int  # what that factor came to
    kernels: str  # a digest of those two variants' sources
    contest: str  # a digest of the sources of all that were eligible
    guess_microseconds: float | None  # of the whole operator; None if the guess was rejected
    winner_microseconds: float
    microseconds: dict[str, float]  # of each candidate that was right
    rejected: dict[str, str]  # why each of the others was
    baselines: dict[str, float]  # the microseconds of a copy, and of torch's ways

    @property
    def is_sound(self) -> bool:
        times = [self.winner_microseconds, *self.microseconds.values(), *self.baselines.values()]
        texts = [self.guess, self.winner, self.kernels, self.contest, *self.rejected.values()]
        return (
            all(type(each) is int and each > 0 for each in (self.splits, *self.counts.values()))
            and all(type(each) is str for each in texts)
            and all(type(each) is float and 0 <= each < 1e30 for each in (*times, self.guess_microseconds or 0.0))
            and 0 <= self.split_factor <= _MOST_SPLIT_FACTOR
        )


def describe_candidate(label: str, splits: int) -> str:
    return f"{label}, {splits} splits" if splits > 1 else label


def faulty(rejected: Mapping[str, str]) -> dict[str, str]:
    """Those of a bucket's rejections that mean a bug, by the label of the variant."""
    found = {name: why for name, why in rejected.items() if why.startswith((WRONG, FAILING))}
    return {re.sub(r", \d+ splits$", "", name): why for name, why in found.items()}


def plan_problem(operator: str, shape: str, gpu: str, sm: int, multiprocessors: int) -> Problem:
    """A built-in operator at one shape. The SMs are counted because a part of a GPU may bear the name of the whole."""
    return Problem(operator, f"plans on {multiprocessors} SMs", ["guesses", "winners"], shape, gpu, f"sm_{sm}")


def plan_entry(problem: Problem, settings: dict[str, Any], buckets: list[Bucket], created: float) -> Entry:
    """All of a shape's buckets in one entry, so that a plan looks once. Its usual fields hold their totals."""
    rows = [each._asdict() for each in buckets]
    kernels: list[str | None] = [
        digest(("guess", each.guess) for each in buckets),
        digest([("buckets", json.dumps(rows, sort_keys=True))]),
    ]
    totals: list[float | None] = [
        sum(each.guess_microseconds or each.winner_microseconds for each in buckets) / 1000,
        sum(each.winner_microseconds for each in buckets) / 1000,
    ]
    entry = Tuning(problem, kernels, totals, 1, created).to_entry()
    return entry._replace(metadata=entry.metadata | {"settings": settings, "buckets": rows})


def buckets_of(entry: Entry) -> list[Bucket]:
    """The buckets of a built-in operator's result. That of a tuned function has none."""
    rows = entry.metadata.get("buckets", [])
    return [Bucket(*(row[name] for name in Bucket._fields)) for row in rows]


def validate(entry: Entry) -> None:
    try:
        tuning = Tuning.of(entry)
        Target.parse(tuning.problem.target)
        whole = (
            tuning.key == entry.key
            and len(tuning.problem.candidates) == len(tuning.kernels) == len(tuning.milliseconds)
            and all(each is None or type(each) is float for each in tuning.milliseconds)
            and (type(tuning.winner), type(tuning.created)) == (int, float)
            and tuning.winner >= 0
            and tuning.kernels[tuning.winner]
            and all(each.is_sound for each in buckets_of(entry))
            and type(entry.metadata.get("settings", {})) is dict
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        whole = False
    if not whole:
        raise DamagedError("its metadata does not describe a tuning result")


def describe(entry: Entry) -> dict[str, Any]:
    problem, _, milliseconds, winner, _ = Tuning.of(entry)
    return {
        "name": problem.name,
        "entry": f"{problem.name}({problem.candidates[winner]}) at {problem.key}",
        "target": problem.target,
        "gpu": problem.gpu,
        "milliseconds": dict(zip(problem.candidates, milliseconds, strict=True)),
    }
