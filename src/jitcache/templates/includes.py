"""Resolve a source's includes, so that the compiler reads from memory just what was hashed."""

import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jitcache.errors import TemplateError
from jitcache.templates import finder, permissions, scan, text
from jitcache.templates.permissions import Readers
from jitcache.wording import byte_size

MAX_DEPTH = 64
MAX_TOTAL_BYTES = 64 << 20

# Users' headers get a prefix, so that one called vector_types.h cannot replace the toolkit's own.
PREFIX = "src/"

Read = Callable[[str], str]  # from a path to its text


class Unit(NamedTuple):
    """A source and its headers, with each include rewritten to a name that holds no absolute path."""

    filename: str
    text: str
    headers: Mapping[str, str]
    uses_toolkit: bool  # some include is not the user's, so the compiler's search path must serve it
    paths: Mapping[str, str]  # each name's file on disk; for messages and line information
    include_dirs: Sequence[str]
    # Released pickles lack the rest.
    external: Sequence[str] = ()  # the headers that are left to the search path
    macro_includers: Sequence[str] = ()  # the files that name a header by a macro
    original: str | None = None  # the source as written, where gathering it in another way gives another unit
    readers: Readers = None  # who may read all of its files

    @property
    def files(self) -> dict[str, str]:
        return {self.filename: self.text, **self.headers}


def gather(
    source: str,
    filename: str,
    path: str | None,
    include_dirs: Sequence[str],
    follow_host: bool = False,
    read: Read = text.read,
) -> Unit:
    """Read a source's headers. Hashing too much is safe, so only `#ifndef __CUDACC_RTC__` hides an include."""
    unit = _Gatherer(include_dirs, follow_host=follow_host, read=read).gather(source, filename, path)
    return limit_readers(unit, _readers_of(unit.paths.values()))


def with_defines(unit: Unit, options: Sequence[str], read: Read = text.read) -> Unit:
    """The unit with the headers that `-D` options name through `#include MACRO`."""
    defines = [option[2:].replace("=", " ", 1) for option in options if option.startswith("-D")]
    if not (defines and unit.macro_includers and unit.original):
        return unit
    gatherer = _Gatherer(unit.include_dirs, defines="".join(f"#define {each}\n" for each in defines), read=read)
    wider = gatherer.gather(unit.original, unit.filename, unit.paths.get(unit.filename))
    return limit_readers(wider, [unit.readers, *_readers_of(set(wider.paths.values()) - set(unit.paths.values()))])


def limit_readers(unit: Unit, limits: Iterable[Readers]) -> Unit:
    return unit._replace(readers=permissions.narrowest([unit.readers, *limits]))


def _readers_of(paths: Iterable[str]) -> list[Readers]:
    """jitcache's own sources are public, whatever umask they were installed under."""
    ours = finder.builtin_dir() + "/"
    return [permissions.readers_of(path) for path in paths if not path.startswith(ours)]


def regather(files: Mapping[str, str]) -> Unit:
    """The unit that had these `files`. They may have been edited, so their includes are checked again."""
    if sum(map(len, files.values())) > MAX_TOTAL_BYTES + text.MAX_SOURCE_BYTES:
        raise TemplateError(f"its headers pass the limit of {byte_size(MAX_TOTAL_BYTES)}.")
    for name, source in files.items():
        text.check(source, text.check(name, "a file's name"))
    gatherer = _Gatherer((), held=files, follow_host=any(map(scan.undefines_guard, files.values())))
    (filename, source), *headers = ((name, gatherer.rewrite(each, name, None, 0)) for name, each in files.items())
    gatherer.headers |= headers
    gatherer.follow_macros(filename)
    return gatherer.unit(filename, source, None)._replace(paths={})


def standard_dir() -> str:
    """Our <stdint.h>, <math.h> and the like, which are hashed as a user's headers are. An edit would change keys."""
    return os.path.join(finder.builtin_dir(), "std")


def is_stand_in(unit: Unit, name: str) -> bool:
    """Whether a file of the unit is one of `standard_dir`. A manifest's copy has no paths, so there the name tells."""
    ours = os.path.join(standard_dir(), name.removeprefix(PREFIX))
    return name.startswith(PREFIX) and unit.paths.get(name, ours) == ours and os.path.isfile(ours)


def escapes(header: str) -> bool:
    """Whether a name can lead the compiler out of its search path, to a file that nothing has hashed."""
    return header.startswith("/") or ".." in header.split("/")


