"""The store that the settings describe."""

import os
import threading

from jitcache import log, settings
from jitcache.artifacts.artifact import validate
from jitcache.cache import location
from jitcache.cache.directory import Directory
from jitcache.cache.store import Store
from jitcache.cache.tier import Tier

_stores: dict[object, Store] = {}
_lock = threading.Lock()


def current() -> Store:
    chosen = settings.current()
    identity = chosen.dir or location.home_directory()
    with _lock:
        if identity not in _stores:
            _stores.clear()
            _stores[identity] = Store(_tiers(chosen), validate)
        return _stores[identity]


def reset() -> None:
    """Forget the memory tier. A forked child must, since it may have inherited locks that are held."""
    global _lock
    _lock = threading.Lock()
    _stores.clear()


os.register_at_fork(after_in_child=reset)


def _tiers(chosen: settings.Settings) -> list[Tier]:
    if chosen.dir:
        return [Directory(chosen.dir)]
    home = location.home_directory()
    if home and location.claim(home):
        return [Directory(home)]
    tiers: list[Tier] = []
    if temporary := location.private_temporary("jitcache"):
        tiers.append(Directory(temporary))
    problem = f"cannot write to {home}" if home else "this user has no home directory"
    log.warn_once("home", f"{problem}, so kernels are kept in {temporary or 'memory'}. Set JITCACHE_DIR.")
    return tiers
