"""What the `warmup` command adds to a fetch: that other processes, on other nodes, will find the kernel too."""

import os
from collections.abc import Callable, Iterable

from jitcache import settings
from jitcache.aot.warmup import Job
from jitcache.artifacts import misses, stores
from jitcache.artifacts.artifact import Artifact, entry_of
from jitcache.artifacts.fetch import fetch
from jitcache.cache import location
from jitcache.cache.directory import Directory
from jitcache.errors import JitCacheError, NotWarmedError
from jitcache.wording import byte_size


def building() -> Callable[[Job], Artifact]:
    """Set this process up to build, and return what does one job."""
    settings.configure(on_miss="compile")  # this is how a frozen cache gets filled
    if keyring := stores.current().keyring:
        keyring.require_signatures()
    if settings.current().max_size:
        stores.shared().bound.store()  # even if every kernel turns out to be there
    return _build


def checking() -> Callable[[Job], Artifact]:
    """As `building`, to check that a frozen process would hit. This node's own tier says nothing of that."""
    settings.configure(on_miss="error", local_dir="off")
    misses.index_of(stores.current()).is_held = True
    return _check


def evicted(artifacts: Iterable[Artifact]) -> dict[Artifact, JitCacheError]:
    """An error for each of these that later ones have pushed out of the only tier that could keep it."""
    tiers = stores.current().tiers
    if settings.current().remote or not (tiers and isinstance(shared := tiers[-1], Directory) and shared.writable):
        return {}
    error = JitCacheError(
        f"these kernels do not all fit in {shared.where}, so some were evicted again. "
        f"Raise JITCACHE_MAX_SIZE from {byte_size(shared.bound.get())}."
    )
    return {each: error for each in artifacts if each.origin != "prebuilt" and not _is_in(shared, each)}


def _is_in(shared: Directory, artifact: Artifact) -> bool:
    return os.path.exists(shared.path(entry_of(artifact).key))


def _build(job: Job) -> Artifact:
    """Fail if the kernel could not be stored, although a server could use it from memory."""
    artifact = fetch(job.kernel.source, job.destination, for_others=True)
    if problem := stores.current().persist(entry_of(artifact), artifact.origin):
        raise JitCacheError(problem)
    return artifact


def _check(job: Job) -> Artifact:
    artifact, store = job.fetch(), stores.current()
    if artifact.origin == "shared" and settings.current().remote:
        shared, remote = stores.shared(), store.tiers[-1]
        if not location.network_file_system(shared.where) and not store.read(remote, entry_of(artifact).key):
            raise NotWarmedError(
                f"{job} is in this node's {shared.where}, but other nodes would not find it in {remote.where}.\n  "
                f"{misses.outages_of(store)}Run the same warmup without --check."
            )
    return artifact
