"""A compiled kernel, and how it is laid out in a cache entry."""

import json
import zlib

from jitcache.cache.entry import MAX_BYTES, DamagedError, Entry
from jitcache.compiler.signature import Parameter, Signature
from jitcache.compiler.target import Target

_FIELDS: dict[str, type] = {
    "name": str,
    "entry": str,
    "params": dict,
    "options": list,
    "wanted": str,
    "target": str,
    "nvrtc": list,
    "symbol": str,
    "signature": list,
    "resources": dict,
}
_PARAMETER_TYPES = (str, str, bool, bool, int, int)


class Artifact:
    """One kernel built for one target."""

    __slots__ = ("_entry", "_origin")

    def __init__(self, entry: Entry, origin: str) -> None:
        self._entry = entry
        self._origin = origin

    @property
    def key(self) -> str:
        return str(self._entry.key)

    @property
    def origin(self) -> str:
        """Where it came from: "compiled", "memory", "local", "prebuilt", "shared" or "remote"."""
        return self._origin

    @property
    def target(self) -> Target:
        return Target.parse(self._entry.metadata["target"])

    @property
    def cubin(self) -> bytes:
        """Empty when no compiler knew the GPU, and the driver must compile the PTX."""
        return self._entry.blobs[0]

    @property
    def ptx(self) -> str:
        return _inflate(self._entry.blobs[1]).decode("utf-8", "replace")

    @property
    def signature(self) -> Signature:
        return Signature(Parameter(*row) for row in self._entry.metadata["signature"])

    def __repr__(self) -> str:
        return f"<Artifact {self._entry.metadata['entry']} for {self.target}, {self.origin}>"


def entry_of(artifact: Artifact) -> Entry:
    return artifact._entry


def sources(entry: Entry) -> dict[str, str]:
    """What the compiler saw, by file name: the main file first, then its headers."""
    return dict(json.loads(_inflate(entry.blobs[2])))


def validate(entry: Entry) -> None:
    """The checksum vouches for the bytes; this vouches that they describe a kernel."""
    metadata = entry.metadata
    try:
        Target.parse(metadata["target"]), Target.parse(metadata["wanted"])
        whole = (
            len(entry.blobs) >= 3
            and all(type(metadata[name]) is kind for name, kind in _FIELDS.items())
            and all(tuple(map(type, row)) == _PARAMETER_TYPES for row in metadata["signature"])
            and list(map(type, metadata["nvrtc"])) == [int, int]
            and all(type(option) is str for option in metadata["options"])
        )
    except (KeyError, TypeError, ValueError):
        whole = False
    if not whole:
        raise DamagedError("its metadata does not describe a kernel")


def _inflate(blob: bytes) -> bytes:
    return zlib.decompressobj().decompress(blob, 4 * MAX_BYTES)
