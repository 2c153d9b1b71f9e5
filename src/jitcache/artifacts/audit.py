"""The thorough check of an entry, for `verify` and `import`. A look-up trusts the checksum."""

import struct
import zlib

from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Artifact, Metadata, sources, validate
from jitcache.cache.entry import DamagedError, Entry, unpack
from jitcache.cache.key import Key
from jitcache.compiler import cubin
from jitcache.compiler.target import Target


def audit(data: bytes, key: Key | None = None) -> Entry:
    entry = unpack(data, key)
    validate(entry)
    artifact, metadata = Artifact(entry, ""), Metadata.of(entry)
    try:
        wanted = Target.parse(metadata.wanted)
        if keys.request_of(sources(entry), metadata.entry, metadata.options, wanted) != entry.key.request:
            raise DamagedError("its key is not that of its source")
        if metadata.symbol not in artifact.ptx or not artifact.target.ptx_runs_on(wanted.sm):
            raise DamagedError("its PTX is not that of its kernel")
        if artifact.cubin:
            info = cubin.kernel_info(artifact.cubin, metadata.symbol)
            if not info or not cubin.target_of(artifact.cubin).runs_on(wanted.sm):
                raise DamagedError("its cubin is not that of its kernel and target")
            if [size for _, size in info.parameters] != [parameter.size for parameter in artifact.signature]:
                raise DamagedError("its signature is not that of its cubin")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error, zlib.error):
        raise DamagedError("its contents cannot be read") from None
    return entry
