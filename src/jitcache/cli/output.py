"""How commands print. Names and sources are users' text, so none of it is read as markup or control codes."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

import click

from jitcache import log
from jitcache.errors import ArgumentError, TemplateError
from jitcache.wording import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def say(text: str = "", err: bool = False, colour: str | None = None) -> None:
    if err:
        log.to_stderr(printable(text))
        return
    shown = _encodable(text)
    click.echo(click.style(shown, colour, bold=True) if colour and not os.environ.get("NO_COLOR") else shown)


def _encodable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def complain(problem: object) -> None:
    say(f"error: {problem}", err=True)


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


def table(rows: Sequence[Sequence[object]]) -> None:
    """Plain columns that are never wrapped or cut, so that they can be searched and copied."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def coloured_table(headings: Sequence[str], rows: Sequence[Sequence[str]], colours: Mapping[str, str]) -> None:
    """On a terminal, a ruled table whose cells are coloured by their text. Elsewhere, plain columns."""
    if not sys.stdout.isatty():
        table([headings, *rows])
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    ruled = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        ruled.add_row(*(Text(_encodable(cell), colours.get(cell, "")) for cell in row))
    Console().print(ruled)


@contextlib.contextmanager
def as_usage() -> Iterator[None]:
    """A name or a parameter that the user typed and no template has is wrong usage."""
    try:
        yield
    except TemplateError as error:
        raise ArgumentError(error.args[0]) from None
