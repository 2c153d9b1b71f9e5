"""`jitcache import`"""

import os

import click

from jitcache import settings
from jitcache.artifacts import stores
from jitcache.artifacts.audit import audit
from jitcache.cache import bundle, eviction, files
from jitcache.cache.entry import DamagedError
from jitcache.cli.output import json_option, print_json, say
from jitcache.errors import ArgumentError, JitCacheError
from jitcache.wording import byte_size, plural


@click.command("import")
@click.argument("path", metavar="FILE")
@json_option
def command(path: str, as_json: bool) -> None:
    """Add a bundle's entries to the cache. Nothing is written unless all of it is sound."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise ArgumentError(f"there is no file {path}.")
    shared, limit = stores.shared(), settings.current().max_size
    with open(path, "rb", opener=files.open_regular) as file:
        try:
            sizes = {audit(data).key: len(data) for data in bundle.read(file)}
            if sum(sizes.values()) > limit * eviction.LOW_WATER:
                raise JitCacheError(
                    f"{path} holds {byte_size(sum(sizes.values()))}, which would evict part of itself. "
                    f"Raise JITCACHE_MAX_SIZE from {byte_size(limit)}."
                )
            for data in bundle.read(file):
                if problem := stores.current().persist(audit(data), "bundle"):
                    raise JitCacheError(problem)
        except DamagedError as damage:
            raise JitCacheError(f"cannot import {path}: {damage}.") from None
    if as_json:
        print_json({"dir": shared.where, "entries": len(sizes), "bytes": sum(sizes.values())})
    else:
        say(f"Imported {plural(len(sizes), 'entry', 'entries')} into {shared.where}.")
