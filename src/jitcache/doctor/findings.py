"""For each binary and GPU: whether it runs, and whether that matters."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from jitcache.artifacts.fetch import Destination
from jitcache.binaries import Binary, verdicts
from jitcache.binaries.verdicts import Verdict
from jitcache.compat.stack import Role
from jitcache.compiler.toolchain import Release
from jitcache.doctor import known, scanner

_CUDA = re.compile(r"(?<![a-z])cu(?:da)?_?(1[1-9])[._]?(\d)?(?!\d)")
_SM = re.compile(r"(?<![a-z])sm_?\d{2,3}[af]?")
_ARCH_FOLDER = re.compile(r"/(\d{2,3}[af]?(?:_\d{2,3}[af]?)*)/cached_ops/")


class Finding(NamedTuple):
    binary: Binary
    where: Destination
    verdict: Verdict
    owner: str  # the project's name, or else the package's
    role: Role = "unknown"
    note: str = ""

    @property
    def cannot_run(self) -> bool:
        return not self.verdict.runs

    @property
    def counts(self) -> bool:
        """Whether it sets the exit status."""
        return self.cannot_run and self.role == "needed"

    @property
    def is_suspect(self) -> bool:
        """Whether it may be the cause of an error, though it does not count."""
        if self.cannot_run:
            return not self.counts
        # NVIDIA's libraries choose their kernels by the driver too.
        return bool(self.verdict.units_too_new) and self.owner not in (known.NVIDIA.name, known.CUDNN.name)


def examine(binaries: Sequence[Binary], places: Sequence[Destination]) -> list[Finding]:
    """Judge the binaries that would be loaded on each GPU."""
    readable = [binary for binary in binaries if binary.units]
    cuda, findings = _cuda_of_torch(readable), []
    for where in places:
        judged = [
            Finding(binary, where, verdicts.judge(binary.units, where), _owner(binary))
            for binary in _loaded(readable, where, cuda)
        ]
        working = {each.owner for each in judged if not each.cannot_run}
        for each in judged:
            role, note = _role(each, working, cuda)
            findings.append(each._replace(role=role, note=note))
    return findings


def _cuda_of_torch(binaries: Sequence[Binary]) -> Release | None:
    """Read the CUDA version of the torch beside these binaries, or else of this environment's, without importing it."""
    beside = (str(folder) for binary in binaries for folder in PurePath(binary.path).parents)
    for root in dict.fromkeys([*beside, *sys.path]):
        if os.path.isfile(path := os.path.join(root, "torch/version.py")):
            with open(path, errors="replace") as file:
                match = re.search(r"""^cuda\b.*= *['"](\d+)\.(\d+)""", file.read(), re.MULTILINE)
            return (int(match[1]), int(match[2])) if match else None
    return None


def _loaded(binaries: Sequence[Binary], where: Destination, cuda: Release | None) -> list[Binary]:
    """Choose among the libraries that a package ships once for each CUDA version or GPU, as the package would."""
    families = defaultdict(list)
    for binary in binaries:
        # A JIT cache's folders are not chosen between: a stale one is what went wrong.
        is_cache = binary.package.endswith("JIT cache")
        families[binary.path if is_cache else _SM.sub("", _CUDA.sub("", binary.path))].append(binary)
    limit = cuda or where.driver or (99, 0)

    def preference(binary: Binary) -> tuple[object, ...]:
        major, minor = ([("0", "0"), *_CUDA.findall(binary.path)])[-1]
        version = (int(major), int(minor or 0))
        fitness = -verdicts.BEST_FIRST.index(verdicts.judge(binary.units, where).verdict)
        # With no torch to fix the CUDA version, the user has the one that suits the GPU.
        return (version <= limit, version, fitness) if cuda else (version <= limit, fitness, version)

    return [family[0] if len(family) == 1 else max(family, key=preference) for family in families.values()]


def _owner(binary: Binary) -> str:
    project = known.project_of(binary.path)
    return project.name if project else binary.package


def _role(finding: Finding, working: set[str], cuda: Release | None) -> tuple[Role, str]:
    path, sm = finding.binary.path, finding.where.target.sm
    if finding.owner == scanner.TORCH_CACHE:
        return "unknown", "torch rebuilds it unless TORCH_CUDA_ARCH_LIST leaves this GPU out"
    if finding.owner == scanner.FLASHINFER_CACHE:
        folder = _ARCH_FOLDER.search(path)
        if folder and str(sm) not in re.findall(r"\d+", folder[1]):
            return "unknown", "loaded only if FLASHINFER_CUDA_ARCH_LIST or TORCH_CUDA_ARCH_LIST names other GPUs"
        return "needed", ""
    if cuda and cuda[0] == 12 and "/nvidia/cu13/" in path:
        return "unknown", "torch uses CUDA 12's"
    if use := known.use_of(path, sm):
        return use.role, use.note
    return "unknown" if finding.owner in working else "needed", ""
