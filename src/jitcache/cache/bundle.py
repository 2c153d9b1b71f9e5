"""A bundle: entries one after another in a file. It holds no path, so it cannot name one."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from jitcache.cache import entry, files
from jitcache.cache.entry import DamagedError
from jitcache.templates.permissions import Readers
from jitcache.wording import byte_size

MAGIC = b"JITCBNDL"
FORMAT_VERSION = 1
MAX_BYTES = 64 << 30

_HEADER = MAGIC + struct.pack("<I", FORMAT_VERSION)
_SIZE = struct.Struct("<Q")


def write(path: str, entries: Iterable[bytes], readers: Readers = None) -> None:
    with files.replacing(path, readers) as file:
        digest = hashlib.sha256(_HEADER)
        file.write(_HEADER)
        for data in entries:
            digest.update(record := _SIZE.pack(len(data)) + data)
            file.write(record)
        digest.update(_SIZE.pack(0))
        file.write(_SIZE.pack(0) + digest.digest())


def read(file: BinaryIO) -> Iterator[bytes]:
    """The bundle is sound only if this runs to its end without a DamagedError."""
    if file.seek(0, os.SEEK_END) > MAX_BYTES:
        raise DamagedError(f"it is over the limit of {byte_size(MAX_BYTES)}")
    file.seek(0)
    digest = hashlib.sha256()

    def take(size: int) -> bytes:
        data = file.read(size)
        if len(data) < size:
            raise DamagedError("it is cut short")
        digest.update(data)
        return data

    if file.read(len(MAGIC)) != MAGIC:
        raise DamagedError("it is not a bundle from `jitcache export`")
    digest.update(MAGIC)
    if (version := int.from_bytes(take(4), "little")) != FORMAT_VERSION:
        raise DamagedError(f"its format version is {version}, and this jitcache reads {FORMAT_VERSION}")
    while size := _SIZE.unpack(take(_SIZE.size))[0]:
        if size > entry.MAX_BYTES:
            raise DamagedError(f"it claims an entry over the limit of {byte_size(entry.MAX_BYTES)}")
        yield take(size)
    if file.read(digest.digest_size + 1) != digest.digest():
        raise DamagedError("its checksum does not match")
