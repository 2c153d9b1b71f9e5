"""`jitcache export`"""

import os
from collections.abc import Iterator

import click

from jitcache import counters
from jitcache.cache import bundle, files
from jitcache.cache.store import Hit
from jitcache.cli import entries
from jitcache.cli.output import json_option, print_json, say
from jitcache.cli.signing import Signer, sign_option
from jitcache.compiler.target import Target, parse_list
from jitcache.errors import ArgumentError, JitCacheError
from jitcache.templates import permissions
from jitcache.wording import byte_size, plural


@click.command("export")
@click.argument("path", metavar="FILE")
@click.option("--arch", multiple=True, metavar="A", help="Only the entries for this GPU.")
@sign_option
@json_option
def command(path: str, arch: tuple[str, ...], sign: bool, as_json: bool) -> None:
    """Write the cache's entries to one file, for `jitcache import`."""
    path = os.path.abspath(os.path.expanduser(path))
    sms = [target.sm for target in parse_list(arch)] if arch else []
    if not os.path.isdir(os.path.dirname(path)):
        raise ArgumentError(f"there is no directory {os.path.dirname(path)}.")
    if os.path.exists(path) and not _is_replaceable(path):
        raise ArgumentError(f"{path} exists and is not a bundle, so it is left alone.")
    signer, count = Signer(sign), 0
    readers = permissions.narrowest(hit.entry.readers for hit in _stored_for(sms))

    def packed() -> Iterator[bytes]:
        nonlocal count
        for hit in _stored_for(sms):
            if permissions.is_within(readers, hit.entry.readers):  # or it was published a moment ago
                count += 1
                yield signer.sign(hit).pack()
        if not count:
            raise JitCacheError("the cache has nothing to export. `jitcache warmup` fills it.")

    bundle.write(path, packed(), readers)
    size, damaged = os.path.getsize(path), counters.snapshot()["damaged"]
    if as_json:
        print_json({"path": path, "entries": count, "bytes": size, "damaged": damaged, "signed": signer.signed})
    else:
        signer.report()
        left_out = f" Left out {damaged} damaged; see `jitcache verify`." if damaged else ""
        say(f"Wrote {plural(count, 'entry', 'entries')} ({byte_size(size)}) to {path}.{left_out}")
    raise SystemExit(1 if damaged else 0)


def _stored_for(sms: list[int]) -> Iterator[Hit]:
    for hit in entries.stored():
        if not sms or Target.parse(hit.entry.metadata.get("wanted") or hit.entry.metadata["target"]).sm in sms:
            yield hit


def _is_replaceable(path: str) -> bool:
    try:
        with open(path, "rb", opener=files.open_regular) as file:
            return file.read(len(bundle.MAGIC)) in (b"", bundle.MAGIC)
    except OSError:
        return False
