"""`jitcache verify`"""

from typing import Any

import click

from jitcache.artifacts import stores
from jitcache.artifacts.audit import audit
from jitcache.cache.directory import Directory
from jitcache.cache.entry import DamagedError
from jitcache.cache.local import Local
from jitcache.cli.entries import SHORT_KEY
from jitcache.cli.output import json_option, print_json, say, table
from jitcache.progress import progress
from jitcache.wording import plural


@click.command("verify")
@click.option("--repair", is_flag=True, help="Remove damaged entries, so that they are built again.")
@json_option
def command(repair: bool, as_json: bool) -> None:
    """Check every entry on disk. Exits with 1 if a damaged one remains."""
    tiers = [tier for tier in stores.current().tiers if isinstance(tier, Directory | Local)]
    work = [(tier, key) for tier in tiers for key in tier.keys()]  # noqa: SIM118
    damaged: list[dict[str, Any]] = []
    with progress("verifying", len(work)) as advance:
        for tier, key in work:
            try:
                if (data := tier.get(key, use=False)) is not None:
                    audit(data, key)
            except (DamagedError, OSError) as error:
                # What cannot be read may be another user's, and sound.
                removed = repair and tier.writable and isinstance(error, DamagedError) and tier.remove(key)
                damaged.append({"key": str(key), "where": tier.where, "problem": str(error), "removed": removed})
            advance()
    left = sum(not each["removed"] for each in damaged)
    if as_json:
        print_json({"checked": len(work), "damaged": damaged})
    else:
        table([[each["key"][:SHORT_KEY], each["where"], each["problem"]] for each in damaged])
        outcome = f", {len(damaged) - left} removed." if repair else "." + " --repair removes them." * bool(left)
        say(f"{plural(len(work), 'entry', 'entries')} checked, {len(damaged)} damaged{outcome}")
    raise SystemExit(1 if left else 0)
