"""What describes a stack, and the one answer to "what cannot run here, and what replaces it?"

Every Python process under `jitcache run` imports this module and the catalog as it starts, so they import little.
"""

import re
from collections.abc import Callable, Container, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from jitcache.artifacts.fetch import Destination
    from jitcache.binaries import Binary
    from jitcache.runtime.devices import Device

Role = Literal["needed", "guarded", "unknown"]
EVERY_SM = range(1000)
TORCH_EXTENSION = 'TORCH_CUDA_ARCH_LIST="{dotted}"'

# Most libraries call these functions by the same names.
ACTIVATIONS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
RMS_NORMS = ("rmsnorm", "gemma_rmsnorm", "fused_add_rmsnorm", "gemma_fused_add_rmsnorm")

SLOW_CUBLAS = 75, "cuBLAS is slow for them here"  # the `below` of a server's 16-bit linear layers


class Use(NamedTuple):
    """Whether a package calls a binary on some GPUs. Of several rows, the first that matches holds."""

    pattern: str  # searched for in the binary's path
    role: Role = "needed"
    note: str = ""  # when it is called, if that is unknown
    sms: Container[int] = EVERY_SM

    def matches(self, path: str, sm: int) -> bool:
        return sm in self.sms and bool(re.search(self.pattern, path))


class Part(NamedTuple):
    """Kernels of a stack that are replaced together."""

    names: tuple[str, ...]  # for messages
    adapter: str  # our module, under jitcache.compat
    binaries: tuple[Use, ...]  # where the stack's own kernels are
    functions: tuple[str, ...] = ()  # "namespace::name" for an op in torch's dispatcher
    left: str = ""  # what those binaries hold that is not replaced
    launch_no_kernel: tuple[str, ...] = ()  # their ops that work even where they cannot run
    below: tuple[int, str] = (0, "")  # an SM below which it is always replaced, and why
    can_be_forced: bool = True
    # A part is redirected as its `module` is imported. One that has none is installed by the stack's plugin.
    module: str = ""
    locate: Callable[[ModuleType, str], str | None] = lambda module, function: module.__file__  # its binary, if any
    # Takes the place of `locate` for a library that builds its kernels as it runs.
    predict: Callable[[ModuleType, str, "Device"], list["Binary"]] | None = None

    def code(self, module: ModuleType, function: str, device: "Device") -> list["Binary"]:
        """The binaries that a redirected function would call on a device."""
        from jitcache import binaries

        if self.predict:
            return self.predict(module, function, device)
        path = self.locate(module, function)
        return [binaries.read(path)] if path else []

    def is_in(self, path: str, sm: int) -> bool:
        return any(each.matches(path, sm) for each in self.binaries)


# Any server that uses Triton needs this part.
PASCAL = Part(
    ("Triton's PTX, with torch.compile off",),
    "triton.pascal",
    (),
    below=(70, "Inductor and Triton's atomics need sm_70"),
    can_be_forced=False,
)


class Stack(NamedTuple):
    """A server or a library of kernels. The fields after `tried` are for the doctor's findings and advice."""

    name: str  # of its Python package
    parts: tuple[Part, ...]
    title: str = ""  # what messages call a server
    tried: tuple[str, ...] = ()  # the versions that `make stacks` runs, oldest first
    uses: tuple[Use, ...] = ()
    pattern: str = ""  # matches all its binaries; without it they go by their package's name
    build: str = ""  # the setting that builds it for {dotted} or {plain} SMs, if it has one
    first_sm: int = 0  # of its source
    before_turing: str = ""  # what to install for the GPUs that CUDA 13 dropped
    first_served_sm: int = 0  # below it, the stack also needs kernels that are in no part
    recognises: Callable[[str], bool] = lambda folder: True  # whether the package in a folder is a release of this kind


class Decision(NamedTuple):
    reason: str | None  # why the part is replaced, or None if it is not
    unusable: tuple[str, ...]  # the paths of its binaries that cannot run


def decide(
    part: Part, binaries: Iterable["Binary"], where: "Destination", is_forced: bool = False, compiles_ptx: bool = False
) -> Decision:
    """Decide whether a part is replaced on a GPU, given the binaries that the stack would call for it there.

    In a process that `compiles_ptx` on demand, a binary that can run that way is preferred to our kernels.
    """
    from jitcache.binaries.verdicts import judge
    from jitcache.ptx.preload import obstacle

    failed = {}
    for binary in binaries:
        verdict = judge(binary.units, where)
        if not verdict.runs and not (compiles_ptx and obstacle(binary, where) is None):
            failed[binary.path] = verdict.reason
    first_sm, why_below = part.below
    reasons = [why_below] if where.target.sm < first_sm else []
    reasons += [f"{path} cannot run ({reason})" for path, reason in failed.items()]
    reasons += ["--force asks for it"] if is_forced and part.can_be_forced else []
    return Decision(next(iter(reasons), None), tuple(failed))
