"""Read the debugging information entries (DIEs) of PTX that was compiled with `-G`.

PTX holds them as text, in DWARF 2 with inline strings, so no ELF library can read them.
"""

import enum
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple


class Tag(enum.IntEnum):
    ARRAY = 0x01
    CLASS = 0x02
    ENUMERATION = 0x04
    FORMAL_PARAMETER = 0x05
    MEMBER = 0x0D
    POINTER = 0x0F
    REFERENCE = 0x10
    STRUCTURE = 0x13
    TYPEDEF = 0x16
    UNION = 0x17
    INHERITANCE = 0x1C
    BASE_TYPE = 0x24
    CONST = 0x26
    SUBPROGRAM = 0x2E
    VOLATILE = 0x35
    RESTRICT = 0x37
    UNSPECIFIED = 0x3B


class Attribute(enum.IntEnum):
    NAME = 0x03
    BYTE_SIZE = 0x0B
    BIT_OFFSET = 0x0C
    BIT_SIZE = 0x0D
    UPPER_BOUND = 0x2F
    COUNT = 0x37
    MEMBER_LOCATION = 0x38
    ENCODING = 0x3E
    TYPE = 0x49
    DATA_BIT_OFFSET = 0x6B
    LINKAGE_NAME = 0x2007


class Die(NamedTuple):
    tag: int
    attributes: dict[int, Any]  # a type is the offset of its DIE
    children: list["Die"]


# By form: the size of a number, and that of a block's length.
_NUMBERS = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x10: 8, 0x13: 4, 0x17: 4, 0x19: 0}
_BLOCKS = {0x03: 2, 0x04: 4, 0x0A: 1}
_STRING, _SIGNED, _UNSIGNED = 0x08, 0x0D, 0x0F
_UNIT_HEADER_BYTES = 11


def read(ptx: str) -> dict[int, Die]:
    """Return each DIE of the one compilation unit, by its offset. Raises ValueError for what it cannot read."""
    abbreviations = dict(_abbreviations(_section(ptx, "abbrev")))
    stream, dies = _section(ptx, "info"), {}
    end = 4 + int.from_bytes(stream.read(_UNIT_HEADER_BYTES)[:4], "little")
    siblings: list[list[Die]] = [[]]
    while (offset := stream.tell()) < end:
        if not (code := _leb128(stream)):
            siblings.pop()
            continue
        tag, has_children, forms = abbreviations[code]
        die = dies[offset] = Die(tag, {name: _value(stream, form) for name, form in forms}, [])
        siblings[-1].append(die)
        if has_children:
            siblings.append(die.children)
    return dies


def member_offset(member: Die) -> int:
    """Where a member starts in its struct. The compiler gives a number, or an expression that adds one."""
    location = member.attributes.get(Attribute.MEMBER_LOCATION, 0)
    return _leb128(io.BytesIO(location[1:])) if isinstance(location, bytes) else int(location)


def _section(ptx: str, name: str) -> io.BytesIO:
    """Assemble a section. A label becomes zero, since no type refers to one."""
    if not (match := re.search(rf"\.section\s+\.debug_{name}\s*\{{([^}}]*)", ptx)):
        raise ValueError(f"the PTX has no .debug_{name}")
    data = bytearray()
    for bits, items in re.findall(r"\.b(\d+)\s+([^\n/]*)", match[1]):
        for item in items.split(","):
            number = int(item) if item.strip().removeprefix("-").isdigit() else 0
            data += (number % (1 << int(bits))).to_bytes(int(bits) // 8, "little")
    return io.BytesIO(data)


def _abbreviations(stream: io.BytesIO) -> Iterator[tuple[int, tuple[int, int, list[tuple[int, int]]]]]:
    while code := _leb128(stream):
        tag, has_children = _leb128(stream), _leb128(stream)
        yield code, (tag, has_children, list(iter(lambda: (_leb128(stream), _leb128(stream)), (0, 0))))


def _value(stream: io.BytesIO, form: int) -> object:
    if form in _NUMBERS:
        return int.from_bytes(stream.read(_NUMBERS[form]), "little")
    if form in _BLOCKS:
        return stream.read(int.from_bytes(stream.read(_BLOCKS[form]), "little"))
    if form == _STRING:
        return bytes(iter(lambda: stream.read(1)[0], 0)).decode(errors="replace")
    if form in (_SIGNED, _UNSIGNED):
        return _leb128(stream, is_signed=form == _SIGNED)
    raise ValueError(f"the DWARF form {form:#x} is not known")


def _leb128(stream: io.BytesIO, is_signed: bool = False) -> int:
    number, shift, byte = 0, 0, 0x80
    while byte & 0x80:
        (byte,) = stream.read(1)
        number |= (byte & 0x7F) << shift
        shift += 7
    return number - (1 << shift) if is_signed and byte & 0x40 else number
