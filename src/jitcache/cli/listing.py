"""`jitcache list`"""

import sys
from typing import Any

import click

from jitcache import lookup
from jitcache.cli import entries, remote
from jitcache.cli.output import json_option, paged_table, print_json, print_json_list, say, table
from jitcache.compiler import gpus
from jitcache.compiler.gpus import DeviceCaps
from jitcache.compiler.target import Target, spellings
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.framework.operator import FIRST_SM
from jitcache.ops.framework.variants import why_never_selected
from jitcache.templates import finder
from jitcache.wording import plural


@click.command("list")
@click.option("--arch", multiple=True, metavar="A", help="Instead, show what each operator would choose on this GPU.")
@remote.option
@json_option
def command(arch: tuple[str, ...], is_remote: bool, as_json: bool) -> None:
    """List operators, templates and cache entries."""
    if is_remote:
        if arch:
            raise click.UsageError("--arch shows the operators' choices, which no remote has a part in.")
        _list_remote(as_json)
        return
    if arch:
        choices = [row for typed in spellings(arch) for row in _choices(str(typed))]
        print_json({"choices": choices}) if as_json else _print_choices(choices)
        return
    operators, templates = lookup.builtins(), finder.on_path()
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


def _list_remote(as_json: bool) -> None:
    """Print the entries in the server's order, since sorting would have to hold them all."""
    where = remote.tier().where
    is_scrolling = sys.stdout.isatty()  # the rows then show the progress, and would tear a bar
    summaries = (entries.summary(hit) for hit, _ in remote.stored(None if is_scrolling else "listing"))
    if as_json:
        print_json_list("entries", summaries)
    else:
        count = paged_table(row for summary in summaries for row in entries.rows([summary]))
        say(f"{plural(count, 'entry', 'entries')} in {where}.")


def _choices(gpu: str) -> list[dict[str, Any]]:
    sm = Target.parse(gpu).sm
    if sm < FIRST_SM:
        raise UnsupportedDeviceError(f"the operators need sm_{FIRST_SM} or later, not sm_{sm}.")
    return [
        {
            "target": f"sm_{sm}",
            "gpu": gpu if gpus.sm_of(gpu) else None,
            "operator": name,
            "settings": settings,
            "kernel": variant.template,
            "variant": variant.label,
            "when": list(variant.when),
            "passed_over": why_never_selected(variant, candidates, DeviceCaps.of(sm, gpu)),
        }
        for name, operator in lookup.builtins().items()
        for settings in operator.combinations({})
        for candidates in operator.candidates(**settings)
        for variant in candidates
    ]


def _print_choices(choices: list[dict[str, Any]]) -> None:
    """Print each operator's variants. Settings that choose alike are shown once."""
    by_operator: dict[tuple[str, str], dict[tuple[Any, ...], list[tuple[str, ...]]]] = {}
    for each in choices:
        chosen = f"for calls that are {' and '.join(each['when'])}" if each["when"] else "for any other call"
        line = (
            "passed over" if each["passed_over"] else "chosen",
            each["kernel"],
            each["variant"],
            each["passed_over"] or chosen,
        )
        settings = tuple((name, str(value)) for name, value in each["settings"].items() if name != "dtype")
        where = f"{each['target']} ({each['gpu']})" if each["gpu"] else each["target"]
        by_operator.setdefault((each["operator"], where), {}).setdefault(settings, []).append(line)
    for (name, where), by_settings in by_operator.items():
        alike: dict[tuple[Any, ...], dict[str, dict[str, None]]] = {}  # each setting's values, by the lines they give
        for settings, listed in by_settings.items():
            values = alike.setdefault(tuple(listed), {})
            for setting, value in settings:
                values.setdefault(setting, {})[value] = None
        for lines, values in alike.items():
            shown = " ".join(f"{setting}={','.join(each)}" for setting, each in values.items())
            say(f"{name} on {where}" + (f", {shown}" if len(alike) > 1 else ""))
            table(list(dict.fromkeys(lines)))
