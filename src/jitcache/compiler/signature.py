"""A kernel's C++ signature, and the probe that makes the compiler tell it.

The probe turns each parameter's type, or a variable's, into five integers, and uses them as the template arguments of
a variable. They can be read out of that variable's mangled name without a demangler.
"""

import math
import re
from typing import NamedTuple

from jitcache import dtypes

# By position, the code that the probe gives each type. Anything else is a struct.
KINDS = {
    "struct": (),
    "void": ("void",),
    "bool": ("bool",),
    "char": ("char",),
    "int8": ("signed char",),
    "uint8": ("unsigned char",),
    "int16": ("short",),
    "uint16": ("unsigned short",),
    "int32": ("int",),
    "uint32": ("unsigned",),
    "int64": ("long", "long long"),
    "uint64": ("unsigned long", "unsigned long long"),
    "float8_e4m3fn": ("__nv_fp8_e4m3", "jitcache::e4m3"),
    "float8_e5m2": ("__nv_fp8_e5m2",),
    "float16": ("__half", "jitcache::f16"),
    "bfloat16": ("__nv_bfloat16", "jitcache::bf16"),
    "float32": ("float",),
    "float64": ("double",),
}
# A struct that holds numbers of one type has that type's code plus one of these.
_VECTOR, _COMPLEX = 100, 200
_FP8_VECTORS = {
    f"__nv_fp8x{size}_{form}": kind
    for form, kind in (("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2"))
    for size in (2, 4)
}
_CODES = {spelling: code for code, spellings in enumerate(KINDS.values()) for spelling in spellings}
_CODES |= {spelling: _VECTOR + list(KINDS).index(kind) for spelling, kind in _FP8_VECTORS.items()}
_PLACEHOLDERS = {
    "KINDS": "\n".join(f"template <> struct jc_kind<{each}> : jc_is<{code}> {{}};" for each, code in _CODES.items()),
    "VECTOR": _VECTOR,
    "COMPLEX": _COMPLEX,
    "BYTE": _CODES["unsigned char"],
    "DOUBLE": _CODES["double"],
}

