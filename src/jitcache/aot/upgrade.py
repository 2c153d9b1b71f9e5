"""`warmup --upgrade`: the built-in kernels that take the place of those in the cache."""

from collections.abc import Iterator

from jitcache.aot.warmup import Job
from jitcache.artifacts import stores
from jitcache.artifacts.artifact import Metadata
from jitcache.artifacts.fetch import Destination
from jitcache.artifacts.successors import successor
from jitcache.cache.circuit_breaker import RefusedError
from jitcache.cache.entry import Entry
from jitcache.cache.key import KERNEL
from jitcache.cache.remote import Remote
from jitcache.cache.store import Store
from jitcache.compiler.target import Target
from jitcache.errors import JitCacheError
from jitcache.runtime.kernel import Kernel


def jobs() -> list[Job]:
    """For each built-in kernel in any tier, its successor for the same target."""
    found = []
    for metadata in map(Metadata.of, _stored(stores.current())):
        if source := successor(metadata):
            found.append(Job(Kernel(source), Destination(Target.parse(metadata.wanted))))
    return found


def _stored(store: Store) -> Iterator[Entry]:
    yield from (hit.entry for hit in store.walk() if hit.entry.key.kind == KERNEL)
    for tier in store.tiers:
        if isinstance(tier, Remote):  # which a walk does not list
            try:
                yield from filter(None, (store.read(tier, key, use=False) for key in tier.scan(KERNEL)))
            except (OSError, RefusedError) as error:
                raise JitCacheError(f"cannot list the cache at {tier.where}: {error}.") from None
