"""Find out from a kernel's PTX which pointers in its structs it only reads through.

Few structs and accessors declare their inputs const, and autograd would take each of those to be overwritten. The
answer errs on one side: an address is followed through arithmetic, and any use of it but a load counts as a write.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jitcache.compiler import symbols

# After its braces, labels and predicate, a statement has an opcode, a first operand and the others.
_STATEMENT = re.compile(r"(?s)(?:[\s{}]|[\w$]+:(?!:)|@\S+)*+([a-z][\w.:]*)\s*(\{[^}]*\}|[^,]*),?(.*)")
_NAME = re.compile(r"[%\w$]+")
_FIXED_ADDRESS = re.compile(r"\[([%\w$]+)(?:\+(-?\d+))?\]")
_ALIAS = re.compile(r"(?:mov\.b64|mov\.u64|cvta\.param\.u64|add\.s64) ([%\w$]+)(?:, (-?\d+))?")
_ARITHMETIC = re.compile(r"(mov|cvta?|addc?|subc?|madc?|mul|selp|and|x?or|not|neg|sh[lrf]|shfl|prmt|bf[ie]|min|max)\.")
_LOAD = re.compile(r"ldu?\.")
_OTHER_READ = re.compile(r"setp|prefetch|isspacep|wmma\.load|cp\.async\.c[ag]\.shared")


class _Statement(NamedTuple):
    opcode: str  # empty for a declaration
    first: list[str]  # the names in its first operand, which is the result if it has one
    rest: str


def never_written(ptx: str, symbol: str, pointers: Sequence[Sequence[int]]) -> list[list[int]]:
    """Given the offsets of the pointers in each parameter, return those that the kernel surely never writes through."""
    statements = _statements(symbols.reachable(ptx, symbol)[0]) if any(pointers) else []
    definitions = Counter(name for each in statements for name in each.first)
    # By each name that stands for a fixed place in a parameter: that parameter's index, and the offset.
    places = {f"{symbol}_param_{index}": (index, 0) for index in range(len(pointers))}
    computed_from: dict[str, list[str]] = defaultdict(list)
    loaded_from: dict[str, list[str]] = defaultdict(list)
    parts, used = [], []  # each register that holds a part of a parameter; the names that some other instruction uses
    for opcode, first, rest in statements:
        if _LOAD.match(opcode) and (at := _FIXED_ADDRESS.fullmatch(rest)) and at[1] in places:
            (index, start), size = _moved(places, at), int(re.findall(r"\d+", opcode)[-1]) // 8
            parts += [(name, index, start + n * size, size) for n, name in enumerate(first)]
        elif _LOAD.match(opcode) or _ARITHMETIC.match(opcode):
            for name in first:
                (loaded_from if _LOAD.match(opcode) else computed_from)[name] += _NAME.findall(rest)
            alias = _ALIAS.fullmatch(f"{opcode} {rest}")
            if alias and alias[1] in places and len(first) == 1 and definitions[first[0]] == 1:
                places[first[0]] = _moved(places, alias)
        elif not _OTHER_READ.match(opcode):
            used += first + _NAME.findall(rest)
    reached = _with_sources(used, computed_from)
    # What is loaded from a parameter at an offset that is not known may be any of its pointers.
    addresses = _with_sources([each for name in reached for each in loaded_from[name]], computed_from)
    lost = {index for name, (index, _) in places.items() if name in reached or name in addresses}
    written = {(index, start + n) for name, index, start, size in parts if name in reached for n in range(size)}
    return [
        [at for at in offsets if index not in lost and written.isdisjoint((index, at + n) for n in range(8))]
        for index, offsets in enumerate(pointers)
    ]


def _moved(places: Mapping[str, tuple[int, int]], name_and_step: re.Match[str]) -> tuple[int, int]:
    index, offset = places[name_and_step[1]]
    return index, offset + int(name_and_step[2] or 0)


def _statements(body: str) -> list[_Statement]:
    texts = re.sub(r"(?m)^\s*\.loc\b.*", "", body).split(";")
    groups = (match.groups() if (match := _STATEMENT.match(each)) else ("", "", each) for each in texts)
    return [_Statement(opcode, _NAME.findall(first), rest.strip()) for opcode, first, rest in groups]


def _with_sources(names: Iterable[str], computed_from: Mapping[str, list[str]]) -> set[str]:
    found = set(names)
    pending = list(found)
    while pending:
        new = set(computed_from.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
