"""What goes into the two parts of a key. No path, time, host or user does."""

from jitcache.cache.key import digest
from jitcache.compiler import headers
from jitcache.compiler.target import Target
from jitcache.compiler.toolchain import Toolchain
from jitcache.templates.template import Source

KEY_VERSION = 1


def request(source: Source, target: Target) -> str:
    unit = source.unit
    return digest(
        [
            ("version", str(KEY_VERSION)),
            ("filename", unit.filename),  # it reaches the cubin through __FILE__
            ("source", unit.text),
            *((f"header {name}", text) for name, text in sorted(unit.headers.items())),
            ("entry", source.entry),
            *(("option", option) for option in source.options),
            ("target", str(target)),
        ]
    )


def toolchain(source: Source, chosen: Toolchain) -> str:
    fields = [("nvrtc", chosen.build_id)]
    if source.unit.uses_toolkit:
        fields.append(("headers", headers.of(chosen).identity))
    return digest(fields)
