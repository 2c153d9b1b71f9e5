"""Names that a source has under nvcc with no include of its own, or through the host headers that it guards.

Each is declared only after the compiler has said that it is missing, so a source may still declare its own.
"""

import os
import re

from jitcache.compiler import libraries
from jitcache.templates import builtin, includes, scan, text
from jitcache.templates.template import Source

INT128_OPTION = "--device-int128"  # the one declaration that is an option
_TORCH, _TORCH_ATOMICS = "#include <jitcache/torch/core.h>", "#include <jitcache/torch/atomics.h>"
_INFINITY = "#define INFINITY (1.0f / 0.0f)"  # that of our <math.h> overflows, which is an error in a constant
# torch.utils.cpp_extension defines these, and extensions that do not need them undefine them.
_NO_HALF = "\n".join(
    f"#define __CUDA_NO_{each}__ 1"
    for each in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
)
DECLARATIONS = {
    "uint": "typedef unsigned int uint;",
    "ushort": "typedef unsigned short ushort;",
    "ulong": "typedef unsigned long ulong;",
    "ssize_t": "typedef long ssize_t;",
    "__u?int128(?:_t)?": INT128_OPTION,
    "__asm__|__volatile__": "#define __asm__ asm\n#define __volatile__ volatile",
    "offsetof": "#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))",
    r"u?int(?:8|16|32|64|ptr|max)_t|U?INT(?:8|16|32|64)_(?:MAX|MIN)|SIZE_MAX": "#include <stdint.h>",
    r"u?int_(?:fast|least)\d+_t": "#include <jitcache/int_fast.h>",
    r"CHAR_BIT|[SU]CHAR_(?:MAX|MIN)|U?(?:SHRT|INT|L?LONG)_(?:MAX|MIN)": "#include <limits.h>",
    r"(?:FLT|DBL)_(?:MAX|MIN|EPSILON)": "#include <float.h>",
    "INFINITY|HUGE_VALF?": _INFINITY,
    r"INFINITY|NAN|HUGE_VALF?|M_(?:E|LOG2E|LOG10E|LN2|LN10|PI|PI_[24]|[12]_PI|2_SQRTPI|SQRT2|SQRT1_2)": (
        "#include <math.h>"
    ),
    "RAND_MAX|EXIT_SUCCESS|EXIT_FAILURE": "#include <stdlib.h>",
    "cudaGridDependencySynchronize|cudaTriggerProgrammaticLaunchCompletion": "#include <jitcache/dependent_launch.h>",
    r"(?:__)?half2?|__half2\w+|__floats?2half\w*": "#include <cuda_fp16.h>",
    r"(?:__)?nv_bfloat162?|__bfloat162\w+|__floats?2bfloat16\w*": "#include <cuda_bf16.h>",
    r"__builtin_(?:ctz|clz|ffs|popcount)l{0,2}": "#include <jitcache/builtins.h>",
    r"(?:c10|at|torch)(?=\s*::)|C10_[A-Z_0-9]+|CUDA_KERNEL_ASSERT": _TORCH,
    r"gpuAtomic(?:Add|AddNoReturn|Mul|Max|Min)": _TORCH_ATOMICS,
    r"CUDA_KERNEL_LOOP(?:_TYPE)?": "#include <jitcache/torch/kernel_loop.h>",
    r"WARP_SHFL(?:_XOR|_UP|_DOWN)?|WARP_BALLOT|doLdg": "#include <jitcache/torch/warp.h>",
}
# Where to look for a member of std, the cheapest first.
_STD_HEADERS = (
    "cstdint cstddef cmath cstdlib cstring cstdio jitcache/more_std.h jitcache/int_fast.h "
    "type_traits limits utility algorithm tuple array functional complex"
)
_UNDECLARED = r'error: (?:identifier "(\w+)" is undefined|"(\w+)" is not a type name|the global scope has no "(\w+)")'
# The first of these messages does not give the name, but the line of source that follows it does.
_UNDECLARED_IN_TORCH = r'error: (?:name followed by "::" .*\n.*\b(?:c10|at|torch)\s*::|namespace "(?:c10|at|torch)\b)'
_NO_ATOMIC_ADD = r'error: no instance of overloaded function "atomicAdd" .*\n.*\(c10::'
_CLASH_WITH_HALF = r"error: (?:more than one|function .* has already been defined)(?:.*\n)?.*\b__(?:half|nv_bfloat16)"
_UNDECLARED_IN_STD = r'error: namespace "std" has no member (?:class )?"(\w+)"'


def may_need(source: Source) -> bool:
    """Whether a compile may read more than the source's own files. The key must say so before the compile can."""
    unit = source.unit
    if unit.uses_toolkit or source.entry.startswith(builtin.NAMESPACE):
        return unit.uses_toolkit
    included = {f"#include <{name.removeprefix(includes.PREFIX)}>" for name in unit.headers}
    names = "|".join(pattern for pattern, declaration in DECLARATIONS.items() if declaration not in included)
    code = "\n".join([*map(scan.device_code, unit.files.values()), source.entry, *source.options])
    return re.search(rf"\b(?:{names})\b|\bstd\s*::", code) is not None


def declarations(log: str, source: Source) -> list[str]:
    """The lines that declare what a failed compile found missing."""
    names = {"".join(groups) for groups in re.findall(_UNDECLARED, log)}
    if re.search("error: .*complete (object )?type", log):  # the signature probe declares these two, and no more
        code = "\n".join([*map(scan.device_code, source.unit.files.values()), source.entry])
        names |= {name for name in ("__half", "__nv_bfloat16") if name in code and f"struct {name}" not in code}
    if re.search(r"error: .*\n.*\b__volatile__\b", log):
        names.add("__volatile__")
    if INT128_OPTION in log:
        names.add("__int128")
    if "error: floating-point operation result is out of range" in log:
        names.add("INFINITY")
    lines = [line for pattern, line in DECLARATIONS.items() if any(re.fullmatch(pattern, name) for name in names)]
    includes_torch = bool(libraries.torch_headers(source.unit))
    if re.search(_UNDECLARED_IN_TORCH, log) and not includes_torch:
        lines.append(_TORCH)
    if re.search(_CLASH_WITH_HALF, log) and (includes_torch or "c10::" in log):
        lines.append(_NO_HALF)
    if re.search(_NO_ATOMIC_ADD, log):
        lines.append(_TORCH_ATOMICS)
    homes = filter(None, map(_header_with, set(re.findall(_UNDECLARED_IN_STD, log))))
    return [*lines, *sorted({f"#include <{header}>" for header in homes})]


def _header_with(member: str) -> str | None:
    folders = (includes.standard_dir(), libraries.supplied_dir("c"), libraries.supplied_dir("cxx"))
    for header in _STD_HEADERS.split():
        (path,) = filter(os.path.isfile, (os.path.join(folder, header) for folder in folders))
        if re.search(rf"(?:::|\busing ){member}(?:[,;]| =)", text.read(path)):
            return header
    return None
