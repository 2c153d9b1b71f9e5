"""Put `#ifndef __CUDACC_RTC__` around host code: compile a copy, guard what the errors reveal, and repeat."""

import bisect
import codecs
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache.compiler import diagnostics, nvrtc
from jitcache.compiler.choice import Choice
from jitcache.compiler.host_code import HostCode
from jitcache.errors import CompileError, TemplateError
from jitcache.templates import includes, scan, text
from jitcache.templates.declarations import Directive, File
from jitcache.templates.template import EVERY_KERNEL, Source, Template

_OPEN, _CLOSE = f"#ifndef {scan.GUARD}", "#endif"
_INSTALLED = re.compile(r"^/usr/(local/)?(include|cuda[^/]*)/|/(site|dist)-packages/|/include/python3")


class Edit(NamedTuple):
    before: bytes
    after: bytes


class Outcome(NamedTuple):
    edits: dict[str, Edit]  # by real path
    failures: list[CompileError]  # of the files that do not compile even with the edits


def guard(paths: Sequence[str], include_dirs: Sequence[str], options: tuple[str, ...], choice: Choice) -> Outcome:
    """Find the guards that these files and their headers need. No file is changed."""

    def source_of(path: str, texts: Mapping[str, str]) -> Source:
        def read(each: str) -> str:
            return texts.get(os.path.realpath(each)) or text.read(each)

        unit = includes.gather(read(path), os.path.basename(path), path, include_dirs, read=read)
        source = Template.from_unit(unit).instantiate_module({}, [EVERY_KERNEL], options)
        return source._replace(unit=includes.with_defines(unit, source.options, read))

    units = [source_of(path, {}).unit for path in paths]
    for advice in (each for unit in units for each in diagnostics.about_include_dirs(unit)):
        raise TemplateError(advice)
    names = {os.path.realpath(path): name for unit in units for name, path in _editable_files(unit)}
    saved = {path: _read(path) for path in names}
    own_headers = [name.removeprefix(includes.PREFIX) for name in names.values()]
    host = HostCode({path: text.decode(data) for path, data in saved.items()}, own_headers)

    failing = []
    for path in paths:
        declared: list[str] = []
        while True:
            copies = {name: _with_guards(host.files[name].text, ranges, True) for name, ranges in _ranges(host)}
            source = source_of(path, copies)
            if (log := nvrtc.log_of_failure(source, choice, path, declared)) is None:
                break
            errors = diagnostics.errors_in(log, os.path.realpath)
            blamed = {name for error in errors for name, _ in error.places if name in host.files}
            included = {os.path.realpath(each) for _, each in _editable_files(source.unit)} & host.files.keys()
            if not host.find(errors, sorted(blamed or included)):
                failing.append(path)
                break

    edits = {name: Edit(saved[name], _edited(saved[name], ranges)) for name, ranges in _ranges(host)}
    guarded = {name: text.decode(edit.after) for name, edit in edits.items()}
    failures = []
    for path in failing:
        try:
            nvrtc.compile_program(source_of(path, guarded), choice, path, "", [])
        except CompileError as failure:
            failures.append(failure)
    return Outcome(edits, failures)


def _editable_files(unit: includes.Unit) -> Iterator[tuple[str, str]]:
    """The name and path of each file but for installed headers, which are the user's only if the main file is too."""
    is_installed = _INSTALLED.search(unit.paths[unit.filename])
    for name, path in unit.paths.items():
        if not includes.is_stand_in(unit, name) and (is_installed or not _INSTALLED.search(os.path.realpath(path))):
            yield name, path


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read()
    if data.startswith(text.UTF16_MARKS) and len(data) % 2:
        raise TemplateError(f"{path} starts as UTF-16 does, but has an odd number of bytes. Is it cut short?")
    return data


def _ranges(host: HostCode) -> Iterator[tuple[str, list[range]]]:
    """Each file that has host code, with what each of its guards encloses."""
    used = host.words_elsewhere() if host.spans else set()
    for name in sorted(host.spans):
        file = host.files[name]
        pieces = (piece for span in host.joined(name) for piece in _split(file, span.start, span.end, used))
        yield name, [_whole_lines(file, piece) for piece in pieces]


def _split(file: File, start: int, end: int, used: set[str]) -> Iterator[range]:
    """Leave out the directives that must not be hidden: the definition of a macro that other code uses, and each
    conditional that holds one of those, or that starts or ends outside.
    """
    kept: list[Directive] = []
    groups: list[list[Directive]] = []
    first, last = (bisect.bisect_left(file.directives, (position,)) for position in (start, end))
    for directive in file.directives[first:last]:
        if directive.name.startswith("if"):
            groups.append([directive])
        elif directive.name.startswith("el") or directive.name == "endif":
            (groups[-1] if groups else kept).append(directive)
            if groups and directive.name == "endif":
                group = groups.pop()
                kept += group if any(each.start > group[0].start for each in kept) else []
        elif directive.name in ("define", "undef") and used.intersection(re.findall(r"\w+", directive.operand)[:1]):
            kept.append(directive)
    for stop, resume, _, _ in [*sorted(itertools.chain(kept, *groups)), Directive(end, end, "", "")]:
        if code := re.compile(r"\S(?:.*\S)?", re.DOTALL).search(file.blanked, start, stop):
            yield range(*code.span())
        start = resume


def _whole_lines(file: File, piece: range) -> range:
    """Widen a range to its lines where no other code shares them, and to the comment just above a declaration."""
    code, start, end = file.blanked, piece.start, piece.stop
    if not code[(line := code.rfind("\n", 0, start) + 1) : start].strip():
        is_directive, start = code[start] == "#", line
        while not is_directive and (above := code.rfind("\n", 0, max(start - 1, 0)) + 1):
            if code[above:start].strip() or not file.text[above:start].lstrip().startswith(("//", "/*")):
                break
            start = above
    rest = re.compile(r"[ \t;]*(?:\n|\Z)").match(code, end)
    return range(start, rest.end() if rest else end)


def _with_guards(source: str, ranges: Iterable[range], keep_line_numbers: bool = False) -> str:
    """Insert the guards, with the line ending that is in use at each."""
    pieces, copied = [], 0
    for guarded in ranges:
        for position, directive in ((guarded.start, _OPEN), (guarded.stop, _CLOSE)):
            ending = re.compile("\r\n?|\n").search(source, max(position - 2, 0)) or re.search("\r\n?|\n", source)
            newline = ending[0] if ending else "\n"
            if keep_line_numbers and directive == _CLOSE:
                directive += f"\n#line {source.count(newline, 0, position) + 1}"
            starts_line = source[position - 1 : position] in ("", "\r", "\n")
            ends_file = position == len(source) and not starts_line
            pieces += [source[copied:position], newline * (not starts_line), directive, newline * (not ends_file)]
            copied = position
    return "".join([*pieces, source[copied:]])


def _edited(data: bytes, ranges: Iterable[range]) -> bytes:
    """A file's bytes with the guards, and no other change. The ranges count in the text that `text.decode` gives."""
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF8: "utf-8", b"": "utf-8"}
    mark, encoding = next(each for each in marks.items() if data.startswith(each[0]))
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    source = data.removeprefix(mark).decode(encoding, errors)
    pairs = [match.start() - count for count, match in enumerate(re.finditer("\r\n", source))]

    def as_saved(position: int) -> int:
        return position + bisect.bisect_left(pairs, position)

    guarded = _with_guards(source, (range(as_saved(each.start), as_saved(each.stop)) for each in ranges))
    return mark + guarded.encode(encoding, errors)
