"""Just enough reading of C++ to skip comments and host-only code, and to find includes and kernels."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

_COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])*
      | /\*.*?(?:\*/|\Z)
      | R"([^\s()\\]{0,16})\(.*?(?:\)\1"|\Z)
      | "(?:\\.|[^"\\\n])*"
      | '(?:\\.|[^'\\\n]){1,4}'""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = r"(?m)^[ \t]*#(?:\\\n|[^\n])*"
_SPACE = r"(?:[^\S\n]|\\\n)*+"
_REFERENCE = (
    rf"(?m)^{_SPACE}(?:#|%:){_SPACE}(?P<directive>include_next|include|import|embed)\b{_SPACE}"
    rf"|\b__has_include{_SPACE}\({_SPACE}"
)
HAS_INCLUDE = re.compile(r'\b__has_include[ \t]*\([ \t]*["<]([^">\n]+)[">][ \t]*\)')
_OPERAND = r'"([^"\n]+)"|<([^>\n]+)>'
_SPLIT_DIRECTIVE = rf"(?m)^{_SPACE}(?:#|%:){_SPACE}[a-z]+\\\n[a-z]"
GUARD = "__CUDACC_RTC__"  # NVRTC defines it, and nvcc does not
_CONDITIONAL = r"(?m)^[ \t]*#[ \t]*(if|ifdef|ifndef|elif|elifdef|elifndef|else|endif)\b((?:\\\n|[^\n])*)"
_TOKEN = r"[\w$]+|::|\S"
_ATTRIBUTES = ("__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__attribute__", "__block_size__")
_TYPE_WORDS = ("const", "volatile", "__restrict__", "__restrict", "int", "long", "short", "char", "unsigned")


class Reference(NamedTuple):
    """The operand of an `#include` or a `__has_include`."""

    start: int
    end: int
    header: str | None  # None where a macro names it
    quoted: bool = False
    host_only: bool = False  # behind `#ifndef __CUDACC_RTC__`
    unsupported_reason: str | None = None


class Declaration(NamedTuple):
    name: str  # with its namespaces
    parameters: tuple[str, ...]  # their names; empty where one has none


def blank(text: str, literals: bool = True) -> str:
    """`text` with comments, and the insides of literals, turned to spaces, so offsets still agree."""

    def spaces(match: re.Match[str]) -> str:
        size = len(match[0])
        if match[0][0] == "/":
            return " " * size
        return '"' + " " * (size - 2) + '"' if literals else match[0]

    return _COMMENT_OR_LITERAL.sub(spaces, text)


@functools.lru_cache(maxsize=4096)
def references(source: str) -> tuple[Reference, ...]:
    """Each place where `source` names a header, in order."""
    code = blank(source)
    found = []
    for match in re.finditer(_REFERENCE, code):
        start = match.end()
        if match["directive"] not in (None, "include"):
            reason = f"#{match['directive']} is not supported. Use #include."
            found.append(Reference(start, start, None, unsupported_reason=reason))
        elif operand := re.compile(_OPERAND).match(source, start):
            header = (operand[1] or operand[2]).replace("\\", "/")
            found.append(Reference(start, operand.end(), header, quoted=bool(operand[1])))
        elif match["directive"]:
            found.append(Reference(start, end_of_line(code, start), None))
    for split in re.finditer(_SPLIT_DIRECTIVE, code) if "\\\n" in code else ():
        reason = "write the directive's name on one line."
        found.append(Reference(split.end(), split.end(), None, unsupported_reason=reason))
    guarded = host_only(code)
    found.sort(key=lambda each: each.start)
    return tuple(each._replace(host_only=any(each.start in span for span in guarded)) for each in found)


def end_of_line(code: str, position: int) -> int:
    """Where the line ends, with its continuations."""
    while (position := code.find("\n", position)) > 0 and code[position - 1] == "\\":
        position += 1
    return position if position >= 0 else len(code)


def host_only(code: str) -> list[range]:
    """The branches of blanked `code` that NVRTC never takes, because they are for where its macro is not defined."""
    if GUARD not in code:
        return []
    spans = []
    groups: list[tuple[int | None, bool]] = []  # for each open #if: where its dead branch starts; one is taken
    for match in re.finditer(_CONDITIONAL, code):
        directive, is_taken = match[1], False
        if not directive.startswith("if") and groups:
            start, is_taken = groups.pop()
            if start is not None:
                spans.append(range(start, match.start()))
        if directive != "endif":
            value = _under_nvrtc(directive, match[2])
            groups.append((match.end() if is_taken or value is False else None, is_taken or value is True))
    return spans


def _under_nvrtc(directive: str, condition: str) -> bool | None:
    """The value of a condition, where the guard macro alone settles it."""
    if GUARD not in condition:
        return None
    condition = re.sub(r"[\s\\]", "", condition)
    if directive.endswith("def"):
        return not directive.endswith("ndef") if condition == GUARD else None
    condition = condition.replace(f"defined({GUARD})", "@").replace(f"defined{GUARD}", "@")
    condition = re.sub(r"^\(([^()]*)\)$", r"\1", condition.replace("(@)", "@").replace("(!@)", "!@"))
    while (flatter := re.sub(r"\([^()]*\)", "x", condition)) != condition:
        condition = flatter
    alternatives = [] if "?" in condition else condition.split("||")
    if "@" in alternatives:
        return True
    return False if alternatives and all("!@" in each.split("&&") for each in alternatives) else None


def undefines_guard(text: str) -> bool:
    return "undef" in text and re.search(rf"undef\s+{GUARD}", text) is not None


def device_code(text: str) -> str:
    """Blank the comments and literals of `text`, and its host-only branches too."""
    code = blank(text)
    for span in () if undefines_guard(code) else host_only(code):
        code = code[: span.start] + " " * (len(span) - 1) + code[span.stop - 1 :]  # the next directive keeps its line
    return code


def kernels(text: str) -> list[Declaration]:
    """The `__global__` functions that are written out in `text`. Those made by macros are not seen."""
    tokens = re.findall(_TOKEN, re.sub(_DIRECTIVE, "", device_code(text)))
    found: dict[str, Declaration] = {}
    scopes: list[str] = []  # one for each open brace; empty unless it opens a named namespace
    statement = 0
    for position, token in enumerate(tokens):
        if token == "{":
            words = tokens[statement:position]
            scopes.append("".join(words[words.index("namespace") + 1 :]) if "namespace" in words else "")
        elif token == "}" and scopes:
            scopes.pop()
        elif token == "__global__" and (kernel := _declaration(tokens, position)):
            name = "::".join([*filter(None, scopes), kernel.name])
            found[name] = kernel._replace(name=name)
        if token in ("{", "}", ";"):
            statement = position + 1
    return list(found.values())


def kernels_in(texts: Iterable[str]) -> list[Declaration]:
    return [kernel for text in texts if "__global__" in text for kernel in kernels(text)]


def _declaration(tokens: list[str], position: int) -> Declaration | None:
    while position < len(tokens) and tokens[position] not in ("{", ";"):
        if tokens[position] == "(":
            name = tokens[position - 1]
            groups, position = _split_at_commas(tokens, position)
            if name not in _ATTRIBUTES:
                names = tuple(_parameter_name(group) for group in groups if group and group != ["void"])
                return Declaration(name, names) if name.isidentifier() else None
        position += 1
    return None


def _split_at_commas(tokens: list[str], opening: int) -> tuple[list[list[str]], int]:
    """The top-level tokens of each item in a parenthesised list, and where the list closes."""
    groups: list[list[str]] = [[]]
    brackets = angles = 0
    for position in range(opening, len(tokens)):
        token = tokens[position]
        brackets += (token in ("(", "[")) - (token in (")", "]"))
        if brackets == 0:
            return groups, position
        if brackets == 1 and token not in ("(", ")", "]"):
            angles += (token == "<") - (token == ">")
            if angles == 0 and token == ",":
                groups.append([])
            elif angles == 0:
                groups[-1].append(token)
    return groups, len(tokens)


def _parameter_name(tokens: list[str]) -> str:
    if "=" in tokens:
        tokens = tokens[: tokens.index("=")]
    named = len(tokens) > 1 and tokens[-1].isidentifier() and tokens[-1] not in _TYPE_WORDS
    return tokens[-1] if named else ""
