"""`jitcache import`"""

import os
from collections.abc import Iterator
from typing import BinaryIO

import click

from jitcache import log
from jitcache.artifacts import stores
from jitcache.artifacts.audit import audit
from jitcache.cache import bundle, eviction, files
from jitcache.cache.entry import DamagedError, Entry, UntrustedError
from jitcache.cache.store import Hit
from jitcache.cli.output import json_option, print_json, say
from jitcache.cli.signing import Signer, sign_option
from jitcache.errors import ArgumentError, JitCacheError
from jitcache.wording import byte_size, plural


@click.command("import")
@click.argument("path", metavar="FILE")
@sign_option
@json_option
def command(path: str, sign: bool, as_json: bool) -> None:
    """Add a bundle's entries to the cache. Nothing is written unless all of it is sound."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise ArgumentError(f"there is no file {path}.")
    store, shared, signer = stores.current(), stores.shared(), Signer(sign)
    limit = shared.bound.get()
    with open(path, "rb", opener=files.open_regular) as file:
        try:
            checked = [(entry and entry.key, size) for entry, size in _trusted(file, path)]
            sizes = {key: size for key, size in checked if key}
            if sum(sizes.values()) > limit * eviction.LOW_WATER:
                raise JitCacheError(
                    f"{path} holds {byte_size(sum(sizes.values()))}, which would evict part of itself. "
                    f"Raise JITCACHE_MAX_SIZE from {byte_size(limit)}."
                )
            for entry, _ in _trusted(file, path):
                if entry and (problem := store.persist(signer.sign(Hit(entry, "bundle")), "bundle")):
                    raise JitCacheError(problem)
        except DamagedError as damage:
            raise JitCacheError(f"cannot import {path}: {damage}.") from None
    untrusted = sum(key is None for key, _ in checked)
    if as_json:
        totals = {"dir": shared.where, "entries": len(sizes), "bytes": sum(sizes.values())}
        print_json({**totals, "untrusted": untrusted, "signed": signer.signed})
    else:
        signer.report()
        left_out = f" Left out {untrusted} that no trusted key has signed." if untrusted else ""
        say(f"Imported {plural(len(sizes), 'entry', 'entries')} into {shared.where}.{left_out}")
    raise SystemExit(1 if untrusted else 0)


def _trusted(file: BinaryIO, path: str) -> Iterator[tuple[Entry | None, int]]:
    """Each entry with its size, or None in place of one that is not trusted."""
    for data in bundle.read(file):
        try:
            yield audit(data), len(data)
        except UntrustedError as distrust:
            log.warn_once("untrusted", f"passed over an entry of {path}: {distrust}.")
            yield None, len(data)
