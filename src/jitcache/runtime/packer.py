"""Lay a launch's arguments out in a buffer, and each struct among them as the compiler does."""

import itertools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from jitcache import dtypes
from jitcache.artifacts.artifact import Structs
from jitcache.compiler.layout import Layout, element_dtype
from jitcache.compiler.signature import Parameter, Signature
from jitcache.errors import ArgumentError
from jitcache.runtime import arguments, arrays
from jitcache.runtime.arguments import Mismatch
from jitcache.runtime.arrays import Array, Pointer
from jitcache.wording import listed, plural, suggest

if TYPE_CHECKING:
    from jitcache.runtime.devices import Device

_SLOT = 16  # each argument starts at a multiple of this, which suits any type
_SMALLEST_ACCESSOR = 16  # bytes
_MOST_NAMES = 12  # in a message


class Packer:
    """Lays one kernel's arguments out in a buffer."""

    def __init__(self, kernel: str, signature: Signature, structs: Structs | None) -> None:
        self._kernel, self._signature = kernel, signature
        slots = [-(-parameter.size // _SLOT) * _SLOT for parameter in signature]
        *self.offsets, self.size = itertools.accumulate(slots, initial=0)
        codes = (f"{arguments.code(each)}{slot - each.size}x" for each, slot in zip(signature, slots, strict=True))
        self.layout = struct.Struct("<" + "".join(codes))
        self._converters = [arguments.converter(parameter) for parameter in signature]
        self.structs = structs  # None until they are known, for an entry that stores none

    def lacks_layouts(self, values: Sequence[object]) -> bool:
        return self.structs is None and any(map(_needs_layout, self._signature, values))

    def convert(self, values: Sequence[object], device: "Device") -> tuple[list[Any], list[Array]]:
        """Check described values, and return the fields for `layout` and the arrays that the kernel may write."""
        if len(values) != len(self._signature):
            takes = plural(len(self._signature), "argument")
            raise ArgumentError(f"{self._kernel}{self._signature} takes {takes}, but got {len(values)}.")
        fields: list[Any] = []
        written: list[object] = []
        try:
            for index, (parameter, value) in enumerate(zip(self._signature, values, strict=True)):
                layout = self.structs and self.structs.layouts[index]
                if self.structs and layout and not arguments.is_whole_struct(parameter, value):
                    packed = PackedStruct(layout, parameter.size, value, device)
                    read_only = self.structs.read_only[index]
                    written += [each for offset, each in packed.writable if offset not in read_only]
                    fields.append(bytes(packed.data))
                else:
                    fields.append(self._converters[index](value, device))
                    written += [value] if parameter.pointer and not parameter.const else ()
        except Mismatch as mismatch:
            self._refuse(len(fields), mismatch)
        return fields, arrays.arrays_in(written)

    def convert_relative(self, values: Sequence[Any]) -> tuple[list[Any], list[tuple[int, int]]]:
        """As `convert`, for a plan. A pointer is None or an operand, whose `offset` becomes its field.

        Also returns the index of each such field, with that position.
        """
        fields: list[Any] = []
        references = []
        try:
            for index, parameter in enumerate(self._signature):
                value = values[index]
                if parameter.pointer and value is not None:
                    references.append((index, value.position))
                    fields.append(value.offset % 2**64)
                else:
                    fields.append(self._converters[index](value, None))
        except Mismatch as mismatch:
            self._refuse(len(fields), mismatch)
        return fields, references

    def layouts(self) -> list[Layout]:
        """Return a layout for each parameter, at its offset in the buffer."""
        known = self.structs.layouts if self.structs else [None] * len(self._signature)
        return [
            (layout or Layout(parameter, parameter.type))._replace(offset=at)
            for parameter, layout, at in zip(self._signature, known, self.offsets, strict=True)
        ]

    def written_offsets(self) -> list[int]:
        """Return where the buffer has each pointer that the kernel may write through."""
        return [
            layout.offset + offset
            for index, layout in enumerate(self.layouts())
            for offset, pointer in layout.pointers()
            if not (pointer.const or (self.structs and offset in self.structs.read_only[index]))
        ]

    def _refuse(self, index: int, mismatch: Mismatch) -> NoReturn:
        layout = self.layouts()[index]
        declared = f"{layout.type} {layout.name}".rstrip()
        raise ArgumentError(f"{self._kernel}: {mismatch.about(f'argument {index + 1} ({declared})')}") from None


def _needs_layout(parameter: Parameter, value: object) -> bool:
    """Whether a described value can go to this parameter only field by field."""
    if not parameter.is_struct:
        return False
    if type(value) in (Array, Pointer):
        return parameter.size >= _SMALLEST_ACCESSOR and arguments.struct_bytes(value) is None
    return type(value) in arrays.CONTAINERS


class PackedStruct:
    """The bytes of one struct, made from a described dict, sequence or tensor. Raises Mismatch."""

    def __init__(self, layout: Layout, size: int, value: object, device: "Device") -> None:
        self.data = bytearray(size)
        self.writable: list[tuple[int, object]] = []  # what each pointer that is not const got, with its offset
        self._device = device
        self._put(layout, value, 0, "")

    def _put(self, layout: Layout, value: Any, offset: int, path: str) -> None:
        form = layout.form
        try:
            if type(value) is dict and form not in ("leaf", "array"):
                self._put_fields(layout, value, offset, path)
            elif type(value) in (tuple, list) and form in ("array", "vector", "dim3", "wrapper"):
                self._put_items(layout, value, offset, path)
            elif form == "accessor" and type(value) in (Array, Pointer) and _needs_layout(layout.parameter, value):
                self._put_tensor(layout, value, offset, path)
            else:
                self._put_whole(layout, value, offset)
        except Mismatch as mismatch:
            if path and not mismatch.field:
                mismatch.field = f"{path.removeprefix('.')} ({layout.type})"
            raise

    def _put_whole(self, layout: Layout, value: object, offset: int) -> None:
        parameter = layout.parameter
        if layout.width:
            number = arguments.bit_field(parameter, layout.width, value) << layout.shift
            for index, byte in enumerate(number.to_bytes(-(-(layout.shift + layout.width) // 8), "little")):
                self.data[offset + index] |= byte
            return
        if layout.form != "leaf" and not arguments.is_whole_struct(parameter, value):
            raise arguments.wrong_type(_wanted(layout), value)
        self.data[offset : offset + parameter.size] = arguments.to_bytes(parameter, value, self._device)
        if parameter.pointer and not parameter.const:
            self.writable.append((offset, value))

    def _put_fields(self, layout: Layout, given: dict[object, object], offset: int, path: str) -> None:
        fields = {each.name: each for each in layout.fields}
        for name in given:
            if name is not ... and name not in fields:
                has = f" It has {_some(list(fields))}" if fields else " It has none"
                raise Mismatch(f"has no field {name!r}.{suggest(str(name), fields).removesuffix('.') or has}")
        if ... in given and (type(given[...]) is not int or given[...]):
            raise Mismatch("can only have its other fields set to zero, which is written `...: 0`")
        chosen = [each for each in layout.fields if each.name in given]
        if clash := first_overlap(chosen):
            raise Mismatch(f"takes only one of {clash[0].name} and {clash[1].name}, which share their memory")
        absent = (each for each in layout.fields if each.bits and each.name not in given and ... not in given)
        if missing := [each.name for each in absent if not any(first_overlap([each, other]) for other in chosen)]:
            fields_are = "the field" if len(missing) == 1 else "the fields"
            raise Mismatch(f"lacks {fields_are} {_some(missing)}. To set all that are left out to zero, add `...: 0`")
        for field in chosen:
            self._put(field, given[field.name], offset + field.offset, f"{path}.{field.name}")

    def _put_items(self, layout: Layout, items: Sequence[object], offset: int, path: str) -> None:
        form, first = layout.form, layout.fields[0]
        if form == "wrapper":
            return self._put_items(first, items, offset + first.offset, path)
        if form == "dim3" and 0 < len(items) < len(layout.fields):
            items = (*items, 1, 1)[: len(layout.fields)]
        if len(items) != (length := layout.length or len(layout.fields)):
            raise Mismatch(f"needs {'1 to ' * (form == 'dim3')}{plural(length, 'item')}, but got {len(items)}")
        for index, item in enumerate(items):
            if form == "array":
                self._put(first, item, offset + index * first.parameter.size, f"{path}[{index}]")
            else:
                field = layout.fields[index]
                self._put(field, item, offset + field.offset, f"{path}.{field.name}")
        return None

    def _put_tensor(self, layout: Layout, value: Array | Pointer, offset: int, path: str) -> None:
        """Fill a packed accessor, or a TensorInfo, which also has a rank and takes any up to its length."""
        data, sizes, strides, *rank = layout.fields
        array, check_dtype = value if isinstance(value, Pointer) else (value, True)
        if type(array) is not Array:
            raise Mismatch("needs a tensor, since a raw address has no sizes or strides")
        arguments.check_placement(array, self._device)
        dtype = element_dtype(data.parameter) or ""
        if array.dtype != dtype and (check_dtype or array.itemsize != dtypes.itemsize(dtype)):
            raise Mismatch(f"needs an array of {dtype}, but got one of {array.dtype}")
        if (spare := sizes.length - len(array.shape)) < 0 or (spare and not rank):
            wanted = f"{'at most ' * len(rank)}{plural(sizes.length, 'dimension')}"
            raise Mismatch(f"needs an array of {wanted}, but got one of the shape {array.shape}")
        _check_index_range(array, sizes.fields[0])
        self._put_whole(data, Pointer(array, False), offset + data.offset)
        contents = [(*array.shape, *[0] * spare), (*array.strides, *[0] * spare), len(array.shape)]
        for field, content in zip((sizes, strides, *rank), contents, strict=False):
            self._put(field, content, offset + field.offset, f"{path}.{field.name}")


def first_overlap(fields: Sequence[Layout]) -> tuple[Layout, Layout] | None:
    """Return two of these fields that share memory, as a union's do."""
    ordered = sorted((each for each in fields if each.bits), key=lambda each: each.bits.start)
    return next(((a, b) for a, b in itertools.pairwise(ordered) if b.bits.start < a.bits.stop), None)


def _check_index_range(array: Array, index: Layout) -> None:
    """The kernel counts elements, and works out their offsets, in the accessor's index type."""
    fitting, span = arguments.integer_range(index.parameter), array.span
    ends = [(each - array.address) // array.itemsize for each in (span[0], span[-1])] if array.size else []
    for number in (array.size, *ends, *array.shape, *array.strides):
        if number not in fitting:
            raise Mismatch(
                f"indexes with {index.type}, which cannot hold the {number:,} that an array of the shape "
                f"{array.shape} with the strides {array.strides} needs"
            )


def _wanted(layout: Layout) -> str:
    if layout.form == "accessor":
        return "a tensor"
    if layout.parameter.element in dtypes.COMPLEX.values():
        return "a complex number"
    if layout.type.startswith("CUtensorMap"):
        return "a CUtensorMap or bytes"
    if layout.form == "struct":
        return "a dict of its fields, a ctypes structure, a NumPy record or bytes"
    array = layout.fields[0] if layout.form == "wrapper" else layout
    return f"a tuple or a list of {plural(array.length or len(array.fields), 'item')}"


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return listed([*names[:_MOST_NAMES], f"{more} more"] if more > 1 else names)
