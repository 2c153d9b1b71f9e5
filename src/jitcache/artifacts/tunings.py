"""A tuning result, and how it is laid out in a cache entry."""

from typing import Any, NamedTuple

from jitcache.cache.entry import TUNING, DamagedError, Entry, Key, digest
from jitcache.compiler.target import Target

_KEY_VERSION = 1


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
