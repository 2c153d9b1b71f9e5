"""The one way that operators choose a kernel: a pure function of the device and the arguments."""

import functools
import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jitcache.compiler import gpus
from jitcache.runtime.kernel import Kernel
from jitcache.templates import search
from jitcache.templates.parameters import Value
from jitcache.templates.template import Template


class Facts(NamedTuple):
    """All that a choice may know of a device. Its SM implies them, so a build host chooses alike."""

    sm: int
    shared_limit: int

    @classmethod
    def of(cls, sm: int) -> "Facts":
        return cls(sm, gpus.shared_memory_limit(sm))


class Variant(NamedTuple):
    label: str
    template: str
    params: dict[str, Value]
    when: tuple[str, ...] = ()  # the traits that the arguments must have
    min_sm: int = 0
    only_sms: tuple[int, ...] = ()
    shared_bytes: int = 0  # dynamic

    def obstacle(self, facts: Facts) -> str | None:
        """Why it cannot run on such a device."""
        if facts.sm < self.min_sm:
            return f"needs sm_{self.min_sm} or later"
        if self.only_sms and facts.sm not in self.only_sms:
            return "needs " + " or ".join(f"sm_{sm}" for sm in self.only_sms)
        if self.shared_bytes > facts.shared_limit:
            return f"needs {self.shared_bytes} bytes of shared memory, and the limit is {facts.shared_limit}"
        return None

    @property
    def kernel(self) -> Kernel:
        return _kernel(self.template, tuple(self.params.items()))


Ladder = Sequence[Variant]  # best first, and ending in one that needs nothing


def by_alignment(template: str, **params: Value) -> Ladder:
    return [
        Variant("16-byte accesses", template, {**params, "Wide": True}, when=("aligned",)),
        Variant("single elements", template, {**params, "Wide": False}),
    ]


def select(ladder: Ladder, facts: Facts, traits: Collection[str] = ()) -> Variant:
    return next(each for each in ladder if not each.obstacle(facts) and all(t in traits for t in each.when))


def reachable(ladder: Ladder, facts: Facts) -> Iterator[Variant]:
    """The variants that some arguments would select on such a device."""
    return (each for each in ladder if not why_not(each, ladder, facts))


def why_not(variant: Variant, ladder: Ladder, facts: Facts) -> str | None:
    better = select(ladder, facts, variant.when)
    return variant.obstacle(facts) or (None if better is variant else f"{better.label!r} comes first")


@functools.cache
def _template(name: str) -> Template:
    return Template.from_file(os.path.join(search.builtin_dir(), name + search.SUFFIX))


@functools.cache
def _kernel(template: str, params: tuple[tuple[str, Value], ...]) -> Kernel:
    return Kernel(_template(template).instantiate(dict(params)))
