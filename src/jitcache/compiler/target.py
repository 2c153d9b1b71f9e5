"""What code is built for: the one target type, how people type it, and where its code runs."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jitcache.errors import ArgumentError

_TEGRA = (53, 62, 72, 87, 101, 110)
_FIRST_SM = {"": 50, "a": 90, "f": 100}
_LONGEST_NAME, _MOST_WORDS = 160, 14  # with room for a line of `nvidia-smi -L`
_SPELLING = re.compile(
    r"(?:(?:sm|compute|cc)[_ -]?)?([1-9][0-9]?)[._]?([0-9])([af]?)(?:\+ptx|-real|-virtual)?", re.IGNORECASE
)


class Target(NamedTuple):
    sm: int
    suffix: str = ""  # "a": this SM alone; "f": its family

    def __str__(self) -> str:
        return f"sm_{self.sm}{self.suffix}"

    @classmethod
    def parse(cls, typed: object) -> "Target":
        """Read `sm_90`, `90`, `9.0`, `SM90`, `9.0a`, `compute_90`, `(9, 0)`, `Hopper` or a GPU's name."""
        if isinstance(typed, Target):
            return typed
        text = ".".join(map(str, typed)) if isinstance(typed, tuple) else str(typed).strip()
        if match := _SPELLING.fullmatch(text):
            target = cls(int(match[1] + match[2]), match[3].lower())
            if target.sm < _FIRST_SM[target.suffix]:
                kind = f"{target.suffix!r} targets" if target.suffix else "targets"
                first = Target(_FIRST_SM[target.suffix], target.suffix)
                raise ArgumentError(f"{text!r} reads as {target}, but {kind} start at {first}.")
            return target
        from jitcache.compiler import gpus

        if len(sms := gpus.architecture(text)) > 1:
            raise ArgumentError(f"{text!r} is {' and '.join(str(cls(sm)) for sm in sms)}. Write one of them here.")
        if sm := sms[0] if sms else gpus.sm_of(text[:_LONGEST_NAME]):
            return cls(sm)
        raise ArgumentError(
            f"{text!r} is neither a target nor a GPU that jitcache knows.{gpus.hint(text[:_LONGEST_NAME])} "
            "Write one such as sm_90 or 9.0; `nvidia-smi --query-gpu=compute_cap --format=csv` prints it."
        )

    def runs_on(self, sm: int) -> bool:
        """Whether a cubin built for this target loads on a device of that SM."""
        if sm == self.sm:
            return True
        if self.suffix == "a" or self.sm in _TEGRA or sm in _TEGRA:
            return False
        return sm // 10 == self.sm // 10 and sm > self.sm

    def ptx_runs_on(self, sm: int) -> bool:
        return self.runs_on(sm) if self.suffix else sm >= self.sm


def parse_list(typed: object) -> list[Target]:
    """Targets from a list, or from text such as `8.0;8.9 9.0+PTX` or `L4, RTX 5090`. Repeats are kept."""
    return [Target.parse(each) for each in spellings(typed)]


def spellings(typed: object) -> list[object]:
    """Each target of such a list as it was typed, which keeps a GPU's name."""
    if isinstance(typed, str):
        found = [each for part in re.split(r"[;,\n]", typed) for each in _split_words(part.split())]
    elif isinstance(typed, Iterable) and not isinstance(typed, Target) and not _is_capability(typed):
        found = [each for item in typed for each in spellings(item)]
    else:
        found = [typed]
    if not found:
        raise ArgumentError(f"{typed!r} names no target. Write one such as sm_90, 9.0 or H100.")
    return found


def _is_capability(typed: object) -> bool:
    return isinstance(typed, tuple) and len(typed) == 2 and typed[1] in range(10)


def _split_words(words: list[str]) -> list[object]:
    """A space separates targets, but also the words of a GPU's name.

    Take the longest run that reads and leaves a rest that reads: in `L4 RTX PRO 6000`, "RTX" is not the L4's.
    """
    rests: dict[int, list[object]] = {len(words): []}  # the targets from each word on
    for start in reversed(range(len(words))):
        for end in range(min(len(words), start + _MOST_WORDS), start, -1):
            if end in rests and (first := _read(" ".join(words[start:end]))):
                rests[start] = [*first, *rests[end]]
                break
    return rests.get(0, [" ".join(words)])


def _read(text: str) -> list[str]:
    """The spellings that one name stands for, which for an architecture may be several."""
    if _SPELLING.fullmatch(text):
        return [text]
    from jitcache.compiler import gpus

    if sms := gpus.architecture(text):
        return [str(Target(sm)) for sm in sms]
    return [text] if gpus.sm_of(text[:_LONGEST_NAME]) else []
