"""A compiled kernel, and how it is laid out in a cache entry."""

import json
import zlib
from typing import Any, NamedTuple

from jitcache.cache.entry import MAX_BYTES, DamagedError, Entry
from jitcache.compiler.signature import Parameter, Signature
from jitcache.compiler.target import Target

_PARAMETER_TYPES = (str, str, bool, bool, int, int)


class Metadata(NamedTuple):
    """What an entry says of its kernel. It is stored as a JSON object with these keys."""

    name: str
    entry: str
    params: dict[str, Any]
    options: list[str]
    wanted: str  # the target that was asked for
    target: str  # the one that was built, which differs after a fall-back
    nvrtc: list[int]
    symbol: str
    signature: list[list[Any]]  # the fields of each `Parameter`
    resources: dict[str, int]  # registers, shared_bytes and local_bytes; empty without a cubin

    @classmethod
    def of(cls, entry: Entry) -> "Metadata":
        return cls(*(entry.metadata[name] for name in cls._fields))

    @property
    def release(self) -> tuple[int, int]:
        return self.nvrtc[0], self.nvrtc[1]

    @property
    def compiler(self) -> str:
        return "NVRTC {}.{}".format(*self.nvrtc)


class Artifact:
    """One kernel built for one target, as `Kernel.compile` and `warmup` return it."""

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
        return Target.parse(metadata_of(self).target)

    @property
    def cubin(self) -> bytes:
        """Empty when no compiler knew the GPU, and the driver must compile the PTX."""
        return self._entry.blobs[0]

    @property
    def ptx(self) -> str:
        return _inflate(self._entry.blobs[1]).decode("utf-8", "replace")

    @property
    def signature(self) -> Signature:
        return Signature(Parameter(*row) for row in metadata_of(self).signature)

    def __repr__(self) -> str:
        return f"<Artifact {metadata_of(self).entry} for {self.target}, {self.origin}>"


def entry_of(artifact: Artifact) -> Entry:
    return artifact._entry


def metadata_of(artifact: Artifact) -> Metadata:
    return Metadata.of(artifact._entry)


def sources(entry: Entry) -> dict[str, str]:
    """What the compiler saw, by file name: the main file first, then its headers."""
    return dict(json.loads(_inflate(entry.blobs[2])))


def validate(entry: Entry) -> None:
    """Raise DamagedError unless the entry describes a kernel. Its checksum has only shown that it is intact."""
    try:
        metadata = Metadata.of(entry)
        Target.parse(metadata.target), Target.parse(metadata.wanted)
        kinds = [getattr(kind, "__origin__", kind) for kind in Metadata.__annotations__.values()]
        whole = (
            len(entry.blobs) >= 3
            and list(map(type, metadata)) == kinds
            and all(tuple(map(type, row)) == _PARAMETER_TYPES for row in metadata.signature)
            and list(map(type, metadata.nvrtc)) == [int, int]
            and all(type(option) is str for option in metadata.options)
        )
    except (KeyError, TypeError, ValueError):
        whole = False
    if not whole:
        raise DamagedError("its metadata does not describe a kernel")


def _inflate(blob: bytes) -> bytes:
    return zlib.decompressobj().decompress(blob, 4 * MAX_BYTES)
