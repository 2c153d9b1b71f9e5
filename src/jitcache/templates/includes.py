"""Resolve a source's includes, so that the compiler reads from memory just what was hashed."""

import os
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jitcache.errors import TemplateError
from jitcache.templates import scan, search, text
from jitcache.wording import byte_size

MAX_DEPTH = 64
MAX_TOTAL_BYTES = 64 << 20

# Users' headers get a prefix, so that one called vector_types.h cannot replace the toolkit's own.
PREFIX = "src/"

_SPACE = r"(?:[^\S\n]|\\\n)*+"
_REFERENCE = re.compile(
    rf"^{_SPACE}(?:#|%:){_SPACE}(?P<directive>include_next|include|import|embed)\b{_SPACE}"
    rf"|\b__has_include{_SPACE}\({_SPACE}",
    re.MULTILINE,
)
_OPERAND = re.compile(r'"([^"\n]+)"|<([^>\n]+)>')
_SPLIT_DIRECTIVE = re.compile(rf"^{_SPACE}(?:#|%:){_SPACE}[a-z]+\\\n[a-z]", re.MULTILINE)


class Unit(NamedTuple):
    """A source and its headers, with each include rewritten to a name that holds no absolute path."""

    filename: str
    text: str
    headers: Mapping[str, str]
    uses_toolkit: bool  # some include is not the user's, so the toolkit's headers must serve it
    paths: Mapping[str, str]  # each name's file on disk; for messages only
    include_dirs: Sequence[str]

    @property
    def files(self) -> dict[str, str]:
        return {self.filename: self.text, **self.headers}


def gather(source: str, filename: str, path: str | None, include_dirs: Sequence[str]) -> Unit:
    """Read a source's headers. Every include is followed, even under `#if`: hashing too much is safe."""
    gatherer = _Gatherer(include_dirs)
    if path:
        gatherer.paths[filename] = path
    rewritten = gatherer.rewrite(source, filename, path, depth=0)
    headers = dict(sorted(gatherer.headers.items()))
    return Unit(filename, rewritten, headers, gatherer.uses_toolkit, gatherer.paths, include_dirs)


def regather(files: Mapping[str, str]) -> Unit:
    """The unit that had these `files`. They may have been edited, so their includes are checked again."""
    gatherer = _Gatherer((), held=files)
    rewritten = {
        text.check(name, "a file's name"): gatherer.rewrite(text.check(source, name), name, None, depth=0)
        for name, source in files.items()
    }
    (filename, source), *headers = rewritten.items()
    return Unit(filename, source, dict(sorted(headers)), gatherer.uses_toolkit, {}, ())


def _standard_dir() -> str:
    """NVRTC has no <stdint.h> or <math.h>. Ours are hashed and passed as a user's headers are."""
    return os.path.join(search.builtin_dir(), "std")


class _Gatherer:
    def __init__(self, include_dirs: Sequence[str], held: Collection[str] = ()) -> None:
        self.held = held
        self.include_dirs = include_dirs
        self.headers: dict[str, str] = {}
        self.paths: dict[str, str] = {}
        self.names: dict[str, str] = {}  # by real path
        self.uses_toolkit = False
        self.total_bytes = 0

    def rewrite(self, source: str, name: str, path: str | None, depth: int) -> str:
        def refuse(offset: int, why: str) -> TemplateError:
            number = source.count("\n", 0, offset)
            line = source.split("\n")[number].strip()
            return TemplateError(f"{path or name}:{number + 1}: {why}\n  {line}")

        code = scan.blank(source)
        if split := _SPLIT_DIRECTIVE.search(code):
            raise refuse(split.end(), "write the directive's name on one line.")
        pieces, copied = [], 0
        for match in _REFERENCE.finditer(code):
            operand = _OPERAND.match(source, match.end())
            if match["directive"] not in (None, "include"):
                raise refuse(match.end(), f"#{match['directive']} is not supported. Use #include.")
            if not operand:
                if match["directive"]:
                    raise refuse(match.end(), "an include named by a macro cannot be keyed. Name the file.")
                continue
            if depth >= MAX_DEPTH:
                raise refuse(match.end(), f"includes are nested more than {MAX_DEPTH} deep.")
            spelled = (operand[1] or operand[2]).replace("\\", "/")
            beside = os.path.dirname(path) if path and operand[1] else None
            if found := self._resolve(spelled, name, beside, depth):
                pieces += [source[copied : operand.start()], f'"{found}"']
                copied = operand.end()
                continue
            self.uses_toolkit = True
            if spelled.startswith("/") or ".." in spelled.split("/"):
                # Left as it is, this could make the compiler read a file that nothing has hashed.
                pieces += [source[copied : operand.start()], f'"missing/{posixpath.basename(spelled)}"']
                copied = operand.end()
        return "".join([*pieces, source[copied:]])

    def _resolve(self, spelled: str, includer: str, beside: str | None, depth: int) -> str | None:
        if spelled in self.held and spelled.startswith(PREFIX):
            return spelled
        if spelled.startswith("/"):
            places = [(spelled, posixpath.basename(spelled))]
        else:
            places = [(os.path.join(folder, spelled), spelled) for folder in self.include_dirs]
            places.append((os.path.join(_standard_dir(), spelled), spelled))
            if beside is not None:
                folder = posixpath.dirname(includer.removeprefix(PREFIX))
                places.insert(0, (os.path.join(beside, spelled), posixpath.join(folder, spelled)))
        for path, wanted in places:
            if os.path.isfile(path):
                return self.names.get(os.path.realpath(path)) or self._add(path, wanted, depth)
        return None

    def _add(self, path: str, wanted: str, depth: int) -> str:
        name = PREFIX + posixpath.normpath("/" + wanted).lstrip("/").replace('"', "_")
        while name in self.paths:
            name += "~"
        self.names[os.path.realpath(path)] = name
        self.paths[name] = path
        source = text.read(path)
        self.total_bytes += len(source)
        if self.total_bytes > MAX_TOTAL_BYTES:
            raise TemplateError(f"with {path}, the headers pass the limit of {byte_size(MAX_TOTAL_BYTES)}.")
        self.headers[name] = self.rewrite(source, name, path, depth + 1)
        return name
