"""A compiled kernel or module, and how it is laid out in a cache entry."""

import json
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import dtypes
from jitcache.cache.entry import MAX_BYTES, MODULE, DamagedError, Entry
from jitcache.compiler.signature import Parameter, Signature, Variable
from jitcache.compiler.target import Target

if TYPE_CHECKING:
    from jitcache.compiler.layout import Layout

RESOURCES = ("registers", "shared_bytes", "local_bytes")

_PARAMETER_TYPES = (str, str, bool, bool, int, int)
_VARIABLE_TYPES = (str, str, int, list, bool)
_ELEMENTS = ("", *dtypes.ITEMSIZE, *dtypes.COMPLEX.values())


class Metadata(NamedTuple):
    """What an entry says of its kernel. It is stored as a JSON object with these keys.

    A module stores the last four for each of its kernels, and has them empty as a whole.
    """

    name: str
    entry: str
    params: dict[str, Any]
    options: list[str]
    wanted: str  # the target that was asked for
    target: str  # the one that was built, which differs after a fall-back
    nvrtc: list[int]
    symbol: str
    signature: list[list[Any]]  # the fields of each `Parameter`, but for its element
    resources: dict[str, int]  # the `RESOURCES`; empty without a cubin
    elements: list[str]  # the element of each `Parameter`; may be left out

    @classmethod
    def of(cls, entry: Entry, kernel: str | None = None) -> "Metadata":
        fields = {"elements": [], **entry.metadata}
        if kernel is not None:
            fields |= {"entry": kernel, **fields["kernels"][kernel]}
        elif entry.key.kind == MODULE:
            fields |= {"symbol": "", "signature": [], "resources": {}}
        return cls(*(fields[name] for name in cls._fields))

    @property
    def release(self) -> tuple[int, int]:
        return self.nvrtc[0], self.nvrtc[1]

    @property
    def compiler(self) -> str:
        return "NVRTC {}.{}".format(*self.nvrtc)


class Structs(NamedTuple):
    """What an entry says of the structs that its kernel takes by value. Each list has an item for each parameter."""

    layouts: list["Layout | None"]
    read_only: list[frozenset[int]]  # the offsets of the pointers that are not const, but are never written through


class Artifact:
    """One kernel or module built for one target, as `compile` and `warmup` return it."""

    __slots__ = ("_entry", "_kernel", "_origin")

    def __init__(self, entry: Entry, origin: str, kernel: str | None = None) -> None:
        self._kernel = kernel  # the one that is meant, in a module's entry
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
        metadata = metadata_of(self)
        parameters = [Parameter(*row) for row in metadata.signature]
        if not (elements := metadata.elements) and parameters:
            from jitcache.artifacts import migration

            elements = [migration.declared_element(each, metadata, self._entry) for each in parameters]
        return Signature(each._replace(element=element) for each, element in zip(parameters, elements, strict=True))

    def __repr__(self) -> str:
        return f"<Artifact {self._kernel or self._entry.metadata['entry']} for {self.target}, {self.origin}>"


def entry_of(artifact: Artifact) -> Entry:
    return artifact._entry


def metadata_of(artifact: Artifact) -> Metadata:
    return Metadata.of(artifact._entry, artifact._kernel)


def kernels_of(artifact: Artifact) -> list[Artifact]:
    """A module's artifact as that of each of its kernels. A kernel's is its own."""
    if artifact._entry.key.kind != MODULE:
        return [artifact]
    return [Artifact(artifact._entry, artifact.origin, name) for name in artifact._entry.metadata["kernels"]]


def variables_of(artifact: Artifact) -> dict[str, Variable]:
    rows = artifact._entry.metadata.get("variables", {})
    elements = artifact._entry.metadata.get("variable_elements", {})
    return {
        name: Variable(*row)._replace(shape=tuple(row[3]), element=elements.get(name, "")) for name, row in rows.items()
    }


def structs_of(artifact: Artifact) -> Structs | None:
    """None if the kernel takes no struct, or if its entry does not describe them."""
    metadata = artifact._entry.metadata
    stored = metadata if artifact._kernel is None else metadata["kernels"][artifact._kernel]
    if "layouts" not in stored:
        return None
    rows = zip(stored["layouts"], stored["read_only"], artifact.signature, strict=True)
    layouts = [None if row is None else _layout(row, each.size * each.is_struct) for row, _, each in rows]
    return Structs(layouts, list(map(frozenset, stored["read_only"])))


def variable_layout(artifact: Artifact, name: str) -> "Layout | None":
    row = artifact._entry.metadata.get("variable_layouts", {}).get(name)
    return None if row is None else _layout(row, variables_of(artifact)[name].size)


def _layout(row: list[Any], size: int) -> "Layout":
    from jitcache.compiler.layout import Layout

    return Layout.from_row(row, size)


def sources(entry: Entry) -> dict[str, str]:
    """What the compiler saw, by file name: the main file first, then its headers."""
    return dict(json.loads(_inflate(entry.blobs[2])))


def validate(entry: Entry) -> None:
    """Raise DamagedError unless the entry describes its code. Its checksum has only shown that it is intact."""
    try:
        whole = len(entry.blobs) >= 3 and _is_well_typed(Metadata.of(entry))
        if entry.key.kind == MODULE:
            whole &= all(_is_well_typed(Metadata.of(entry, name)) for name in entry.metadata["kernels"].keys())  # noqa: SIM118
            whole &= all(tuple(map(type, row)) == _VARIABLE_TYPES for row in entry.metadata["variables"].values())
            whole &= all(each in _ELEMENTS for each in entry.metadata.get("variable_elements", {}).values())
        artifact = Artifact(entry, "")
        for kernel in kernels_of(artifact):
            structs_of(kernel)
        for name in entry.metadata.get("variable_layouts", ()):
            variable_layout(artifact, name)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        whole = False
    if not whole:
        raise DamagedError(f"its metadata does not describe a {entry.key.kind}")


def _is_well_typed(metadata: Metadata) -> bool:
    Target.parse(metadata.target), Target.parse(metadata.wanted)
    types = [getattr(each, "__origin__", each) for each in Metadata.__annotations__.values()]
    return (
        list(map(type, metadata)) == types
        and all(tuple(map(type, row)) == _PARAMETER_TYPES for row in metadata.signature)
        and list(map(type, metadata.nvrtc)) == [int, int]
        and all(type(each) is str for each in metadata.options)
        and all(each in _ELEMENTS for each in metadata.elements)
        and len(metadata.elements) in (0, len(metadata.signature))
    )


def describe(entry: Entry) -> dict[str, Any]:
    metadata, artifact = Metadata.of(entry), Artifact(entry, "")
    description = {name: getattr(metadata, name) for name in ("name", "entry", "params", "options", "target")}
    description |= {"compiler": metadata.compiler, "cubin_bytes": len(artifact.cubin), **_describe_kernel(artifact)}
    if entry.key.kind == MODULE:
        kernels = {metadata_of(each).entry: _describe_kernel(each) for each in kernels_of(artifact)}
        variables = {name: variable.type for name, variable in variables_of(artifact).items()}
        description |= {"entry": ", ".join(kernels), "kernels": kernels, "variables": variables}
    return description


def _describe_kernel(artifact: Artifact) -> dict[str, Any]:
    resources = metadata_of(artifact).resources
    return {"signature": list(map(str, artifact.signature)), **{name: resources.get(name) for name in RESOURCES}}


def _inflate(blob: bytes) -> bytes:
    return zlib.decompressobj().decompress(blob, 4 * MAX_BYTES)
