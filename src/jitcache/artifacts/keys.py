"""What goes into the two parts of a key. No time, host or user does, and a path only with line information."""

from collections.abc import Iterable, Iterator, Mapping

from jitcache.cache.key import KERNEL, MODULE, digest
from jitcache.compiler import headers
from jitcache.compiler.target import Target
from jitcache.compiler.toolchain import Toolchain
from jitcache.templates import includes, scan
from jitcache.templates.options import wants_line_info
from jitcache.templates.template import Source

KEY_VERSION = 1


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
    library = _library_fields(source, headers.of(chosen).identity) if _may_search(source) else []
    return digest([("nvrtc", chosen.build_id), *library, *_path_fields(source)])


def toolchains(source: Source, chosen: Toolchain) -> Iterator[str]:
    """Each toolchain part that is a hit, the likeliest first. Most hits stop before any header is looked at."""
    compiler, unit = ("nvrtc", chosen.build_id), source.unit
    if _path_fields(source):
        yield toolchain(source, chosen)
    if not unit.uses_toolkit:
        yield digest([compiler])
    # The first release followed guarded includes, and so may have differed on whether a source uses the toolkit.
    has_guard = any(scan.GUARD in text for text in unit.files.values())
    may_search = _may_search(source)
    if not (may_search or has_guard):
        return
    # A kernel that compiled without headers from another install is not changed by them.
    found = headers.of(chosen)
    identities = dict.fromkeys([found.identity, found.own_identity])
    if may_search:
        yield from (digest([compiler, *_library_fields(source, each)]) for each in identities)
    if unit.uses_toolkit or has_guard:
        yield from (digest([compiler, ("headers", each)]) for each in identities)  # as that release made it
    if unit.uses_toolkit and has_guard:
        yield digest([compiler])


def released_form(source: Source) -> Source | None:
    """The source as the first release keyed it, if that gave another request: it hashed guarded headers too."""
    unit = includes.with_host_headers(source.unit)
    return source._replace(unit=unit) if unit and unit.files != source.unit.files else None


def _may_search(source: Source) -> bool:
    """Whether a compile may read headers from the search path, which only their versions stand for."""
    if source.unit.uses_toolkit:
        return True
    from jitcache.compiler import implicit

    return implicit.may_need(source)


def _library_fields(source: Source, toolkit: str) -> list[tuple[str, str]]:
    fields = [("headers", toolkit), ("supplied", str(headers.SUPPLIED_VERSION))]
    if any(header.startswith(headers.CUTLASS_PREFIXES) for header in source.unit.external):
        from jitcache.compiler import libraries

        if cutlass := libraries.cutlass_for(source.unit):
            fields.append(("cutlass", cutlass.identity))
    return fields


def _path_fields(source: Source) -> list[tuple[str, str]]:
    """Line information holds the files' paths. They stay out of the request, which a build host and a node share."""
    unit = source.unit
    paths = sorted(unit.paths.items()) if wants_line_info(source.options) else []
    return [(f"path {name}", path) for name, path in paths if not includes.is_stand_in(unit, name)]
