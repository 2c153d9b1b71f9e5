"""What goes into the two parts of a key. No path, time, host or user does."""

from collections.abc import Iterable, Mapping

from jitcache.cache.key import digest
from jitcache.compiler import headers
from jitcache.compiler.target import Target
from jitcache.compiler.toolchain import Toolchain
from jitcache.templates.template import Source

KEY_VERSION = 1


def request(source: Source, target: Target) -> str:
    return request_of(source.unit.files, source.entry, source.options, target)


def request_of(files: Mapping[str, str], entry: str, options: Iterable[str], target: Target) -> str:
    (filename, text), *included = files.items()
    return digest(
        [
            ("version", str(KEY_VERSION)),
            ("filename", filename),  # it reaches the cubin through __FILE__
            ("source", text),
            *((f"header {name}", text) for name, text in sorted(included)),
            ("entry", entry),
            *(("option", option) for option in options),
            ("target", str(target)),
        ]
    )


def toolchains(source: Source, chosen: Toolchain) -> list[str]:
    """The toolchain part of a key to build under, and then any other that is as good on a look-up.

    A kernel that compiled without headers from another install is not changed by them.
    """
    compiler = ("nvrtc", chosen.build_id)
    if not source.unit.uses_toolkit:
        return [digest([compiler])]
    found = headers.of(chosen)
    return [digest([compiler, ("headers", each)]) for each in dict.fromkeys([found.identity, found.own_identity])]
