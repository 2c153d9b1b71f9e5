"""What goes into the two parts of a key. No time, host or user does, and a path only with line information."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from jitcache.cache.entry import KERNEL, MODULE, Entry, digest
from jitcache.compiler import headers
from jitcache.compiler.target import Target
from jitcache.compiler.toolchain import Toolchain
from jitcache.templates import includes
from jitcache.templates.options import wants_line_info
from jitcache.templates.template import Source

if TYPE_CHECKING:
    from jitcache.compiler.libraries import Cutlass

KEY_VERSION = 1

Contents = Mapping[str, str | None]  # digests of installed headers, by their name in a key and in an entry's metadata


def kind(source: Source) -> str:
    return MODULE if source.entries else KERNEL


def request(source: Source, target: Target) -> str:
    return request_of(source.unit.files, source.entry, source.options, target, kind(source))


def request_of(files: Mapping[str, str], entry: str, options: Iterable[str], target: Target, kind: str = KERNEL) -> str:
    (filename, text), *included = files.items()
    return digest(
        [
            ("version", str(KEY_VERSION)),
            ("filename", filename),  # it reaches the cubin through __FILE__
            ("source", text),
            *((f"header {name}", text) for name, text in sorted(included)),
            ("entry" if kind == KERNEL else "entries", entry),
            *(("option", option) for option in options),
            ("target", str(target)),
        ]
    )


def toolchain(source: Source, chosen: Toolchain) -> str:
    """The toolchain part of the key to build under."""
    fields = header_fields(headers.of(chosen).identity, contents(source, chosen)) if _may_search(source) else []
    return digest([("nvrtc", chosen.build_id), *fields, *_path_fields(source)])


def toolchains(source: Source, chosen: Toolchain | None, takes_any: bool) -> Iterator[str | None]:
    """Each toolchain part that is a hit, the likeliest first. Most hits stop before any header is looked at.

    With `takes_any`, the last is None, which stands for whichever toolchain built the entry.
    """
    if chosen:
        compiler = ("nvrtc", chosen.build_id)
        if _path_fields(source):
            yield toolchain(source, chosen)
        if not source.unit.uses_toolkit:
            yield digest([compiler])
        if _may_search(source):
            installed = contents(source, chosen)
            yield from (digest([compiler, *header_fields(each, installed)]) for each in headers.of(chosen).identities)
    if takes_any:
        yield None


def contents(source: Source, chosen: Toolchain | None) -> Contents:
    """What the installed headers hold, beyond their versions. A library that this host lacks is left out."""
    found: dict[str, str | None] = {}
    if cutlass := cutlass_of(source):
        found["cutlass"] = cutlass.digest
    if chosen and any(header.startswith(headers.CURAND_PREFIX) for header in source.unit.external):
        from jitcache.compiler import libraries

        if folder := libraries.curand_for(source.unit, chosen):
            found["curand"] = libraries.curand_digest(folder)
    for wheel in headers.of(chosen).wheels if chosen and _may_search(source) else ():
        name = "edits to " + os.path.basename(wheel).partition("-")[0].removesuffix("_cu12")
        found[name] = (found.get(name) or "") + (headers.edits(wheel) or "") or None  # it may be installed twice
    return found


def differing(entry: Entry, installed: Contents) -> list[str]:
    """The names of those `contents` that an entry is not known to have been built from."""
    return [name for name, value in installed.items() if entry.metadata.get(name) != value]


def _may_search(source: Source) -> bool:
    """Whether a compile may read headers from the search path, which only their versions stand for."""
    if source.unit.uses_toolkit:
        return True
    from jitcache.compiler import implicit

    return implicit.may_need(source)


def cutlass_of(source: Source) -> "Cutlass | None":
    if not any(header.startswith(headers.CUTLASS_PREFIXES) for header in source.unit.external):
        return None
    from jitcache.compiler import libraries

    return libraries.cutlass_for(source.unit)


def header_fields(toolkit: str, installed: Contents, supplied: int | None = None) -> list[tuple[str, str]]:
    fields = [("headers", toolkit), ("supplied", str(supplied or headers.SUPPLIED_VERSION))]
    return fields + [(name, value) for name, value in installed.items() if value]


def _path_fields(source: Source) -> list[tuple[str, str]]:
    """Line information holds the files' paths. They stay out of the request, which a build host and a node share."""
    unit = source.unit
    paths = sorted(unit.paths.items()) if wants_line_info(source.options) else []
    return [(f"path {name}", path) for name, path in paths if not includes.is_stand_in(unit, name)]
