"""`jitcache list`"""

import click

from jitcache.api import lookup
from jitcache.cli import entries
from jitcache.cli.output import json_option, print_json, say, table
from jitcache.templates import search


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """List the operators, the templates on JITCACHE_PATH, and the cache's entries."""
    operators, templates = lookup.builtins(), search.on_path()
    stored = sorted(map(entries.summary, entries.stored()), key=lambda e: (e["name"], e["entry"], e["target"]))
    if as_json:
        listed = [{"name": name, "path": path} for name, path in templates.items()]
        print_json({"operators": list(operators), "templates": listed, "entries": stored})
        return
    say("Operators:")
    table([[name, (operator.__doc__ or "").partition("\n")[0]] for name, operator in operators.items()])
    if templates:
        say("\nTemplates:")
        table(list(templates.items()))
    say("\nCached:" if stored else "\nThe cache is empty. `jitcache warmup` fills it.")
    table(entries.rows(stored))
