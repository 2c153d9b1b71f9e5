"""Find the places where a source names a header."""

import functools
import re
from typing import NamedTuple

from jitcache.templates import scan

_SPACE = r"(?:[^\S\n]|\\\n)*+"
_REFERENCE = re.compile(
    rf"^{_SPACE}(?:#|%:){_SPACE}(?P<directive>include_next|include|import|embed)\b{_SPACE}"
    rf"|\b__has_include{_SPACE}\({_SPACE}",
    re.MULTILINE,
)
_OPERAND = re.compile(r'"([^"\n]+)"|<([^>\n]+)>')
_SPLIT_DIRECTIVE = re.compile(rf"^{_SPACE}(?:#|%:){_SPACE}[a-z]+\\\n[a-z]", re.MULTILINE)


class Reference(NamedTuple):
    """The operand of an `#include` or a `__has_include`."""

    start: int
    end: int
    header: str | None  # None where a macro names it
    quoted: bool = False
    host_only: bool = False  # behind `#ifndef __CUDACC_RTC__`
    unsupported_reason: str | None = None


@functools.lru_cache(maxsize=4096)
def references(source: str) -> tuple[Reference, ...]:
    code = scan.blank(source)
    found = []
    for match in _REFERENCE.finditer(code):
        start = match.end()
        if match["directive"] not in (None, "include"):
            reason = f"#{match['directive']} is not supported. Use #include."
            found.append(Reference(start, start, None, unsupported_reason=reason))
        elif operand := _OPERAND.match(source, start):
            header = (operand[1] or operand[2]).replace("\\", "/")
            found.append(Reference(start, operand.end(), header, quoted=bool(operand[1])))
        elif match["directive"]:
            found.append(Reference(start, scan.end_of_line(code, start), None))
    for split in _SPLIT_DIRECTIVE.finditer(code):
        reason = "write the directive's name on one line."
        found.append(Reference(split.end(), split.end(), None, unsupported_reason=reason))
    guarded = scan.host_only(code)
    found.sort(key=lambda each: each.start)
    return tuple(each._replace(host_only=any(each.start in span for span in guarded)) for each in found)
