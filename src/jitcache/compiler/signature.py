"""A kernel's C++ signature, and the probe that makes the compiler tell it.

The probe turns each parameter's type, or a variable's, into five integers, and uses them as the template arguments of
a variable. They can be read out of that variable's mangled name without a demangler.
"""

import re
from typing import NamedTuple

from jitcache import dtypes

# By position, the code that the probe gives each type. Anything else is a struct.
_KINDS = {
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
_PAIR = 100  # added to the code of `x` in a struct of two such, like half2 and cuFloatComplex

# Each name here starts with `jc_`, to stay clear of users' macros.
PRELUDE = """\
struct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct __nv_fp8_e5m2;
namespace jitcache { struct f16; struct bf16; struct e4m3; }
namespace jc_probe {
template <unsigned jc_n> struct jc_is { static const unsigned jc_value = jc_n; };
template <class jc_t, class = char> struct jc_pair : jc_is<0> {};
template <class jc_t, bool = __is_enum(jc_t)> struct jc_kind : jc_pair<jc_t> {};
template <class jc_t> struct jc_kind<jc_t, true> : jc_kind<__underlying_type(jc_t)> {};
KINDS
template <bool> struct jc_if {};
template <> struct jc_if<true> { typedef char jc_type; };
template <class jc_t> struct jc_pair<jc_t, typename jc_if<sizeof(jc_t) == 2 * sizeof(decltype(jc_t::x))>::jc_type>
    : jc_is<PAIR + jc_kind<decltype(jc_t::x)>::jc_value % PAIR> {};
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
""".replace("PAIR", str(_PAIR)).replace(
    "KINDS",
    "\n".join(
        f"template <> struct jc_kind<{spelling}> : jc_is<{code}> {{}};"
        for code, spellings in enumerate(_KINDS.values())
        for spelling in spellings
    ),
)


class Parameter(NamedTuple):
    name: str  # empty where the source does not tell
    kind: str  # a dtype, "char", "void" or "struct"; of the pointee, for a pointer
    pointer: bool
    const: bool  # the pointee is
    size: int
    alignment: int  # of the pointee, for a pointer

    @property
    def type(self) -> str:
        base = dtypes.cpp_type(self.kind) if self.kind in dtypes.ITEMSIZE else self.kind
        if self.pointer:
            return f"{'const ' * self.const}{base}*"
        return f"struct[{self.size} bytes]" if self.kind == "struct" else base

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

    @property
    def type(self) -> str:
        base = dtypes.cpp_type(self.kind) if self.kind in dtypes.ITEMSIZE else self.kind
        element = f"struct[{self.itemsize} bytes]" if self.kind == "struct" else base
        return "const " * self.const + element + "".join(f"[{size}]" for size in self.shape)


def expression(entry: str) -> str:
    return f"&jc_probe::jc_signature<decltype(jc_probe::jc_rows(&{entry}))>"


def variable_expression(name: str) -> str:
    return f"&jc_probe::jc_signature<jc_probe::jc_variable<decltype({name})>::jc_type>"


def decode(mangled: str, declared_names: list[tuple[str, ...]]) -> Signature:
    """The compiler gives no names; take them from the first declaration that has as many parameters."""
    rows = _rows(mangled)
    names = next((names for names in declared_names if len(names) == len(rows)), ("",) * len(rows))
    return Signature(
        Parameter(name, _kind(code), bool(pointer), bool(const), size, alignment)
        for name, (pointer, const, code, size, alignment) in zip(names, rows, strict=True)
    )


def decode_pairs(mangled: str) -> list[str]:
    """For each parameter that points to pairs of floats, as `half2*` does, their dtype. For any other, ""."""
    halves = [_kind(code - _PAIR) if pointer and code > _PAIR else "" for pointer, _, code, *_ in _rows(mangled)]
    return [kind if kind in ("float16", "bfloat16", "float32", "float64") else "" for kind in halves]


def decode_variable(symbol: str, mangled: str) -> Variable:
    pointer, _, code, size, _, const, *shape = _numbers(mangled)
    return Variable(symbol, "pointer" if pointer else _kind(code), size, tuple(shape), bool(const))


def _kind(code: int) -> str:
    return list(_KINDS)[code] if code < _PAIR else "struct"


def _rows(mangled: str) -> list[list[int]]:
    numbers = _numbers(mangled)
    return [numbers[start : start + 5] for start in range(0, len(numbers), 5)]


def _numbers(mangled: str) -> list[int]:
    return [int(number) for number in re.findall(r"Lj(\d+)E", mangled)]
