"""The store that the settings describe."""

import os

from jitcache import log, settings
from jitcache.artifacts.artifact import validate
from jitcache.cache import location
from jitcache.cache.directory import Directory
from jitcache.cache.store import Store
from jitcache.cache.tier import Tier
from jitcache.errors import JitCacheError
from jitcache.process import state


def current() -> Store:
    chosen = settings.current()
    home = chosen.dir or location.home_directory()
    identity = home, chosen.local_dir, chosen.prebuilt, chosen.remote, chosen.max_size
    with state.lock:
        if identity not in state.stores:
            state.stores.clear()
            state.stores[identity] = Store(_tiers(chosen, home), validate)
        return state.stores[identity]


def shared() -> Directory:
    """The directory that the maintenance commands work on."""
    for tier in current().tiers:
        if isinstance(tier, Directory) and tier.writable:
            return tier
    raise JitCacheError("there is no cache directory. Set JITCACHE_DIR.")


def _tiers(chosen: settings.Settings, directory: str | None) -> list[Tier]:
    prebuilt = list(chosen.prebuilt)
    for folder in prebuilt:
        if not os.path.isdir(Directory(folder).root):
            log.warn_once(folder, f"JITCACHE_PREBUILT names {folder}, which holds no cache.")
    if not chosen.dir and not (directory and location.claim(directory)):
        problem = f"cannot write to {directory}" if directory else "this user has no home directory"
        prebuilt += [directory] if directory else []  # an image may have been built with a cache there
        directory = location.private_temporary("jitcache")
        log.warn_once("home", f"{problem}, so kernels are kept in {directory or 'memory'}. Set JITCACHE_DIR.")

    tiers: list[Tier] = []
    if local := _local_directory(chosen, directory):
        from jitcache.cache.local import Local

        tiers.append(Local(local, chosen.max_size))
    tiers += [Directory(folder) for folder in prebuilt]
    if directory:
        tiers.append(Directory(directory, chosen.max_size))
    if chosen.remote:
        from jitcache.cache.remote import Remote

        tiers.append(Remote(chosen.remote))
    return tiers


def _local_directory(chosen: settings.Settings, shared: str | None) -> str | None:
    if chosen.local_dir is not None:
        return chosen.local_dir
    if chosen.remote or (shared and location.network_file_system(shared)):
        return location.private_temporary("jitcache")
    return None
