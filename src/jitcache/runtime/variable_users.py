"""Refuse a kernel from `get` whose variables would not behave as they do under nvcc.

Such a kernel is loaded alone, with its own copy of its file's variables, which nothing else can read or write.
"""

import re
from typing import NamedTuple

from jitcache.compiler import symbols
from jitcache.errors import LaunchError
from jitcache.runtime.function import Function
from jitcache.templates import scan
from jitcache.templates.template import Source, label


class Use(NamedTuple):
    name: str
    symbol: str
    is_written: bool
    is_unset: bool = False  # it is a `__constant__` with no initialiser


class VariableUsers:
    """Who has used each variable of each file, in one context."""

    def __init__(self) -> None:
        self._users: dict[object, dict[tuple[str, bool], Source]] = {}  # by variable; then by user, and if it writes
        self._added: set[Function] = set()

    def add_kernel(self, source: Source, function: Function) -> None:
        if function not in self._added:
            for use in used_by(source, function):
                self._add(source, use)
            self._added.add(function)

    def add_host(self, source: Source, name: str, is_written: bool) -> None:
        self._add(source, Use(name, "", is_written))

    def _add(self, source: Source, use: Use) -> None:
        filename = source.unit.filename
        if use.is_unset and not source.entries:
            raise LaunchError(
                f"{source.entry} reads the __constant__ {use.name} of {filename}, which nothing can set for a kernel "
                "that is loaded alone. Take the kernel from jitcache.module, and set the variable with its write()."
            )
        users = self._users.setdefault((*source.unit.files.items(), source.options, use.name), {})
        for (name, writes), other in list(users.items()):
            if name != label(source) and (writes or use.is_written) and not (source.entries and other.entries):
                raise LaunchError(
                    f"{label(source)} and {name} both use the variable {use.name} of {filename}, but each is loaded "
                    "with its own copy of it. Take all the kernels that share it from one jitcache.module."
                )
        users[label(source), use.is_written] = source


def used_by(source: Source, function: Function) -> list[Use]:
    """The variables of the source's own files that the function uses, but for those that are declared const."""
    if not function.effects.variables:
        return []
    ptx, texts = function.artifact.ptx, source.unit.files.values()
    declared, spaces = symbols.variables(ptx, texts), symbols.variable_spaces(ptx)
    code, uses = "\n".join(map(scan.blank, texts)), []
    for symbol, is_written in function.effects.variables.items():
        if (name := symbols.demangle(symbol)) not in declared:
            continue
        # The PTX tells neither what is const, nor an initialiser of zeros from none.
        pattern = rf"([^;{{}}()\n]*)\b{name.rpartition('::')[2]}\b\s*(?:\[[^\]]*\]\s*)*([=,;{{(])"
        qualifiers, follower = match.groups() if (match := re.search(pattern, code)) else ("", ";")
        if not re.search(r"\bconst(?:expr)?\b[^*]*$", qualifiers):
            is_unset = spaces[symbol] == "const" and follower in ",;" and not symbols.has_initialiser(ptx, symbol)
            uses.append(Use(name, symbol, is_written, is_unset))
    return uses
