"""For each binary and GPU: whether it runs, and whether that matters."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jitcache.artifacts.fetch import Destination
from jitcache.binaries import Binary, verdicts
from jitcache.binaries.verdicts import Verdict
from jitcache.compat.stack import Role
from jitcache.compiler.toolchain import Release
from jitcache.doctor import known, search, twins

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
    cuda, findings = twins.torchs_cuda(readable), []
    for where in places:
        judged = [
            Finding(binary, where, verdicts.judge(binary.units, where), _owner(binary))
            for binary in twins.loaded(readable, where, cuda)
        ]
        working = {each.owner for each in judged if not each.cannot_run}
        for each in judged:
            role, note = _role(each, working, cuda)
            findings.append(each._replace(role=role, note=note))
    return findings


def _owner(binary: Binary) -> str:
    project = known.project_of(binary.path)
    return project.name if project else binary.package


def _role(finding: Finding, working: set[str], cuda: Release | None) -> tuple[Role, str]:
    path, sm = finding.binary.path, finding.where.target.sm
    if finding.owner == search.TORCH_CACHE:
        return "unknown", "torch rebuilds it unless TORCH_CUDA_ARCH_LIST leaves this GPU out"
    if finding.owner == search.FLASHINFER_CACHE:
        folder = _ARCH_FOLDER.search(path)
        if folder and str(sm) not in re.findall(r"\d+", folder[1]):
            return "unknown", "loaded only if FLASHINFER_CUDA_ARCH_LIST or TORCH_CUDA_ARCH_LIST names other GPUs"
        return "needed", ""
    if cuda and cuda[0] == 12 and "/nvidia/cu13/" in path:
        return "unknown", "torch uses CUDA 12's"
    if use := known.use_of(path, sm):
        return use.role, use.note
    return "unknown" if finding.owner in working else "needed", ""
