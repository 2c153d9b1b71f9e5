"""Of the libraries that a package ships once for each CUDA version or GPU, the one that it would load."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from jitcache.artifacts.fetch import Destination
from jitcache.binaries import Binary
from jitcache.binaries.verdicts import BEST_FIRST, judge
from jitcache.compiler.toolchain import Release

_CUDA = re.compile(r"(?<![a-z])cu(?:da)?_?(1[1-9])[._]?(\d)?(?!\d)")
_SM = re.compile(r"(?<![a-z])sm_?\d{2,3}[af]?")


def torchs_cuda(binaries: Sequence[Binary]) -> Release | None:
    """torch's CUDA version, which other packages follow.

    It is that of the torch beside these binaries, or else of this environment's. It is read from a file, since the
    import takes seconds.
    """
    beside = (str(folder) for binary in binaries for folder in PurePath(binary.path).parents)
    for root in dict.fromkeys([*beside, *sys.path]):
        if os.path.isfile(path := os.path.join(root, "torch/version.py")):
            with open(path, errors="replace") as file:
                match = re.search(r"""^cuda\b.*= *['"](\d+)\.(\d+)""", file.read(), re.MULTILINE)
            return (int(match[1]), int(match[2])) if match else None
    return None


def loaded(binaries: Sequence[Binary], where: Destination, cuda: Release | None) -> list[Binary]:
    families = defaultdict(list)
    for binary in binaries:
        # A JIT cache's folders are not chosen between: a stale one is what went wrong.
        is_cache = binary.package.endswith("JIT cache")
        families[binary.path if is_cache else _SM.sub("", _CUDA.sub("", binary.path))].append(binary)
    limit = cuda or where.driver or (99, 0)

    def preference(binary: Binary) -> tuple[object, ...]:
        major, minor = ([("0", "0"), *_CUDA.findall(binary.path)])[-1]
        version = (int(major), int(minor or 0))
        fitness = -BEST_FIRST.index(judge(binary.units, where).verdict)
        # With no torch to fix the CUDA version, the user has the one that suits the GPU.
        return (version <= limit, version, fitness) if cuda else (version <= limit, fitness, version)

    return [family[0] if len(family) == 1 else max(family, key=preference) for family in families.values()]
