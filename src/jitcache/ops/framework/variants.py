"""How operators choose a kernel: by a pure function of the device's capabilities and the call's traits."""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcache.compiler.gpus import DeviceCaps, Feature
from jitcache.runtime.config import Launch, LaunchConfig
from jitcache.runtime.kernel import Kernel
from jitcache.templates import builtin
from jitcache.templates.block import Value


class Trait(enum.StrEnum):
    """Something that is true of a call, and that a variant can ask for. `jitcache list --arch` prints the values."""

    ALIGNED = "aligned"  # every row is whole 16-byte vectors
    DECODE = "decode"  # a sequence's queries for one KV head fit in the rows of one `mma`
    UP_TO_4_ROWS = "up to 4 rows"  # of those queries
    UP_TO_8_ROWS = "up to 8 rows"
    UP_TO_32_ROWS = "up to 32 rows"
    UP_TO_128_EXPERTS = "up to 128 experts"
    SHORT_ROWS = "short rows"  # of weights, so that a warp which lay along one would have little to do

    # The tokens that share one matrix of weights. For experts this is an estimate, since only the GPU sees the routing.
    ONE_TOKEN = "one token"
    UP_TO_2_TOKENS = "up to 2 tokens"
    UP_TO_8_TOKENS = "up to 8 tokens"
    UP_TO_12_TOKENS = "up to 12 tokens"
    UP_TO_16_TOKENS = "up to 16 tokens"
    UP_TO_24_TOKENS = "up to 24 tokens"
    UP_TO_32_TOKENS = "up to 32 tokens"
    UP_TO_40_TOKENS = "up to 40 tokens"
    UP_TO_48_TOKENS = "up to 48 tokens"
    MANY_TOKENS = "many tokens"  # enough to fill the largest tile


TOKEN_BOUNDS = {
    1: Trait.ONE_TOKEN,
    2: Trait.UP_TO_2_TOKENS,
    8: Trait.UP_TO_8_TOKENS,
    12: Trait.UP_TO_12_TOKENS,
    16: Trait.UP_TO_16_TOKENS,
    24: Trait.UP_TO_24_TOKENS,
    32: Trait.UP_TO_32_TOKENS,
    40: Trait.UP_TO_40_TOKENS,
    48: Trait.UP_TO_48_TOKENS,
}


class Variant(NamedTuple):
    label: str  # users name it in warmup's `variant=`
    template: str
    params: dict[str, Value]
    when: tuple[Trait, ...] = ()  # what it needs of the call
    needs: tuple[Feature, ...] = ()  # what it needs of the GPU
    shared_bytes: int = 0  # dynamic

    def answers_to(self, text: str) -> bool:
        """Whether its label holds this text, in any case and with any spaces."""
        return text.lower().replace(" ", "") in self.label.lower().replace(" ", "")

    def unsupported_reason(self, caps: DeviceCaps) -> str | None:
        for feature in self.needs:
            if feature not in caps.features:
                return f"needs {feature.found_on}"
        if self.shared_bytes > caps.shared_limit:
            return f"needs {self.shared_bytes} bytes of shared memory, and the limit is {caps.shared_limit}"
        return None

    @property
    def kernel(self) -> Kernel:
        return _kernel(self.template, *self.params.items())

    def launch(self, grid: object, block: object, arguments: Sequence[object]) -> Launch:
        """Plan a launch. For a pointer, an argument is an `Operand` or None."""
        return Launch(self.kernel, LaunchConfig.of(grid, block, None, self.shared_bytes), arguments)


Candidates = Sequence[Variant]  # of one kernel: the best first, and last one that needs nothing


def by_alignment(template: str, **params: Value) -> Candidates:
    return [
        Variant("16-byte accesses", template, {**params, "Vectorized": True}, when=(Trait.ALIGNED,)),
        Variant("single elements", template, {**params, "Vectorized": False}),
    ]


def select(candidates: Candidates, caps: DeviceCaps, traits: set[Trait]) -> Variant:
    """The first candidate that suits the GPU and the call. A bound on the tokens implies each larger one."""
    traits = traits.union(itertools.dropwhile(lambda bound: bound not in traits, TOKEN_BOUNDS.values()))
    for variant in candidates:
        if traits.issuperset(variant.when) and not variant.unsupported_reason(caps):
            return variant
    raise AssertionError("the last candidate must need nothing")


def reachable(candidates: Candidates, caps: DeviceCaps) -> Iterator[Variant]:
    """The variants that some arguments would select on such a device."""
    return (each for each in candidates if not why_never_selected(each, candidates, caps))


def why_never_selected(variant: Variant, candidates: Candidates, caps: DeviceCaps) -> str | None:
    better = select(candidates, caps, set(variant.when))
    return variant.unsupported_reason(caps) or (None if better is variant else f"{better.label!r} comes first")


@functools.cache
def _kernel(template: str, *params: tuple[str, Value]) -> Kernel:
    return Kernel(builtin.template(template).instantiate(dict(params)))
