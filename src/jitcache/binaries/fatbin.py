"""Read which GPUs a binary has code for. Only headers are read, so a huge library takes a millisecond."""

import mmap
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from jitcache.compiler import cubin, elf
from jitcache.compiler.target import Target

_SECTIONS = (".nv_fatbin", "__nv_relfatbin", ".nv_fatb")  # the last on Windows
_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<6xHQ")  # header size, size
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header size, payload size, minor and major version, SM, flags
_PTX, _MACHINE_CODE = 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
# In bytes. A cubin with no kernel has under 900, or under 2,000 with the notes of ELF ABI 8.
_SMALLEST_WITH_A_KERNEL, _SMALLEST_WITH_NOTES = 1200, 2400
_CUDA_MACHINE = 190  # in an ELF header
PE_MAGIC = b"MZ"
_PE_HEADER = struct.Struct("<4s2xH12xH2x")  # signature, number of sections, size of the optional header
_PE_SECTION = struct.Struct("<8s8xII16x")  # name, size in the file, offset in the file


class Code(NamedTuple):
    target: Target
    ptx: tuple[int, int] | None  # its PTX version; None for machine code
    cuda13: bool  # False where it does not show
    empty: bool = False  # it holds no kernel


Unit = frozenset[Code]  # what one translation unit was built for


def read(file: BinaryIO) -> list[Unit]:
    """List the code in an ELF or PE file, a fatbin or a cubin. A truncated or foreign file is a ValueError."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        try:
            if image[:4] == _MAGIC:
                return list(_units(image, 0, len(image)))
            is_windows = image[: len(PE_MAGIC)] == PE_MAGIC
            sections = _pe_sections(image) if is_windows else elf.sections(image)
            if not is_windows and struct.unpack_from("<H", image, 18) == (_CUDA_MACHINE,):
                return [frozenset([_machine_code(cubin.target_of(image[:]), image[8])])]
            found = [sections[name] for name in _SECTIONS if name in sections]
            return [unit for offset, size in found for unit in _units(image, offset, offset + size)]
        except (struct.error, OverflowError):
            raise ValueError("its CUDA code is cut short") from None


def _pe_sections(image: mmap.mmap) -> dict[str, elf.Section]:
    """Read the section table of a Windows binary, whose names are cut to eight characters."""
    try:
        (start,) = struct.unpack_from("<I", image, 0x3C)
        signature, count, optional_size = _PE_HEADER.unpack_from(image, start)
        if signature != b"PE\0\0":
            raise ValueError("not a Windows PE file")
        table = start + _PE_HEADER.size + optional_size
        rows = [_PE_SECTION.unpack_from(image, table + index * _PE_SECTION.size) for index in range(count)]
    except struct.error:
        raise ValueError("a truncated PE file") from None
    if any(offset + size > len(image) for _, size, offset in rows):
        raise ValueError("a truncated PE file")
    return {name.rstrip(b"\0").decode("ascii", "replace"): elf.Section(offset, size) for name, size, offset in rows}


def _units(image: mmap.mmap, position: int, end: int) -> Iterator[Unit]:
    # Linkers may pad between containers.
    while (position := image.find(_MAGIC, position, end)) >= 0:
        header_size, size = _CONTAINER.unpack_from(image, position)
        entry, position, codes = position + header_size, position + header_size + size, set()
        if header_size < _CONTAINER.size or position > min(end, len(image)):
            raise ValueError("its CUDA code is cut short")
        while entry < position:
            kind, entry_size, payload_size, minor, major, sm, flags = _ENTRY.unpack_from(image, entry)
            if entry_size < _ENTRY.size:
                raise ValueError("its CUDA code is malformed")
            target = Target(sm, "".join(suffix for bit, suffix in _SUFFIXES.items() if flags & bit))
            if kind == _PTX:
                codes.add(Code(target, (major, minor), major >= 9))
            elif kind == _MACHINE_CODE:  # the other kinds, such as LTO, are for a linker
                codes.add(_machine_code(target, minor, _is_empty(image, entry, entry_size, payload_size, minor)))
            entry += entry_size + payload_size
        if codes:
            yield frozenset(codes)


def _is_empty(image: mmap.mmap, entry: int, header_size: int, payload_size: int, abi: int) -> bool:
    """A link step can leave a cubin with no code, for nvcc's default SM. cuFFT has only that, and runs anywhere."""
    if header_size >= 64 and (unpacked_size := struct.unpack_from("<Q", image, entry + 56)[0]):  # it is compressed
        return bool(unpacked_size < (_SMALLEST_WITH_NOTES if abi >= 8 else _SMALLEST_WITH_A_KERNEL))
    if payload_size > 4 * _SMALLEST_WITH_A_KERNEL:
        return False
    try:
        names = elf.sections(image[entry + header_size : entry + header_size + payload_size])
    except ValueError:
        return False
    return not any(name.startswith(".text") for name in names)


def _machine_code(target: Target, abi: int, empty: bool = False) -> Code:
    """CUDA 12 uses ELF ABI 8 only from sm_100, and CUDA 13 always."""
    return Code(target, None, abi >= 8 and target.sm < 100, empty)
