"""Driver branches, and the CUDA release that each one supports."""

import re
from typing import NamedTuple

from jitcache.compiler.toolchain import Release
from jitcache.errors import ArgumentError

# The first driver branch of each CUDA release.
BRANCHES = {
    450: (11, 0),
    455: (11, 1),
    460: (11, 2),
    465: (11, 3),
    470: (11, 4),
    495: (11, 5),
    510: (11, 6),
    515: (11, 7),
    520: (11, 8),
    525: (12, 0),
    530: (12, 1),
    535: (12, 2),
    545: (12, 3),
    550: (12, 4),
    555: (12, 5),
    560: (12, 6),
    565: (12, 7),
    570: (12, 8),
    575: (12, 9),
    580: (13, 0),
    590: (13, 1),
    595: (13, 2),
    610: (13, 3),
    615: (13, 4),
}
_BRANCH_WIDTH = 5  # Windows numbers a branch's drivers upwards: 616.64 is of branch 615


class Driver(NamedTuple):
    release: Release
    is_lower_bound: bool = False  # its branch is newer than the table, so it may support a later release


def parse(typed: str) -> Driver:
    """Read a driver version as nvidia-smi prints it: `535`, `535.104.05` or `12.2`."""
    match = re.fullmatch(r"(?:cuda|r)? ?([0-9]{2,3})(?:\.([0-9]{1,3}))?(?:\.[0-9]+)?", typed.strip().lower())
    number = int(match[1]) if match else 0
    if match and 11 <= number < 20:
        return Driver((number, int(match[2] or 0)))
    if number >= min(BRANCHES):
        release = max(release for branch, release in BRANCHES.items() if branch <= number)
        return Driver(release, number >= max(BRANCHES) + _BRANCH_WIDTH)
    raise ArgumentError(f"--driver takes a driver's version such as 535.104 or its CUDA's such as 12.2, not {typed!r}.")


def described(release: Release) -> str:
    """The first driver for a CUDA release, for a message."""
    branch = next((branch for branch, own in BRANCHES.items() if own == release), None)
    return f"driver {branch}" if branch else "a driver for CUDA {}.{}".format(*release)
