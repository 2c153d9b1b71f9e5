"""The C++ names of the kernels and variables that a compile has produced, read from its PTX.

The compiler is asked, and not the source, so that macros and `#if` count.
"""

import re
from collections import Counter
from collections.abc import Iterable

from jitcache.templates import scan

_KERNEL = re.compile(r"^(?:\.\w+ )*\.entry ([\w$]+)", re.MULTILINE)
_VARIABLE = re.compile(r"^(?:\.visible |\.weak )?\.(global|const) (?:\S+ )*?([A-Za-z_][\w$]*)(?:\[| =|;)", re.MULTILINE)
_QUALIFIED = re.compile(r"\b__(?:device|constant|managed)__\b[^;{]*")
_UNNAMED_SCOPES = ("_GLOBAL__N_", "_INTERNAL_")


def kernels(ptx: str) -> list[str]:
    """Those that a name alone identifies: neither templates nor overloads."""
    counts = Counter(filter(None, map(demangle, _KERNEL.findall(ptx))))
    return [name for name, count in counts.items() if count == 1]


def variables(ptx: str, texts: Iterable[str]) -> list[str]:
    """Those that `texts` declare in device memory. The PTX also has every library's constants and static members."""
    code = "\n".join(scan.blank(text) for text in texts if _QUALIFIED.search(text))
    declared = set(re.findall(r"\w+", " ".join(_QUALIFIED.findall(code))))
    classes = set(re.findall(r"\b(?:struct|class|union)\s+(?:\w+\s*\([^)]*\)\s*)*(\w+)", code))
    namespaces = set(re.findall(r"\w+", code)) - classes
    found = []
    for symbol, space in variable_spaces(ptx).items():
        *scopes, name = demangle(symbol).split("::")
        if (space == "const" or name in declared) and namespaces.issuperset(scopes):
            found.append("::".join([*scopes, name]))
    return found


def variable_spaces(ptx: str) -> dict[str, str]:
    """For the symbol of each variable that has a C++ name, "global" or "const"."""
    return {symbol: space for space, symbol in _VARIABLE.findall(ptx) if demangle(symbol)}


def has_initialiser(ptx: str, symbol: str) -> bool:
    return re.search(rf" {re.escape(symbol)}(?:\[\d+\])? =", ptx) is not None


def demangle(symbol: str) -> str:
    """The qualified name behind a symbol. It is empty for an instance of a template, and for a local static."""
    if not symbol.startswith("_Z"):
        return symbol
    is_nested = symbol.startswith("_ZN")
    rest, parts = symbol[2 + is_nested :], []
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
        if not is_nested:
            break
    if rest.startswith("I") or (is_nested and not rest.startswith("E")):
        return ""
    return "::".join(part for part in parts if not part.startswith(_UNNAMED_SCOPES))
