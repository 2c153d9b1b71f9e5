"""`Layout`: the names, types and offsets of a struct's fields, and how a cache entry stores them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jitcache import dtypes
from jitcache.compiler.signature import KINDS, Parameter

_ROW_TYPES = (str, str, bool, bool, int, int, str, str, int, int, int, int, list)
_ACCESSOR_FIELDS = (["data_", "sizes_", "strides_"], ["data", "sizes", "strides", "dims"])
_COMPONENTS = ["x", "y", "z", "w"]


class Layout(NamedTuple):
    """A struct, or one of its fields. The fields of base classes and of anonymous members count as its own."""

    parameter: Parameter  # its name, and how it would be checked as a kernel's parameter. An empty struct has no size
    type: str  # as C++ writes it
    offset: int = 0  # in the struct that holds it
    length: int = 0  # of an array, whose one field is its element
    shift: int = 0  # of a bit-field, from the lowest bit at its offset
    width: int = 0  # of a bit-field
    fields: tuple["Layout", ...] = ()

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def bits(self) -> range:
        """The bits that it takes up in the struct that holds it."""
        start = 8 * self.offset + self.shift
        return range(start, start + (self.width or 8 * self.parameter.size))

    @property
    def form(self) -> str:
        """What it takes apart from bytes.

        An "array" takes a sequence. All the others but a "leaf" take a dict. A "vector", a "dim3" and a "wrapper" of
        one array also take a sequence, and an "accessor" takes a tensor.
        """
        names = [each.name for each in self.fields]
        if self.length:
            return "array"
        if not names:
            return "leaf" if self.parameter.size else "struct"
        if names == _COMPONENTS[: len(names)] and len({each.type for each in self.fields}) == 1:
            return "dim3" if self.type == "dim3" else "vector"
        if len(names) == 1 and self.fields[0].length:
            return "wrapper"
        return "accessor" if names in _ACCESSOR_FIELDS and _is_accessor(*self.fields) else "struct"

    def pointers(self, start: int = 0) -> Iterator[tuple[int, Parameter]]:
        """Yield each pointer in it, at any depth, with its offset from `start`."""
        if self.parameter.pointer:
            yield start, self.parameter
        for field in self.fields:
            found = list(field.pointers(start + field.offset))
            for index in range((self.length or 1) if found else 0):
                yield from ((offset + index * field.parameter.size, each) for offset, each in found)

    def to_row(self) -> list[Any]:
        return [*self.parameter, *self[1:-1], [each.to_row() for each in self.fields]]

    @classmethod
    def from_row(cls, row: list[Any], size: int) -> "Layout":
        """Read a stored layout. Raises ValueError unless it fits in `size` bytes, since C writes at its offsets."""
        if tuple(map(type, row)) != _ROW_TYPES:
            raise ValueError("a malformed layout")
        parameter, (name, offset, length, shift, width, rows) = Parameter(*row[:7]), row[7:]
        fields = tuple(cls.from_row(each, parameter.size // (length or 1)) for each in rows)
        layout = cls(parameter, name, offset, length, shift, width, fields)
        usual = 8 if parameter.pointer else dtypes.ITEMSIZE.get(parameter.kind.replace("char", "int8"), parameter.size)
        is_typed = parameter.kind in KINDS and parameter.size == usual and parameter.alignment > 0
        is_inside = min(parameter.size, offset, length, shift, width) >= 0 and layout.bits.stop <= 8 * size
        if not (is_typed and is_inside) or (length and [each.bits.start for each in fields] != [0]):
            raise ValueError("an impossible layout")
        return layout


def element_dtype(pointer: Parameter) -> str | None:
    """The dtype of which a pointer's target is one element, if there is one."""
    if pointer.element in dtypes.COMPLEX.values():
        return pointer.element
    kind = pointer.kind.replace("char", "int8")
    return kind if kind in dtypes.ITEMSIZE else None


def _is_accessor(data: Layout, sizes: Layout, strides: Layout, *rank: Layout) -> bool:
    """torch's accessors and TensorInfo are known by their fields, so that an extension's own copy of one counts too."""
    if not (data.parameter.pointer and element_dtype(data.parameter) and sizes.length and sizes.type == strides.type):
        return False
    numbers = (*sizes.fields, *strides.fields, *rank)
    is_integer = all("int" in each.parameter.kind and not (each.parameter.pointer or each.width) for each in numbers)
    return is_integer and sizes.length == strides.length
