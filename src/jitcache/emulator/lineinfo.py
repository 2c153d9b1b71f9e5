"""Where in the source each line of PTX came from, by its `.file` and `.loc` directives."""

import bisect
import re

_FILE = re.compile(r'^[ \t]*\.file\s+(\d+)\s+"((?:\\.|[^"\\])*)"', re.MULTILINE)
_LOC = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")


class LineInfo:
    def __init__(self, text: str) -> None:
        files = {number: re.sub(r'\\(["\\])', r"\1", name) for number, name in _FILE.findall(text)}
        self._lines: list[int] = []
        self._origins: list[str | None] = []
        latest: dict[tuple[str, ...], str | None] = {}  # by file, line and column; a call site comes before its callee
        for number, line in enumerate(text.split("\n") if files else (), 1):
            if match := _LOC.match(line):
                place, site = match.groups()[:3], match.groups()[3:]
                chain = [_named(files, place), latest.get(site) or _named(files, site)]
                latest[place] = ", inlined at ".join(filter(None, chain)) or None
                self._lines.append(number)
                self._origins.append(latest[place])

    def origin(self, line: int, function_line: int) -> str | None:
        """`file:line`, followed by the calls that it was inlined at."""
        index = bisect.bisect(self._lines, line) - 1
        return self._origins[index] if index >= 0 and self._lines[index] > function_line else None


def _named(files: dict[str, str], place: tuple[str, ...]) -> str | None:
    """Line 0 marks code that belongs to no one line."""
    file, line, _ = place
    return f"{files[file]}:{line}" if file in files and line != "0" else None
