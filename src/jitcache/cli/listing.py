"""`jitcache list`"""

from typing import Any

import click

from jitcache import lookup
from jitcache.cli import entries
from jitcache.cli.output import json_option, print_json, say, table
from jitcache.compiler import gpus
from jitcache.compiler.gpus import DeviceCaps
from jitcache.compiler.target import Target, spellings
from jitcache.errors import UnsupportedDeviceError
from jitcache.ops.framework.operator import FIRST_SM
from jitcache.ops.framework.variants import why_never_selected
from jitcache.templates import finder


@click.command("list")
@click.option("--arch", multiple=True, metavar="A", help="Instead, show what each operator would choose on this GPU.")
@json_option
def command(arch: tuple[str, ...], as_json: bool) -> None:
    """List operators, templates and cache entries."""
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
    by_operator: dict[tuple[str, str], dict[str, list[tuple[str, ...]]]] = {}
    for each in choices:
        chosen = f"for calls that are {' and '.join(each['when'])}" if each["when"] else "for any other call"
        line = (
            "passed over" if each["passed_over"] else "chosen",
            each["kernel"],
            each["variant"],
            each["passed_over"] or chosen,
        )
        settings = " ".join(f"{name}={value}" for name, value in each["settings"].items() if name != "dtype")
        where = f"{each['target']} ({each['gpu']})" if each["gpu"] else each["target"]
        by_operator.setdefault((each["operator"], where), {}).setdefault(settings, []).append(line)
    for (name, where), by_settings in by_operator.items():
        alike = len({tuple(lines) for lines in by_settings.values()}) == 1
        for settings, lines in list(by_settings.items())[: 1 if alike else None]:
            say(f"{name} on {where}" + ("" if alike else f", {settings}"))
            table(list(dict.fromkeys(lines)))
