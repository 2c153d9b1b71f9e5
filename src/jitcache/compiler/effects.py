"""What a kernel does that its signature does not show, read from its PTX."""

import re
from typing import NamedTuple

from jitcache.compiler import symbols

_HEAD = r"^(?:\.\w+ +)*\.(?:entry|func) "
# A closing brace does not end a body, since inline assembly has them too.
_FUNCTION = re.compile(rf"(?ms){_HEAD} *(?:\([^)]*\) *)?([\w$]+)[^;{{]*(\{{.*?)(?={_HEAD}|^\s*\.section|\Z)")
_NAME = re.compile(r"[%\w$]+")
_INSTRUCTION = re.compile(r"(?<=[;{}\n])\s*(?:@\S+\s+)?([a-z]+)\S*\s+([^;]*);")
_READS = ("ld", "ldu", "setp", "prefetch", "isspacep")
_WRITES = ("st", "atom", "red", "cp", "wmma")


class Effects(NamedTuple):
    syncs_grid: bool
    variables: dict[str, bool]  # the symbol of each one that it uses, and whether it may write it


def effects_of(ptx: str, symbol: str) -> Effects:
    variables = symbols.variable_spaces(ptx)
    if not variables and "%envreg" not in ptx:
        return Effects(False, {})
    bodies = _reachable(ptx, symbol)
    code = "\n".join(bodies)
    names = set(_NAME.findall(code))
    # A grid barrier finds its counter through two environment registers, and traps if there is none.
    syncs_grid = names >= {"%envreg1", "trap", "atom"}
    used = {each: space for each, space in variables.items() if each in names}
    return Effects(
        syncs_grid,
        {each: space == "global" and any(_may_write(body, each) for body in bodies) for each, space in used.items()},
    )


def _reachable(ptx: str, symbol: str) -> list[str]:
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
