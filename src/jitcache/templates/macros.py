"""Predict the headers that `#include MACRO` may name, without evaluating any `#if`.

Each definition of a macro is tried. A header that is not predicted is not passed to the compiler, so a wrong answer
here can fail a compile, but cannot make a cubin stale.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache.templates import scan

_MAX_EXPANSIONS = 256  # of one operand, or of one argument
_MAX_STEPS = 20_000
_MAX_DEPTH = 100
_DEFINE = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?")
_TOKEN = re.compile(r'"[^"\n]*"|\w+|##|\S')

Tokens = tuple[str, ...]


class _Macro(NamedTuple):
    parameters: Tokens | None  # None unless it is function-like
    body: str


def headers(operand: str, sources: Iterable[str]) -> list[tuple[str, bool]]:
    """Each header that `operand` can name under the `#define`s of `sources`, with whether it is in quotes."""
    expansions = _Expander([_definitions(source) for source in sources]).expand(_tokens(operand), frozenset(), 0)
    spellings = sorted({"".join(tokens) for tokens in itertools.islice(expansions, _MAX_EXPANSIONS)})
    return [(each[1:-1], each[0] == '"') for each in spellings if re.fullmatch(r'"[^"]+"|<[^>]+>', each)]


@functools.lru_cache(maxsize=4096)
def _definitions(source: str) -> Mapping[str, list[_Macro]]:
    if "define" not in source:
        return {}
    code = scan.blank(source, literals=False)
    found: dict[str, list[_Macro]] = {}
    for match in _DEFINE.finditer(code):
        parameters = None if match[2] is None else tuple(re.findall(r"\w+", match[2].replace("...", " __VA_ARGS__")))
        body = code[match.end() : scan.end_of_line(code, match.end())]
        found.setdefault(match[1], []).append(_Macro(parameters, body))
    return found


def _tokens(code: str) -> Tokens:
    return tuple(_TOKEN.findall(scan.blank(code, literals=False).replace("\\\n", "")))


class _Expander:
    def __init__(self, tables: Sequence[Mapping[str, list[_Macro]]]) -> None:
        self.tables = tables
        self.steps = 0

    def expand(self, tokens: Tokens, active: frozenset[str], depth: int) -> Iterator[Tokens]:
        """Each way to expand `tokens`. A macro in `active` is being expanded, and so is left as it is."""
        self.steps += 1
        if self.steps > _MAX_STEPS or depth > _MAX_DEPTH:
            return
        for position, token in enumerate(tokens):
            macros = [] if token in active else [macro for table in self.tables for macro in table.get(token, ())]
            if not macros:
                continue
            before, after = tokens[:position], tokens[position + 1 :]
            for macro in dict.fromkeys(macros):
                arguments, rest = ([], after) if macro.parameters is None else _arguments(after)
                for body in self._substitute(macro, arguments, active, depth + 1):
                    for head in self.expand(body, active | {token}, depth + 1):
                        yield from (before + head + tail for tail in self.expand(rest, active, depth + 1))
            # Its definitions may all be in dead branches.
            yield from ((*before, token, *tail) for tail in self.expand(after, active, depth + 1))
            return
        yield tokens

    def _substitute(
        self, macro: _Macro, arguments: list[Tokens], active: frozenset[str], depth: int
    ) -> Iterator[Tokens]:
        written = dict(zip(macro.parameters or (), arguments, strict=False))
        choices = [itertools.islice(self.expand(each, active, depth), _MAX_EXPANSIONS) for each in written.values()]
        body = _tokens(macro.body)
        for choice in itertools.islice(itertools.product(*choices), _MAX_EXPANSIONS):
            expanded = dict(zip(written, choice, strict=True))
            result: list[str] = []
            for previous, token, following in zip(("", *body), body, (*body[1:], ""), strict=False):
                pieces = (written if {previous, following} & {"#", "##"} else expanded).get(token, (token,))
                if previous == "#":
                    result.append(f'"{"".join(pieces)}"')
                elif previous == "##" and result and pieces:
                    result[-1:] = [result[-1] + pieces[0], *pieces[1:]]
                elif token not in ("#", "##"):
                    result += pieces
            yield tuple(result)


def _arguments(tokens: Tokens) -> tuple[list[Tokens], Tokens]:
    """The arguments in the parentheses that `tokens` start with, and what follows them."""
    arguments, start, depth = [], 1, 0
    for position, token in enumerate(tokens):
        depth += (token == "(") - (token == ")")
        if depth == 0 or (depth == 1 and token == ","):
            arguments.append(tokens[start:position])
            start = position + 1
        if depth == 0:
            break
    return arguments, tokens[start:]
