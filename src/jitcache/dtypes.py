"""Element types: their names in array libraries, and the C++ types that hold them."""

import re

# The first C++ spelling is the one that messages use.
_TYPES: dict[str, tuple[int, tuple[str, ...]]] = {
    "bool": (1, ("bool",)),
    "int8": (1, ("signed char", "int8_t", "char")),
    "uint8": (1, ("unsigned char", "uint8_t")),
    "int16": (2, ("short", "int16_t")),
    "uint16": (2, ("unsigned short", "uint16_t")),
    "int32": (4, ("int", "int32_t")),
    "uint32": (4, ("unsigned int", "unsigned", "uint32_t")),
    "int64": (8, ("long long", "long", "int64_t")),
    "uint64": (8, ("unsigned long long", "unsigned long", "uint64_t", "size_t")),
    "float8_e4m3fn": (1, ("__nv_fp8_e4m3", "jitcache::e4m3", "c10::Float8_e4m3fn")),
    "float8_e5m2": (1, ("__nv_fp8_e5m2", "c10::Float8_e5m2")),
    "float16": (2, ("__half", "half", "jitcache::f16", "c10::Half")),
    "bfloat16": (2, ("__nv_bfloat16", "nv_bfloat16", "jitcache::bf16", "c10::BFloat16")),
    "float32": (4, ("float",)),
    "float64": (8, ("double",)),
}
_NICKNAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_COMPLEX_VECTORS = {"cuComplex": "float2", "cuFloatComplex": "float2", "cuDoubleComplex": "double2"}
_BY_SPELLING = {
    **{spelling: name for name, (_, spellings) in _TYPES.items() for spelling in (name, *spellings)},
    **_NICKNAMES,
}

ITEMSIZE = {name: size for name, (size, _) in _TYPES.items()}
COMPLEX = {"float16": "complex32", "float32": "complex64", "float64": "complex128"}  # by the dtype of their halves


def name_of(value: object) -> str | None:
    """The dtype that a name, a C++ type, or torch's, NumPy's or CuPy's dtype stands for."""
    text = value.__name__ if isinstance(value, type) else str(value)
    text = re.sub("^(at|torch)::", "c10::", " ".join(text.split()))
    return _BY_SPELLING.get(text.removeprefix("torch.").removeprefix("std::"))


def itemsize(name: str) -> int:
    """The size of an element, also of a complex one."""
    return ITEMSIZE.get(name) or int(name.removeprefix("complex")) // 8


def cpp_type(name: str) -> str:
    return _TYPES[name][1][0]


def vector(name: str) -> tuple[str, int] | None:
    """The dtype and the alignment of one of CUDA's vector types, such as `float4`."""
    name = _COMPLEX_VECTORS.get(name, name)
    base = re.sub("^u", "unsigned ", name[:-1]).replace("longlong", "long long")
    if name[-1:] not in ("2", "3", "4") or not (dtype := name_of(base)):
        return None
    return dtype, ITEMSIZE[dtype] if name[-1] == "3" else min(16, ITEMSIZE[dtype] * int(name[-1]))
