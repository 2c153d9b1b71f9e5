"""What a cubin says of itself: its target, and each kernel's parameters and resources."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from jitcache.compiler import elf
from jitcache.compiler.target import Target

_SIZED_RECORD = 4
_MAX_THREADS, _FRAME_SIZE, _PARAMETER, _REGISTERS, _LARGE_PARAMETER = 0x05, 0x11, 0x17, 0x2F, 0x45
_ARCH_SPECIFIC = 9  # in .nv.compat
_RESERVED_SHARED_BYTES = 1024  # from sm_90 on, counted in the section but not the kernel's to use


class KernelInfo(NamedTuple):
    parameters: tuple[tuple[int, int], ...]  # offset and size
    registers: int
    shared_bytes: int
    local_bytes: int
    max_threads: int | None  # from __launch_bounds__


def target_of(cubin: bytes) -> Target:
    """An `f` target reads as a plain one, which runs on the same devices."""
    (flags,) = struct.unpack_from("<I", cubin, 0x30)
    if cubin[8] < 8:  # the ELF ABI version
        return Target(flags & 0xFF, "a" if flags & 0x800 else "")
    compat = dict(_records(cubin, ".nv.compat"))
    specific = any(compat[_ARCH_SPECIFIC]) if _ARCH_SPECIFIC in compat else flags & 0x8
    return Target(flags >> 8 & 0xFF, "a" if specific else "")


def kernel_info(cubin: bytes, symbol: str) -> KernelInfo | None:
    sections = elf.sections(cubin)
    if f".text.{symbol}" not in sections:
        return None
    parameters, max_threads = {}, None
    for attribute, data in _records(cubin, f".nv.info.{symbol}"):
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            ordinal, offset, packed = struct.unpack("<4xHHI", data)
            parameters[ordinal] = (offset, packed >> 18 if attribute == _PARAMETER else packed & 0xFFFF)
        elif attribute == _MAX_THREADS:
            x, y, z = struct.unpack("<3I", data)
            max_threads = x * y * z
    names = elf.symbol_names(cubin)
    counts = {_REGISTERS: 0, _FRAME_SIZE: 0}
    for attribute, data in _records(cubin, ".nv.info"):
        if attribute in counts:
            index, value = struct.unpack("<II", data)
            if names[index] == symbol:
                counts[attribute] = value
    shared = sections.get(f".nv.shared.{symbol}", elf.Section(0, 0)).size
    if target_of(cubin).sm >= 90:
        shared = max(shared - _RESERVED_SHARED_BYTES, 0)
    ordered = tuple(parameters[ordinal] for ordinal in sorted(parameters))
    return KernelInfo(ordered, counts[_REGISTERS], shared, counts[_FRAME_SIZE], max_threads)


def _records(cubin: bytes, name: str) -> Iterator[tuple[int, bytes]]:
    data = elf.sections(cubin).get(name, elf.Section(0, 0)).read(cubin)
    position = 0
    while position + 4 <= len(data):
        form, attribute, length = struct.unpack_from("<BBH", data, position)
        if form == _SIZED_RECORD:
            yield attribute, data[position + 4 : position + 4 + length]
            position += length
        else:
            yield attribute, data[position + 2 : position + 4]
        position += 4
