"""`jitcache prune`"""

import math
import os
import time
from collections.abc import Callable

import click

from jitcache import log, settings
from jitcache.artifacts import stores
from jitcache.cache import eviction
from jitcache.cache.circuit_breaker import RefusedError
from jitcache.cache.remote import Remote
from jitcache.cli.output import complain, json_option, print_json, say
from jitcache.wording import byte_size, plural


def _parsed(parse: Callable[[str], float]) -> Callable[[click.Context, click.Parameter, str | None], float | None]:
    def callback(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
        try:
            return None if text is None else parse(text)
        except ValueError as expected:
            raise click.BadParameter(f"{text!r} is not {expected}.") from None

    return callback


def _age(text: str) -> float:
    """Parse an age, which needs a unit: a bare 30 read as seconds would empty the cache."""
    seconds = settings.parse_seconds(text)
    if seconds and not text.strip()[-1].isalpha():
        raise ValueError("a time with a unit, such as 12h or 30d")
    return seconds


@click.command("prune")
@click.option("--max-size", metavar="SIZE", callback=_parsed(settings.parse_size), help="Default: the size bound.")
@click.option("--older-than", metavar="AGE", callback=_parsed(_age), help="Also remove entries unused for, say, 30d.")
@click.option("--dry-run", is_flag=True, help="Report, and remove nothing.")
@json_option
def command(max_size: int | None, older_than: float | None, dry_run: bool, as_json: bool) -> None:
    """Shrink JITCACHE_DIR. The least recently used entries go first, and so does what killed processes left."""
    shared = stores.shared()
    length = shared.ledger.length()
    entries, stale_files = eviction.take_inventory(shared.shards())
    limit = shared.bound.get() if max_size is None else max_size
    cutoff = 0 if older_than is None else time.time() - older_than
    gone, swept = eviction.evict(entries, limit, cutoff, dry_run), eviction.sweep(stale_files, math.inf, dry_run)
    kept, stale = set(entries) - set(gone), len(swept) + _sweep_remote(dry_run)
    if not dry_run:
        shared.ledger.settle(kept, length)
        if entries:
            shared.bound.store()
    freed, left = (sum(file.size for file in group) for group in ([*gone, *swept], kept))
    if as_json:
        removed = [os.path.basename(file.path).partition(".")[0] for file in gone]
        counts = {"litter": stale, "freed_bytes": freed, "entries": len(kept), "bytes": left}
        print_json({"dry_run": dry_run, "removed": removed, **counts})
    else:
        what = f"{plural(len(gone), 'entry', 'entries')} and {plural(stale, 'leftover file')}"
        verb = "Would remove" if dry_run else "Removed"
        say(f"{verb} {what} ({byte_size(freed)}), leaving {len(kept)} ({byte_size(left)}).")
    if left > limit or any(file.used < cutoff for file in kept):
        complain(f"some entries in {shared.where} cannot be removed by this user.")
        raise SystemExit(1)


def _sweep_remote(dry_run: bool) -> int:
    for tier in stores.current().tiers:
        if isinstance(tier, Remote):
            try:
                return tier.sweep(dry_run)
            except (OSError, RefusedError) as error:
                log.warning(f"cannot look for lapsed leases at {tier.where}: {error}.")
    return 0