class _Gatherer:
    def __init__(
        self,
        include_dirs: Sequence[str],
        held: Collection[str] = (),
        follow_host: bool = False,
        defines: str = "",
        read: Read = text.read,
    ) -> None:
        self.read = read
        self.held = held
        self.include_dirs = include_dirs
        self.folders = [*include_dirs, standard_dir()]
        self.follow_host = follow_host
        self.defines = defines
        self.headers: dict[str, str] = {}
        self.paths: dict[str, str] = {}
        self.names: dict[str, str] = {}  # by real path
        self.looked_up: dict[str, str | None] = {}  # the name of what is at each path
        self.sources: list[str] = []
        self.external: set[str] = set()
        self.macro_includes: list[tuple[str, str, str | None, int]] = []  # operand, includer, its path, its depth
        self.skipped_host = False
        self.total_bytes = 0

    def gather(self, source: str, filename: str, path: str | None) -> Unit:
        if path:
            self.paths[filename] = path
        rewritten = self.rewrite(source, filename, path, depth=0)
        self.follow_macros(filename)
        if self.skipped_host and any(map(scan.undefines_guard, self.sources)):
            whole = _Gatherer(self.include_dirs, follow_host=True, defines=self.defines, read=self.read)
            return whole.gather(source, filename, path)
        return self.unit(filename, rewritten, source if self.skipped_host or self.macro_includes else None)

    def unit(self, filename: str, source: str, original: str | None) -> Unit:
        return Unit(
            filename,
            source,
            dict(sorted(self.headers.items())),
            bool(self.external or self.macro_includes),
            self.paths,
            self.include_dirs,
            tuple(sorted(self.external)),
            tuple(sorted({includer for _, includer, _, _ in self.macro_includes})),
            original,
        )

    def rewrite(self, source: str, name: str, path: str | None, depth: int) -> str:
        def refuse(offset: int, why: str) -> TemplateError:
            number = source.count("\n", 0, offset)
            line = source.split("\n")[number].strip()
            return TemplateError(f"{path or name}:{number + 1}: {why}\n  {line}")

        self.sources.append(source)
        pieces, copied = [], 0
        for start, end, header, quoted, host_only, unsupported_reason in scan.references(source):
            found = None
            if host_only and not self.follow_host:
                self.skipped_host = True
            elif unsupported_reason:
                raise refuse(start, unsupported_reason)
            elif depth >= MAX_DEPTH:
                raise refuse(start, f"includes are nested more than {MAX_DEPTH} deep.")
            elif header is None:
                self.macro_includes.append((source[start:end], name, path, depth))
            elif not (found := self._resolve(header, name, path if quoted else None, depth)):
                self.external.add(header)
            if header and not found and escapes(header):
                found = f"missing/{posixpath.basename(header)}"
            if found:
                pieces += [source[copied:start], f'"{found}"']
                copied = end
        return "".join([*pieces, source[copied:]])

    def follow_macros(self, filename: str) -> None:
        """Gather each header that a macro may name. A one-line header under that very name leads to it."""
        if not self.macro_includes:
            return
        from jitcache.templates import macros

        aliases: dict[str, str] = {}
        scanned = 0
        while scanned < len(self.sources):  # a new header may define more macros
            sources, scanned = [self.defines, *self.sources], len(self.sources)
            operands = {operand for operand, _, _, _ in self.macro_includes}
            predicted = {operand: macros.headers(operand, sources) for operand in operands}
            for operand, includer, path, depth in list(self.macro_includes):
                for header, quoted in predicted[operand]:
                    found = None if self.held else self._resolve(header, includer, path if quoted else None, depth)
                    if not found and header not in self.held:
                        self.external.add(header)
                    elif found and (aliases.setdefault(header, found) != found or header in self.paths):
                        raise TemplateError(
                            f"{path or includer}: `#include {operand.strip()}` can name {header}, which means "
                            f"another file elsewhere in {filename}. Name the file here, without a macro."
                        )
        self.headers |= {header: f'#include "{found}"' for header, found in aliases.items()}

    def _resolve(self, spelled: str, includer: str, includer_path: str | None, depth: int) -> str | None:
        if spelled in self.held and spelled.startswith(PREFIX):
            return spelled
        if spelled.startswith("/"):
            places = [(spelled, posixpath.basename(spelled))]
        else:
            places = [(f"{folder}/{spelled}", spelled) for folder in self.folders]
            if includer_path is not None:
                folder = posixpath.dirname(includer.removeprefix(PREFIX))
                beside = os.path.join(os.path.dirname(includer_path), spelled)
                places.insert(0, (beside, posixpath.join(folder, spelled)))
        for path, wanted in places:
            if path not in self.looked_up:
                self.looked_up[path] = self._add(path, wanted, depth) if os.path.isfile(path) else None
            if name := self.looked_up[path]:
                return name
        return None

    def _add(self, path: str, wanted: str, depth: int) -> str:
        if (real_path := os.path.realpath(path)) in self.names:
            return self.names[real_path]
        name = PREFIX + posixpath.normpath("/" + wanted).lstrip("/").replace('"', "_")
        while name in self.paths:
            name += "~"
        self.names[real_path] = name
        self.paths[name] = path
        source = self.read(path)
        self.total_bytes += len(source)
        if self.total_bytes > MAX_TOTAL_BYTES:
            raise TemplateError(f"with {path}, the headers pass the limit of {byte_size(MAX_TOTAL_BYTES)}.")
        self.headers[name] = self.rewrite(source, name, path, depth + 1)
        return name
