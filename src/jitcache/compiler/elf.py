"""Read the sections and symbols of a 64-bit little-endian ELF image, without loading it."""

import mmap
import struct
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"
Image = bytes | mmap.mmap


class Section(NamedTuple):
    offset: int
    size: int

    def read(self, image: Image) -> bytes:
        return image[self.offset : self.offset + self.size]


def sections(image: Image) -> dict[str, Section]:
    """The sections by name. Raises ValueError for anything but a whole ELF image."""
    if image[: len(MAGIC)] != MAGIC:
        raise ValueError("not a 64-bit little-endian ELF file")
    try:
        table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", image, 0x28)
        rows = [struct.unpack_from("<I20xQQ", image, table + index * entry_size) for index in range(count)]
        names = Section(*rows[names_index][1:]).read(image)
    except (struct.error, IndexError, OverflowError):
        raise ValueError("a truncated ELF file") from None
    return {_string(names, name): Section(offset, size) for name, offset, size in rows}


def symbol_names(image: Image) -> list[str]:
    found = sections(image)
    names = found[".strtab"].read(image)
    return [_string(names, name) for (name,) in struct.iter_unpack("<I20x", found[".symtab"].read(image))]


def build_id(path: str) -> str | None:
    """A library's GNU build id, from its section. NVRTC 12.8.93's program headers point at a stale note."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        note = sections(image).get(".note.gnu.build-id")
        return note.read(image)[16:].hex() if note else None


def _string(table: bytes, offset: int) -> str:
    return table[offset : table.find(b"\0", offset)].decode("utf-8", "replace")
