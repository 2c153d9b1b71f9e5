"""`warmup --upgrade`: the built-in kernels that take the place of those in the cache."""

from collections.abc import Iterator

from jitcache import ops
from jitcache.aot import selecting
from jitcache.aot.warmup import Job
from jitcache.artifacts import stores
from jitcache.artifacts.artifact import Metadata
from jitcache.artifacts.fetch import Destination
from jitcache.artifacts.successors import Family, successor
from jitcache.cache.circuit_breaker import RefusedError
from jitcache.cache.entry import KERNEL, Entry
from jitcache.cache.remote import Remote
from jitcache.cache.store import Store
from jitcache.compiler.target import Target
from jitcache.errors import ArgumentError, JitCacheError, UnsupportedDeviceError
from jitcache.runtime.kernel import Kernel


def jobs() -> list[Job]:
    """For each built-in kernel in any tier, its successors for the same target."""
    found: list[Job] = []
    for entry in _stored(stores.current()):
        metadata = Metadata.of(entry)
        if today := successor(metadata, entry.key):
            destination = Destination(Target.parse(metadata.wanted))
            kernels = _members(today, destination) if isinstance(today, Family) else [Kernel(today)]
            found += (Job(kernel, destination) for kernel in kernels)
    return found


def _members(family: Family, destination: Destination) -> list[Kernel]:
    try:
        return selecting.of_operator(getattr(ops, family.operator), dict(family.settings))(destination)
    except (ArgumentError, UnsupportedDeviceError):  # a user's kernel, with the name and namespace of ours
        return []


def _stored(store: Store) -> Iterator[Entry]:
    yield from (hit.entry for hit in store.walk() if hit.entry.key.kind == KERNEL)
    for tier in store.tiers:
        if isinstance(tier, Remote):  # which a walk does not list
            try:
                yield from filter(None, (store.read(tier, key, use=False) for key in tier.scan(KERNEL)))
            except (OSError, RefusedError) as error:
                raise JitCacheError(f"cannot list the cache at {tier.where}: {error}.") from None