# Each name here starts with `jc_`, to stay clear of users' macros. An aggregate's fields have no names to ask for, so
# `jc_fills` tries to initialise it with values that each convert to one type of number and to nothing else.
_PRELUDE = """\
struct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct __nv_fp8_e5m2;
struct __nv_fp8x2_e4m3; struct __nv_fp8x2_e5m2; struct __nv_fp8x4_e4m3; struct __nv_fp8x4_e5m2;
namespace jitcache { struct f16; struct bf16; struct e4m3; }
namespace jc_probe {
template <unsigned jc_n> struct jc_is { static const unsigned jc_value = jc_n; };
template <bool> struct jc_if {};
template <> struct jc_if<true> { typedef void jc_type; };
template <class jc_t> __device__ jc_t& jc_make();
template <class jc_t, class = void> struct jc_struct : jc_is<0> {};
template <class jc_t, bool = __is_enum(jc_t)> struct jc_kind : jc_struct<jc_t> {};
template <class jc_t> struct jc_kind<jc_t, true> : jc_kind<__underlying_type(jc_t)> {};
KINDS
template <class jc_t, unsigned jc_family> struct jc_holds
    : jc_is<jc_kind<jc_t>::jc_value % VECTOR ? jc_family + jc_kind<jc_t>::jc_value % VECTOR : 0> {};
template <class jc_t, unsigned jc_family> struct jc_holds<const jc_t&, jc_family> : jc_holds<jc_t, jc_family> {};
template <class jc_t, unsigned jc_family> struct jc_holds<jc_t&, jc_family> : jc_holds<jc_t, jc_family> {};
template <class jc_t, class = void> struct jc_vector : jc_is<0> {};
template <class jc_t> struct jc_vector<jc_t, typename jc_if<
    jc_kind<decltype(jc_t::x)>::jc_value == jc_kind<decltype(jc_t::y)>::jc_value &&
    sizeof(jc_t) <= 4 * sizeof(decltype(jc_t::x))>::jc_type> : jc_holds<decltype(jc_t::x), VECTOR> {};
template <class jc_t, class = void> struct jc_class : jc_vector<jc_t> {};
template <class jc_t> struct jc_class<jc_t, typename jc_if<
    sizeof(jc_t) == 2 * sizeof(jc_make<const jc_t>().imag())>::jc_type>
    : jc_holds<decltype(jc_make<const jc_t>().imag()), COMPLEX> {};
template <class jc_t, bool = __is_aggregate(jc_t)> struct jc_field : jc_is<jc_kind<jc_t>::jc_value % VECTOR> {};
template <class jc_t> struct jc_field<jc_t, true>
    : jc_is<jc_kind<jc_t>::jc_value < VECTOR ? jc_kind<jc_t>::jc_value : 0> {};
template <unsigned jc_code> struct jc_only {
  template <class jc_t, class = typename jc_if<jc_field<jc_t>::jc_value == jc_code>::jc_type>
  __device__ operator jc_t();
};
struct jc_any { template <class jc_t> __device__ operator jc_t(); };
template <class, class, class...> struct jc_takes : jc_is<0> {};
template <class jc_t, class... jc_a> struct jc_takes<decltype(void(jc_t{jc_a()...})), jc_t, jc_a...> : jc_is<1> {};
template <class jc_t, bool, class jc_next, class... jc_a> struct jc_fills
    : jc_is<(sizeof...(jc_a) > 0) && !jc_takes<void, jc_t, jc_a..., jc_any>::jc_value> {};
template <class jc_t, class jc_next, class... jc_a> struct jc_fills<jc_t, true, jc_next, jc_a...>
    : jc_fills<jc_t, sizeof...(jc_a) < 32 && jc_takes<void, jc_t, jc_a..., jc_next, jc_next>::jc_value,
               jc_next, jc_a..., jc_next> {};
template <class jc_t, unsigned jc_code = DOUBLE> struct jc_aggregate
    : jc_is<jc_fills<jc_t, jc_takes<void, jc_t, jc_only<jc_code>>::jc_value, jc_only<jc_code>>::jc_value
            ? VECTOR + jc_code : jc_aggregate<jc_t, jc_code - 1>::jc_value> {};
template <class jc_t> struct jc_aggregate<jc_t, BYTE>  // uchar4 holds numbers, but other structs of bytes hold anything
    : jc_is<jc_vector<jc_t>::jc_value <= VECTOR + BYTE ? jc_vector<jc_t>::jc_value : 0> {};
template <class jc_t, bool = __is_aggregate(jc_t)> struct jc_fields : jc_class<jc_t> {};
template <class jc_t> struct jc_fields<jc_t, true> : jc_aggregate<jc_t> {};
template <class jc_t, class = void> struct jc_tagged : jc_fields<jc_t> {};  // c10::Half and its like name their dtype
template <class jc_t> struct jc_tagged<jc_t, typename jc_if<
    sizeof(jc_t) <= 2 && jc_kind<typename jc_t::jc_dtype>::jc_value>::jc_type> : jc_kind<typename jc_t::jc_dtype> {};
template <class jc_t> struct jc_struct<jc_t, typename jc_if<__is_class(jc_t) && sizeof(jc_t)>::jc_type>
    : jc_tagged<jc_t> {};
template <class jc_t, class = void> struct jc_alignment : jc_is<1> {};
template <class jc_t> struct jc_alignment<jc_t, decltype(void(sizeof(jc_t)))> : jc_is<alignof(jc_t)> {};
template <unsigned...> struct jc_row {};
template <class jc_t, unsigned jc_const> struct jc_to {
  typedef jc_row<1, jc_const, jc_kind<jc_t>::jc_value, 8, jc_alignment<jc_t>::jc_value> jc_type;
};
template <class jc_t> struct jc_describe {
  typedef jc_row<0, 0, jc_kind<jc_t>::jc_value, sizeof(jc_t), alignof(jc_t)> jc_type;
};
template <class jc_t> struct jc_describe<jc_t*> : jc_to<jc_t, 0> {};
template <class jc_t> struct jc_describe<const jc_t*> : jc_to<jc_t, 1> {};
template <class jc_t> struct jc_describe<volatile jc_t*> : jc_to<jc_t, 0> {};
template <class jc_t> struct jc_describe<const volatile jc_t*> : jc_to<jc_t, 1> {};
template <class jc_t> struct jc_describe<jc_t&> : jc_describe<jc_t*> {};
template <class...> struct jc_join { typedef jc_row<> jc_type; };
template <unsigned... jc_a> struct jc_join<jc_row<jc_a...>> { typedef jc_row<jc_a...> jc_type; };
template <unsigned... jc_a, unsigned... jc_b, class... jc_rest>
struct jc_join<jc_row<jc_a...>, jc_row<jc_b...>, jc_rest...> : jc_join<jc_row<jc_a..., jc_b...>, jc_rest...> {};
template <class... jc_t>
__device__ typename jc_join<typename jc_describe<jc_t>::jc_type...>::jc_type jc_rows(void (*)(jc_t...));
template <class jc_t, unsigned jc_const> struct jc_element
    : jc_join<typename jc_describe<jc_t>::jc_type, jc_row<jc_const>> {};
template <class jc_t> struct jc_element<const jc_t, 0> : jc_element<jc_t, 1> {};
template <class jc_t> struct jc_element<volatile jc_t, 0> : jc_element<jc_t, 0> {};
template <class jc_t> struct jc_element<const volatile jc_t, 0> : jc_element<jc_t, 1> {};
template <class jc_t, unsigned... jc_shape> struct jc_variable
    : jc_join<typename jc_element<jc_t, 0>::jc_type, jc_row<jc_shape...>> {};
template <class jc_t, decltype(sizeof 0) jc_n, unsigned... jc_shape> struct jc_variable<jc_t[jc_n], jc_shape...>
    : jc_variable<jc_t, jc_shape..., unsigned(jc_n)> {};
template <class> __device__ char jc_signature;
}
"""
PRELUDE = re.sub("|".join(_PLACEHOLDERS), lambda match: str(_PLACEHOLDERS[match[0]]), _PRELUDE)


