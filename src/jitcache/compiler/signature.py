"""A kernel's C++ signature, and the probe that makes the compiler tell it.

The probe turns each parameter's type into five integers, and uses them as the template arguments of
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

# Each name here starts with `jc_`, to stay clear of users' macros.
PRELUDE = """\
struct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct __nv_fp8_e5m2;
namespace jitcache { struct f16; struct bf16; struct e4m3; }
namespace jc_probe {
template <unsigned jc_n> struct jc_is { static const unsigned jc_value = jc_n; };
template <class jc_t, bool = __is_enum(jc_t)> struct jc_kind : jc_is<0> {};
template <class jc_t> struct jc_kind<jc_t, true> : jc_kind<__underlying_type(jc_t)> {};
KINDS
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
template <class> __device__ char jc_signature;
}
""".replace(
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


def expression(entry: str) -> str:
    return f"&jc_probe::jc_signature<decltype(jc_probe::jc_rows(&{entry}))>"


def decode(mangled: str, declared_names: list[tuple[str, ...]]) -> Signature:
    """The compiler gives no names; take them from the first declaration that has as many parameters."""
    numbers = [int(number) for number in re.findall(r"Lj(\d+)E", mangled)]
    rows = [numbers[start : start + 5] for start in range(0, len(numbers), 5)]
    names = next((names for names in declared_names if len(names) == len(rows)), ("",) * len(rows))
    return Signature(
        Parameter(name, list(_KINDS)[kind], bool(pointer), bool(const), size, alignment)
        for name, (pointer, const, kind, size, alignment) in zip(names, rows, strict=True)
    )
