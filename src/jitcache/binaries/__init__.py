"""Read the CUDA code of a library or a program, without loading it."""

import mmap
from typing import BinaryIO, NamedTuple

from jitcache.binaries import fatbin
from jitcache.binaries.fatbin import Unit
from jitcache.cache import files
from jitcache.compiler import elf


class Binary(NamedTuple):
    path: str  # in a wheel: the wheel's path, a slash, and the member's name
    package: str
    units: list[Unit]
    problem: str | None = None  # why it was passed over
    links_torch: bool = False


def read(path: str, package: str = "") -> Binary:
    try:
        with open(path, "rb", opener=files.open_regular) as file:
            return read_open(file, path, package)
    except OSError as error:
        return Binary(path, package, [], error.strerror or str(error))


def read_open(file: BinaryIO, path: str, package: str) -> Binary:
    try:
        units = fatbin.read(file)
        return Binary(path, package, units, links_torch=bool(units) and _links_torch(file))
    except ValueError as error:
        return Binary(path, package, [], str(error))


def _links_torch(file: BinaryIO) -> bool:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        names = elf.sections(image).get(".dynstr") if image[: len(elf.MAGIC)] == elf.MAGIC else None
        if not names or names.offset + names.size > len(image):
            return False
        return any(image.find(each, names.offset, names.offset + names.size) >= 0 for each in (b"libc10", b"libtorch"))
