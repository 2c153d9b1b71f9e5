"""How commands print. Names and sources are users' text, so none of it is read as markup or control codes."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence

import click

from jitcache import log
from jitcache.errors import ArgumentError, TemplateError
from jitcache.wording import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def say(text: str = "", err: bool = False, colour: str | None = None) -> None:
    if err:
        log.to_stderr(printable(text))
    else:
        click.echo(_coloured(printable(text), colour))


def _coloured(text: str, colour: str | None) -> str:
    """click removes the colour again unless it writes to a terminal."""
    return click.style(text, colour, bold=True) if colour and not os.environ.get("NO_COLOR") else text


def complain(problem: object) -> None:
    say(f"error: {problem}", err=True)


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


def table(rows: Sequence[Sequence[object]], colours: Mapping[str, str] = {}) -> None:
    """Print columns that are never wrapped or cut, so that they can be searched. `colours` goes by a cell's text."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (_coloured(cell.ljust(width), colours.get(cell)) for cell, width in zip(row, widths, strict=True))
        click.echo(f"  {'  '.join(padded)}".rstrip())


@contextlib.contextmanager
def as_usage() -> Iterator[None]:
    """A name or a parameter that the user typed and no template has is wrong usage."""
    try:
        yield
    except TemplateError as error:
        raise ArgumentError(error.args[0]) from None
