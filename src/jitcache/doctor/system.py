"""The state of jitcache's own needs on this machine: the compilers and the cache."""

import os
from typing import Any

from jitcache.artifacts import stores
from jitcache.artifacts.fetch import Destination
from jitcache.cache import eviction, location
from jitcache.cache.entry import KERNEL
from jitcache.compiler import choice, probing
from jitcache.errors import JitCacheError
from jitcache.templates.template import Template

_AUDITED = 200  # the most recently used; `verify` checks all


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
