"""Ask the compiler for the layouts of structs.

C++ cannot list a struct's fields, but debugging information does. `-G` changes the code, so that takes a compile of its
own, which stops at the PTX and instantiates none of the source's templated kernels. DWARF tells neither an enum's
underlying type nor an alignment. If some fields need those, one more compile puts them to the signature probe.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcache import dtypes
from jitcache.compiler import dwarf, nvrtc, signature, symbols
from jitcache.compiler.choice import Choice
from jitcache.compiler.dwarf import Attribute, Die, Tag
from jitcache.compiler.layout import Layout
from jitcache.compiler.signature import Parameter
from jitcache.templates.template import Source

# The source must see the macros of the real compile. The pragma lets the probe name private fields.
_PRELUDE = """\
#undef __CUDACC_DEBUG__
#pragma nv_diag_suppress 265, 269, 410
namespace jc_probe {
template <class...> struct jc_list {};
template <class jc_t, class... jc_rest> struct jc_list<jc_t, jc_rest...> { jc_t jc_head; jc_list<jc_rest...> jc_tail; };
template <class... jc_t> __device__ jc_list<jc_t...> jc_parameters(void (*)(jc_t...));
template <class jc_t> __device__ jc_t jc_copy(const jc_t&);
template <int, class jc_t> __global__ void jc_layout(jc_t* jc_p) { asm volatile("" :: "l"(jc_p + 1)); }
}
"""
_CLASSES = (Tag.STRUCTURE, Tag.CLASS, Tag.UNION)
_POINTERS = (Tag.POINTER, Tag.REFERENCE)
_ALIASES = (Tag.TYPEDEF, Tag.CONST, Tag.VOLATILE, Tag.RESTRICT)
_ENCODINGS = {2: "bool", 4: "float{}", 5: "int{}", 6: "int{}", 7: "uint{}", 8: "uint{}"}
_BASE_PREFIX = "__b_"  # older compilers give a base class as a member
_SUBOBJECT_PREFIX = "__SO__"  # before the mangled name of a base class without its padding
_PADDING_PREFIXES = ("__nv_no_debug", "__dummy")
_LONGEST_TYPE = 100
_VOID = Die(Tag.UNSPECIFIED, {Attribute.NAME: "void"}, [])


class Subject(NamedTuple):
    """A kernel or a variable whose structs are wanted."""

    types: str  # a `jc_list` in C++
    sizes: Sequence[int | None]  # of each type in that list; None for one that is not wanted

    @classmethod
    def of_kernel(cls, entry: str, parameters: Sequence[Parameter]) -> "Subject":
        sizes = [each.size if each.is_struct else None for each in parameters]
        return cls(f"decltype(jc_probe::jc_parameters(&{entry}))", sizes)

    @classmethod
    def of_variable(cls, name: str, size: int) -> "Subject":
        return cls(f"jc_probe::jc_list<decltype({name})>", [size])


def layouts(
    source: Source, choice: Choice, label: str, subjects: Sequence[Subject], declared: Sequence[str]
) -> list[list[Layout | None]]:
    """Return a layout for each wanted type of each subject. Raises CompileError, or ValueError for unreadable DWARF."""

    def compile_for(expressions: list[str]) -> nvrtc.Program:
        options = [each for each in source.options if not re.match("--?dopt", each)]  # it would drop the types
        debugged = source._replace(options=(*options, "-G", "-w"))
        prelude = signature.PRELUDE + _PRELUDE
        return nvrtc.compile_program(debugged, choice._replace(ptx_only=True), label, prelude, expressions, declared)

    program = compile_for([f"&jc_probe::jc_layout<{index}, {each.types}>" for index, each in enumerate(subjects)])
    try:
        reader = _Reader(dwarf.read(program.ptx.decode(errors="replace")))
        found = [list(reader.layouts(index, each)) for index, each in enumerate(subjects)]
    except LookupError as error:
        raise ValueError(f"the debugging information lacks a part ({error!r})") from None
    if not (paths := reader.questions.values()):
        return found
    answers = compile_for([signature.type_expression(f"decltype(jc_probe::jc_copy({each}))") for each in paths])
    reader.answers = {
        key: signature.decode(each, [])[0] for key, each in zip(reader.questions, answers.lowered, strict=True)
    }
    return [list(reader.layouts(index, each)) for index, each in enumerate(subjects)]


class _Member(NamedTuple):
    name: str
    owners: tuple[str, ...]  # the base classes that it is inherited through
    die: Die
    offset: int  # of the struct that declares it


class _Reader:
    """Turns DWARF's types into layouts, and notes the types that only the signature probe can settle."""

    def __init__(self, dies: dict[int, Die]) -> None:
        self._dies = dies
        self._probes = {
            int(match[1]): die
            for die in dies.values()
            if die.tag == Tag.SUBPROGRAM
            and (match := re.search(r"jc_layoutILi(\d+)E", die.attributes.get(Attribute.LINKAGE_NAME, "")))
        }
        self.questions: dict[int, str] = {}  # by the id of a type's DIE, an expression of that type
        self.answers: dict[int, Parameter] = {}

    def layouts(self, index: int, subject: Subject) -> Iterator[Layout | None]:
        pointer = next(each for each in self._probes[index].children if each.tag == Tag.FORMAL_PARAMETER)
        rest, path = self._type_of(self._type_of(pointer)), f"jc_probe::jc_make<{subject.types}>()"
        for size in subject.sizes:
            members = {each.name: self._type_of(each.die) for each in self._members(rest)}
            head = members["jc_head"]
            layout = self._layout("", head, f"{path}.jc_head", is_root=True) if size else None
            if layout and layout.parameter.size not in (0, size):
                raise ValueError(f"{layout.type} has {size} bytes, but {layout.parameter.size} under -G")
            yield layout
            rest, path = members.get("jc_tail", _VOID), f"{path}.jc_tail"

    def _layout(self, name: str, die: Die, path: str | None, is_root: bool = False) -> Layout:
        """`path` is an expression for a value of this type, or None where C++ has no way to name one."""
        if die.tag == Tag.ARRAY:
            layout = self._layout("", self._type_of(die), path and path + "[0]" * len(die.children))
            base, suffix = layout.type, ""
            for length in map(_length, reversed(die.children)):
                suffix = f"[{length}]{suffix}"
                whole = _opaque(name, length * layout.parameter.size)
                layout = Layout(whole, base + suffix, length=length, fields=(layout,) if length else ())
            return layout
        size = 8 if die.tag in _POINTERS else die.attributes.get(Attribute.BYTE_SIZE, 0)
        fields = tuple(self._fields_of(die, path)) if die.tag in _CLASSES else ()
        if die.tag in _CLASSES and not any(each.parameter.size for each in fields):
            return Layout(_opaque(name, 0), self._spelling(die))
        parameter = self._fundamental(die)
        if not parameter and not is_root and (die.tag not in _CLASSES or _may_be_a_number(size, fields)):
            if path:
                self.questions.setdefault(id(die), path)
            parameter = self.answers.get(id(die))
        parameter = parameter._replace(name=name) if parameter and parameter.size == size else _opaque(name, size)
        return Layout(parameter, self._spelling(die), fields=fields if parameter.is_struct else ())

    def _fields_of(self, die: Die, path: str | None) -> Iterator[Layout]:
        members = list(self._members(die))
        for member in members:
            namesakes = (each for each in members if each.name == member.name and each is not member)
            is_hidden = any(each.owners[: len(member.owners)] != member.owners for each in namesakes)
            name = f"{member.owners[-1]}::{member.name}" if is_hidden else member.name
            inner = f"{path}.{name}" if path and not is_hidden else None
            layout = self._layout(name, self._type_of(member.die), inner)
            offset, shift = divmod(8 * member.offset + _first_bit(member.die), 8)
            yield layout._replace(offset=offset, shift=shift, width=member.die.attributes.get(Attribute.BIT_SIZE, 0))

    def _members(self, die: Die, owners: tuple[str, ...] = (), offset: int = 0) -> Iterator[_Member]:
        """Yield a class's data members, with those of its bases and of its anonymous structs and unions."""
        for child in die.children:
            if child.tag not in (Tag.MEMBER, Tag.INHERITANCE):
                continue
            name, held = child.attributes.get(Attribute.NAME, ""), self._type_of(child)
            if child.tag == Tag.INHERITANCE or name.startswith(_BASE_PREFIX):
                base = self._spelling(held).partition("<")[0].rpartition("::")[2]
                yield from self._members(held, (*owners, base), offset + dwarf.member_offset(child))
            elif not name:
                yield from self._members(held, owners, offset + dwarf.member_offset(child))
            elif not name.startswith(_PADDING_PREFIXES):
                yield _Member(name, owners, child, offset)

    def _fundamental(self, die: Die) -> Parameter | None:
        """Describe a built-in number, or a pointer to one or to void, as the signature probe would."""
        is_pointer = die.tag in _POINTERS
        target = self._type_of(die) if is_pointer else die
        name, size = target.attributes.get(Attribute.NAME), target.attributes.get(Attribute.BYTE_SIZE) or 1
        kind = _ENCODINGS.get(target.attributes.get(Attribute.ENCODING, 0), "").format(8 * size)
        if name in ("void", "char") and target.tag not in _CLASSES:
            kind = name
        elif kind not in dtypes.ITEMSIZE:
            return None
        return Parameter("", kind, is_pointer, is_pointer and self._is_to_const(die), 8 if is_pointer else size, size)

    def _spelling(self, die: Die) -> str:
        if die.tag in _POINTERS:
            return f"{'const ' * self._is_to_const(die)}{self._spelling(self._type_of(die))}*"
        name = die.attributes.get(Attribute.NAME, "")
        if name.startswith(("_Z", _SUBOBJECT_PREFIX)):
            name = symbols.readable(name.replace(_SUBOBJECT_PREFIX, "_Z", 1))
        if not name or re.fullmatch(r"(.*::)?(__C\d+|\{unnamed.*)", name):
            return "union" if die.tag == Tag.UNION else "enum" if die.tag == Tag.ENUMERATION else "struct"
        return str(name if len(name) <= _LONGEST_TYPE else name.partition("<")[0] + "<...>")

    def _is_to_const(self, pointer: Die) -> bool:
        return any(each.tag == Tag.CONST for each in self._chain(pointer))

    def _type_of(self, die: Die) -> Die:
        return self._chain(die)[-1]

    def _chain(self, die: Die) -> list[Die]:
        """The type that a DIE names, and then each type behind its typedefs and qualifiers."""
        named = self._dies[die.attributes[Attribute.TYPE]] if Attribute.TYPE in die.attributes else _VOID
        return [named, *self._chain(named)] if named.tag in _ALIASES else [named]


def _may_be_a_number(size: int, fields: Sequence[Layout]) -> bool:
    """Whether a class could be a narrow float such as `__half`, or a complex number."""
    parts = fields[0].fields if len(fields) == 1 and fields[0].fields else fields  # it may wrap an array or a vector
    return size <= 2 or (
        size <= 16 and all("float" in each.parameter.kind or each.parameter.size == 2 for each in parts)
    )


def _opaque(name: str, size: int) -> Parameter:
    return Parameter(name, "struct", False, False, size, 1)


def _length(subrange: Die) -> int:
    return int(subrange.attributes.get(Attribute.COUNT, subrange.attributes.get(Attribute.UPPER_BOUND, -1) + 1))


def _first_bit(member: Die) -> int:
    attributes, start = member.attributes, 8 * dwarf.member_offset(member)
    if Attribute.BIT_OFFSET in attributes:  # counted down from the top of its storage unit, and negative if packed
        above = attributes[Attribute.BIT_OFFSET] + attributes[Attribute.BIT_SIZE]
        return int(start + 8 * attributes[Attribute.BYTE_SIZE] - above) % 2**64
    return int(attributes.get(Attribute.DATA_BIT_OFFSET, start))
