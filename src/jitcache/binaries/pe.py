"""Read the section table of a Windows library or program."""

import struct

from jitcache.compiler.elf import Image, Section

MAGIC = b"MZ"
_HEADER = struct.Struct("<4s2xH12xH2x")  # signature, number of sections, size of the optional header
_SECTION = struct.Struct("<8s8xII16x")  # name, size in the file, offset in the file


def sections(image: Image) -> dict[str, Section]:
    """Names are cut to eight characters. Raises ValueError for anything but a whole image."""
    try:
        (start,) = struct.unpack_from("<I", image, 0x3C)
        signature, count, optional_size = _HEADER.unpack_from(image, start)
        if signature != b"PE\0\0":
            raise ValueError("not a Windows PE file")
        table = start + _HEADER.size + optional_size
        rows = [_SECTION.unpack_from(image, table + index * _SECTION.size) for index in range(count)]
    except struct.error:
        raise ValueError("a truncated PE file") from None
    if any(offset + size > len(image) for _, size, offset in rows):
        raise ValueError("a truncated PE file")
    return {name.rstrip(b"\0").decode("ascii", "replace"): Section(offset, size) for name, size, offset in rows}