class Parameter(NamedTuple):
    name: str  # empty where the source does not tell
    kind: str  # a dtype, "char", "void" or "struct"; of the pointee, for a pointer
    pointer: bool
    const: bool  # the pointee is
    size: int
    alignment: int  # of the pointee, for a pointer
    element: str = ""  # the dtype that fills a struct: "float32" for a float4, and "complex64" for a complex<float>

    @property
    def type(self) -> str:
        base = dtypes.cpp_type(self.kind) if self.kind in dtypes.ITEMSIZE else self.kind
        if self.pointer:
            return f"{'const ' * self.const}{base}*"
        return f"struct[{self.size} bytes]" if self.kind == "struct" else base

    @property
    def is_struct(self) -> bool:
        """Whether it is a struct that is passed by value."""
        return self.kind == "struct" and not self.pointer

    def __str__(self) -> str:
        return f"{self.type} {self.name}".rstrip()


class Signature(tuple[Parameter, ...]):
    def __str__(self) -> str:
        return f"({', '.join(map(str, self))})"


class Variable(NamedTuple):
    """A `__device__` or `__constant__` variable."""

    symbol: str
    kind: str  # of its elements: a dtype, "char", "pointer" or "struct"
    itemsize: int
    shape: tuple[int, ...]
    const: bool
    element: str = ""  # as a `Parameter`'s

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def type(self) -> str:
        base = dtypes.cpp_type(self.kind) if self.kind in dtypes.ITEMSIZE else self.kind
        element = f"struct[{self.itemsize} bytes]" if self.kind == "struct" else base
        return "const " * self.const + element + "".join(f"[{size}]" for size in self.shape)


def expression(entry: str) -> str:
    return f"&jc_probe::jc_signature<decltype(jc_probe::jc_rows(&{entry}))>"


def type_expression(name: str) -> str:
    return f"&jc_probe::jc_signature<decltype(jc_probe::jc_rows((void (*)({name}))0))>"


def variable_expression(name: str) -> str:
    return f"&jc_probe::jc_signature<jc_probe::jc_variable<decltype({name})>::jc_type>"


def decode(mangled: str, declared_names: list[tuple[str, ...]]) -> Signature:
    """The compiler gives no names; take them from the first declaration that has as many parameters."""
    rows = _rows(mangled)
    names = next((names for names in declared_names if len(names) == len(rows)), ("",) * len(rows))
    return Signature(
        Parameter(name, _kind(code), bool(pointer), bool(const), size, alignment, _element(code))
        for name, (pointer, const, code, size, alignment) in zip(names, rows, strict=True)
    )


def decode_variable(symbol: str, mangled: str) -> Variable:
    pointer, _, code, size, _, const, *shape = _numbers(mangled)
    return Variable(symbol, "pointer" if pointer else _kind(code), size, tuple(shape), bool(const), _element(code))


def _kind(code: int) -> str:
    return list(KINDS)[code] if code < _VECTOR else "struct"


def _element(code: int) -> str:
    kind = _kind(code % _VECTOR).replace("char", "int8")
    if code < _VECTOR or kind not in dtypes.ITEMSIZE:
        return ""
    return dtypes.COMPLEX.get(kind, kind) if code > _COMPLEX else kind


def _rows(mangled: str) -> list[list[int]]:
    numbers = _numbers(mangled)
    return [numbers[start : start + 5] for start in range(0, len(numbers), 5)]


def _numbers(mangled: str) -> list[int]:
    return [int(number) for number in re.findall(r"Lj(\d+)E", mangled)]
