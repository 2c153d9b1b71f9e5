"""`jitcache stats`"""

from collections import Counter
from typing import Any

import click

from jitcache.artifacts import stores
from jitcache.cache import eviction
from jitcache.cache.directory import Directory
from jitcache.cache.local import Local
from jitcache.cache.tier import Tier
from jitcache.cli import entries
from jitcache.cli.output import json_option, print_json, say, table
from jitcache.wording import byte_size, plural


@click.command("stats")
@json_option
def command(as_json: bool) -> None:
    """Say where the cache is, and how much it holds."""
    shared = stores.shared()
    tiers = [_measure(tier) for tier in stores.current().tiers]
    stored = [entries.summary(hit) for hit in entries.stored()]
    counts = {
        field: dict(sorted(Counter(each[field] for each in stored).items())) for field in ("name", "target", "kind")
    }
    bound = shared.bound.get()
    if as_json:
        (own,) = (tier for tier in tiers if tier["tier"] == shared.name)
        totals = {"dir": shared.where, "entries": own["entries"], "bytes": own["bytes"], "max_bytes": bound}
        print_json(
            {**totals, "tiers": tiers, "kernels": counts["name"], "targets": counts["target"], "kinds": counts["kind"]}
        )
        return
    say(f"Tiers, in look-up order (size bound: {byte_size(bound)}):")
    table([[tier["tier"], tier["where"], _state(tier)] for tier in tiers])
    for title, field in (("Kernels", "name"), ("Targets", "target"), ("Kinds", "kind")):
        if counts[field]:
            say(f"\n{title}:")
            table(list(counts[field].items()))


def _measure(tier: Tier) -> dict[str, Any]:
    report: dict[str, Any] = {"tier": tier.name, "where": tier.where, "entries": None, "bytes": None, "problem": None}
    try:
        if isinstance(tier, Directory):
            found = eviction.take_inventory(tier.shards()).entries
            report |= {"entries": len(found), "bytes": sum(entry.size for entry in found)}
        elif isinstance(tier, Local):
            report |= {"entries": len(tier.keys()), "bytes": tier.size()}
        else:
            tier.keys("0" * 64)
    except Exception as error:
        report["problem"] = str(error)
    return report


def _state(tier: dict[str, Any]) -> str:
    if tier["entries"] is None:
        return str(tier["problem"] or "reachable")
    return f"{plural(tier['entries'], 'entry', 'entries')}, {byte_size(tier['bytes'])}"
