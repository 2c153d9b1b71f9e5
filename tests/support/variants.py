"""Make an operator take a variant that it would have passed over."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jitcache
from jitcache.ops.framework import plan
from jitcache.ops.framework.variants import Trait, Variant, select

# The traits that make a variant faster, as opposed to right.
PREFERENCES = set(Trait) - {Trait.ALIGNED, Trait.UP_TO_128_EXPERTS}


@contextlib.contextmanager
def selecting(choose: Callable[..., Variant]) -> Iterator[None]:
    with mock.patch.object(plan, "select", choose):
        jitcache.configure()  # which drops the plans that C remembers
        yield
    jitcache.configure()


def alternatives(work: Callable[[], object]) -> list[Variant]:
    """For each kernel of `work`, the other variants that could have run. They are compiled here, in parallel."""
    found = []

    def note(candidates, caps, traits) -> Variant:
        chosen, allowed = select(candidates, caps, traits), {*traits, *PREFERENCES}
        runnable = [each for each in candidates if not each.unsupported_reason(caps) and allowed.issuperset(each.when)]
        found.extend(each for each in runnable if each != chosen and each not in found)
        return chosen

    with selecting(note):
        work()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.kernel.compile(), found))
    return found


def forcing(variant: Variant) -> contextlib.AbstractContextManager[None]:
    return selecting(lambda candidates, *rest: variant if variant in candidates else select(candidates, *rest))


def every_setting(operator: str) -> dict[str, list[object]]:
    """All values of an operator's settings, where a plain warmup takes only the usual ones."""
    return {name: list(axis.values) for name, axis in jitcache.get(operator).axes.items()}


def describe(variant: Variant) -> str:
    return f"{variant.template}: {variant.label}"
