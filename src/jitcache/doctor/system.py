"""The state of jitcache's own needs on this machine: the driver, the compilers and the cache."""

import os
import re
from typing import Any

from jitcache.artifacts import stores
from jitcache.artifacts.fetch import Destination
from jitcache.cache import eviction, location
from jitcache.cache.key import KERNEL
from jitcache.compiler import choice, probing
from jitcache.compiler.toolchain import Release
from jitcache.errors import ArgumentError, JitCacheError
from jitcache.templates.template import Template

# The first driver branch of each CUDA release.
_BRANCHES = {
    450: (11, 0),
    470: (11, 4),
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
}
_AUDITED = 200  # the most recently used; `verify` checks all


def parse_driver(typed: str) -> Release:
    """Read a driver version as nvidia-smi prints it: `535`, `535.104.05` or `12.2`."""
    match = re.fullmatch(r"(?:cuda|r)? ?([0-9]{2,3})(?:\.([0-9]{1,3}))?(?:\.[0-9]+)?", typed.strip().lower())
    if match and 11 <= int(match[1]) < 20:
        return int(match[1]), int(match[2] or 0)
    if match and int(match[1]) >= min(_BRANCHES):
        return max(release for branch, release in _BRANCHES.items() if branch <= int(match[1]))
    raise ArgumentError(f"--driver takes a driver's version such as 535.104 or its CUDA's such as 12.2, not {typed!r}.")


def trial_compile(where: Destination) -> dict[str, Any]:
    """Try the compiler on a small kernel, bypassing the cache."""
    report: dict[str, Any] = {"target": str(where.target), "chosen": None, "built": None, "problem": None}
    subject = f"a trial kernel for {where}"
    try:
        chosen = choice.choose(where.target, where.driver, subject)
        report |= {
            "chosen": str(chosen.toolchain),
            "built": f"{'PTX' if chosen.ptx_only else 'a cubin'} for {chosen.target}",
        }
        probing.compile_source(Template.from_text("__global__ void trial() {}").instantiate({}), chosen, subject)
    except JitCacheError as error:
        report["problem"] = str(error)
    return report


def cache_health() -> dict[str, Any]:
    store, shared = stores.current(), stores.shared()
    existing = shared.roots[KERNEL]
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    entries = eviction.take_inventory(shared.shards()).entries
    recent = {entry.path for entry in entries[-_AUDITED:]}
    damaged = sum(not store.read(shared, key, use=False) for key in store.keys(shared) if shared.path(key) in recent)
    disk = os.statvfs(existing)
    return {
        "dir": shared.where,
        "file_system": location.file_system(existing),
        "writable": os.path.isdir(existing) and os.access(existing, os.W_OK),
        "free_bytes": disk.f_bavail * disk.f_frsize,
        "entries": len(entries),
        "damaged": damaged,
    }
