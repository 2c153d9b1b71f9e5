"""Cache entries as the commands report them."""

from collections.abc import Iterator
from typing import Any

from jitcache.artifacts import stores
from jitcache.artifacts.artifact import Artifact, metadata_of

SHORT_KEY = 12


def stored() -> Iterator[Artifact]:
    return (Artifact(*hit) for hit in stores.current().walk())


def summary(artifact: Artifact) -> dict[str, Any]:
    metadata = metadata_of(artifact)
    return {
        "key": artifact.key,
        **{name: getattr(metadata, name) for name in ("name", "entry", "params", "options", "target")},
        "compiler": metadata.compiler,
        "origin": artifact.origin,
        "signature": [str(parameter) for parameter in artifact.signature],
        "cubin_bytes": len(artifact.cubin),
        **{name: metadata.resources.get(name) for name in ("registers", "shared_bytes", "local_bytes")},
    }


def rows(summaries: list[dict[str, Any]]) -> list[list[str]]:
    return [
        [each["key"][:SHORT_KEY], *(each[name] for name in ("target", "origin", "name", "entry"))] for each in summaries
    ]
