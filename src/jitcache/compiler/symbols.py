"""The kernels and variables that a compile has produced, and what each kernel does to them, read from the PTX.

The compiler is asked, and not the source, so that macros and `#if` count.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from jitcache.templates import scan

_KERNEL = re.compile(r"^(?:\.\w+ )*\.entry ([\w$]+)", re.MULTILINE)
_VARIABLE = re.compile(r"^(?:\.visible |\.weak )?\.(global|const) (?:\S+ )*?([A-Za-z_][\w$]*)(?:\[| =|;)", re.MULTILINE)
_QUALIFIED = re.compile(r"\b__(?:device|constant|managed)__\b[^;{]*")
_UNNAMED_SCOPES = ("_GLOBAL__N_", "_INTERNAL_")
_HEAD = r"^(?:\.\w+ +)*\.(?:entry|func) "
# A closing brace does not end a body, since inline assembly has them too.
_FUNCTION = re.compile(rf"(?ms){_HEAD} *(?:\([^)]*\) *)?([\w$]+)[^;{{]*(\{{.*?)(?={_HEAD}|^\s*\.section|\Z)")
_NAME = re.compile(r"[%\w$]+")
_INSTRUCTION = re.compile(r"(?<=[;{}\n])\s*(?:@\S+\s+)?([a-z]+)\S*\s+([^;]*);")
_READS = ("ld", "ldu", "setp", "prefetch", "isspacep")
_LONGEST_NAME = 200
_WRITES = ("st", "atom", "red", "cp", "wmma")


def kernels(ptx: str) -> list[str]:
    """The kernels that a name alone identifies: neither templates nor overloads."""
    counts = Counter(filter(None, map(demangle, _KERNEL.findall(ptx))))
    return [name for name, count in counts.items() if count == 1]


def variables(ptx: str, texts: Iterable[str]) -> list[str]:
    """The variables that `texts` declare in device memory. The PTX also has libraries' constants and static members."""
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
    """The state space, "global" or "const", by the symbol of each variable that has a C++ name."""
    return {symbol: space for space, symbol in _VARIABLE.findall(ptx) if demangle(symbol)}


def struct_sizes(ptx: str, symbol: str) -> dict[int, int]:
    """The size that a kernel's code gives each parameter which is a struct, by its index."""
    found = re.findall(rf"\.b8 {re.escape(symbol)}_param_(\d+)\[(\d+)\]", ptx)
    return {int(index): int(size) for index, size in found}


def has_initialiser(ptx: str, symbol: str) -> bool:
    return re.search(rf" {re.escape(symbol)}(?:\[\d+\])? =", ptx) is not None


def readable(symbol: str) -> str:
    """A symbol for a message, as `c++filt` would print it, but without parameters. A long one loses its middle."""
    import ctypes

    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return symbol
    library.__cxa_demangle.restype = ctypes.c_void_p
    if symbol.startswith("_Z") and (
        address := library.__cxa_demangle(symbol.encode(errors="replace"), None, None, None)
    ):
        text = ctypes.string_at(address).decode(errors="replace").replace("(anonymous namespace)::", "")
        library.free(ctypes.c_void_p(address))
        symbol = re.sub(r"^void |\([^()]*\)$", "", text)
    return symbol if len(symbol) <= _LONGEST_NAME else f"{symbol[: _LONGEST_NAME - 45]} ... {symbol[-40:]}"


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


class Effects(NamedTuple):
    """What a kernel does that its signature does not show."""

    syncs_grid: bool
    variables: dict[str, bool]  # the symbol of each one that it uses, and whether it may write it


def effects_of(ptx: str, symbol: str) -> Effects:
    variables = variable_spaces(ptx)
    if not variables and "%envreg" not in ptx:
        return Effects(False, {})
    bodies = reachable(ptx, symbol)
    code = "\n".join(bodies)
    names = set(_NAME.findall(code))
    # A grid barrier finds its counter through two environment registers, and traps if there is none.
    syncs_grid = names >= {"%envreg1", "trap", "atom"}
    used = {each: space for each, space in variables.items() if each in names}
    return Effects(
        syncs_grid,
        {each: space == "global" and any(_may_write(body, each) for body in bodies) for each, space in used.items()},
    )


def reachable(ptx: str, symbol: str) -> list[str]:
    """The bodies of a kernel and of the functions that it calls."""
    unvisited, names, bodies = dict(_FUNCTION.findall(re.sub("//.*", "", ptx))), [symbol], []
    for name in names:
        if body := unvisited.pop(name, None):
            bodies.append(body)
            names += unvisited.keys() & _NAME.findall(body)
    return bodies


def _may_write(body: str, variable: str) -> bool:
    """Follow the variable's address through registers. To store it, or to pass it to a function, counts as a write."""
    if variable not in body:
        return False
    instructions = [(opcode, _NAME.findall(operands)) for opcode, operands in _INSTRUCTION.findall(body)]
    addresses, known = {variable}, 0
    while known < len(addresses):
        known = len(addresses)
        for opcode, operands in instructions:
            if opcode not in _READS and not addresses.isdisjoint(operands):
                if opcode in _WRITES:
                    return True
                addresses.add(operands[0])
    return False
