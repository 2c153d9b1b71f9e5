"""Headers beside the toolkit's: jitcache's own libraries, and CUTLASS and cuRAND from their wheels."""

import functools
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from jitcache.compiler import discovery, headers
from jitcache.compiler.toolchain import Toolchain
from jitcache.templates import finder, includes, scan, text
from jitcache.templates.includes import Unit

_CUTLASS_ROOTS = ("cutlass_library/source/include", "cutlass_library/source/tools/util/include")
# What CuTe 4.2 needs beside a CCCL from after CUDA 13.0. Each keeps the line numbers.
_CCCL_FIXES = (
    # CCCL declares std::tuple_size and tuple_element too, and no longer as variadic.
    (rb"template <[^<>]*class\.\.\. _Tp>(\s*)struct tuple_(?:size|element);", rb"\1"),
    # CCCL now has an equally good `get` for integer sequences, which loses the value's constness. This one beats both.
    (
        rb"\bget\(integer_sequence<T, Ints\.\.\.>\) \{[^}]*\};\s*\}",
        rb"\g<0> template <size_t I, int... Is> CUTE_HOST_DEVICE constexpr "
        rb"tuple_element_t<I, seq<Is...>> get(seq<Is...>) { return {}; }",
    ),
)
TORCH_HEADER = re.compile(r"(torch|ATen|c10|THC)/.*")
# Each of torch's headers leads to supplied/c/jitcache/torch/core.h. Those that declare more also lead to these.
_TORCH_PARTS = {
    "atomics.h": r"(THC)?Atomics?\.cuh|(CUDAApplyUtils|KernelUtils|UpSample)\.cuh",
    "kernel_loop.h": r"KernelUtils\.h",
    "philox.h": r"(CUDAGraphsUtils|PhiloxUtils|UnpackRaw)\.cuh",
    "warp.h": r"(THC)?DeviceUtils\.cuh|block_reduce\.cuh",
}


class Cutlass(NamedTuple):
    roots: tuple[str, ...]
    digest: str  # of every header, since a version says nothing of a patch
    wheels: tuple[str, ...]  # its .dist-info folder, if it has one


def supplied_dir(language: str) -> str:
    return os.path.join(finder.builtin_dir(), "supplied", language)


def search_path(unit: Unit, toolchain: Toolchain) -> list[str]:
    """All the folders that the compiler may read. The key knows each by a version or a digest."""
    ours = [supplied_dir("c"), includes.standard_dir()]
    toolkit = headers.of(toolchain).directories
    # Without libcu++, `__has_include(<type_traits>)` must stay false. With it, our cub/cub.cuh must beat CUB's.
    has_cccl = any(os.path.isdir(os.path.join(folder, "cuda/std")) for folder in toolkit)
    cutlass, curand = cutlass_for(unit), curand_for(unit, toolchain)
    wheels = [*(cutlass.roots if cutlass else ()), *([curand] if curand else ())]
    return [*([supplied_dir("cxx")] if has_cccl else []), *toolkit, *wheels, *ours]


def torch_headers(unit: Unit) -> dict[str, str]:
    """A text that leads to our headers, for each of torch's that the unit includes and `include_dirs` did not have.

    A header that `__has_include` asks about stays missing, because what depends on the answer is usually host code.
    """
    wanted = set(filter(TORCH_HEADER.fullmatch, unit.external))
    for each in unit.files.values() if wanted else ():
        wanted -= set(scan.HAS_INCLUDE.findall(each))
    found = {}
    for header in sorted(wanted):
        parts = [part for part, names in _TORCH_PARTS.items() if re.fullmatch(names, os.path.basename(header))]
        found[header] = "\n".join(f"#include <jitcache/torch/{part}>" for part in ("core.h", *parts))
    return found


def curand_for(unit: Unit, toolchain: Toolchain) -> str | None:
    """The folder of cuRAND's device headers, if the unit asks for one that `include_dirs` did not have."""
    if not any(header.startswith(headers.CURAND_PREFIX) for header in unit.external):
        return None
    major = toolchain.release[0]
    wheel = "nvidia/curand/include" if major == 12 else f"nvidia/cu{major}/include"
    folders = [*headers.of(toolchain).directories, *(os.path.join(each, wheel) for each in discovery.package_dirs())]
    return next((folder for folder in folders if os.path.isfile(os.path.join(folder, "curand_kernel.h"))), None)


@functools.cache
def curand_digest(folder: str) -> str:
    return headers.digest_of((folder,), prefix="curand")


def needs_cccl(header: str) -> bool:
    """Whether it is one of the C++ headers that are ours only where libcu++ is installed."""
    return os.path.isfile(os.path.join(supplied_dir("cxx"), header))


def cutlass_for(unit: Unit) -> Cutlass | None:
    """The wheel's CUTLASS, if the unit asks for a header of it that `include_dirs` did not have."""
    if not any(header.startswith(headers.CUTLASS_PREFIXES) for header in unit.external):
        return None
    return _cutlass_in(tuple(discovery.package_dirs()))


@functools.cache
def _cutlass_in(package_dirs: tuple[str, ...]) -> Cutlass | None:
    for folder in package_dirs:
        if os.path.isdir(os.path.join(folder, _CUTLASS_ROOTS[0])):
            roots = tuple(os.path.join(folder, root) for root in _CUTLASS_ROOTS)
            wheels = [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith("nvidia_cutlass-")]
            return Cutlass(roots, headers.digest_of(roots), tuple(sorted(wheels)))
    return None


def look_again(unit: Unit) -> None:
    """Forget what the installed headers hold, since they may have been edited while this process ran."""
    headers.edits.cache_clear()
    curand_digest.cache_clear()
    if cutlass_for(unit):
        _cutlass_in.cache_clear()


@functools.cache
def patched_headers(cutlass: Cutlass) -> Mapping[str, str]:
    """The CUTLASS headers that cannot be compiled as they are, rewritten.

    One that includes a sibling by its bare name gets the full one. Under --no-source-include it would not find it, and
    listing its folder would let "mma.h" mean the wrong file.
    """
    quoted = re.compile(rb'#[ \t]*include[ \t]*"(?!cute/|cutlass/)([^"\n]+)"')
    found = {}
    for root in cutlass.roots:
        for folder, _, names in os.walk(root):
            for name in names:
                with open(os.path.join(folder, name), "rb") as file:
                    written = file.read()
                rewritten = quoted.sub(functools.partial(_with_full_name, root, folder), written)
                for pattern, replacement in _CCCL_FIXES if "/cute" in folder else ():
                    rewritten = re.sub(pattern, replacement, rewritten)
                if rewritten != written:
                    found[os.path.relpath(os.path.join(folder, name), root)] = text.decode(rewritten)
    return found


def _with_full_name(root: str, folder: str, include: re.Match[bytes]) -> bytes:
    sibling = os.path.join(folder, os.fsdecode(include[1]))
    return b'#include "%b"' % os.fsencode(os.path.relpath(sibling, root)) if os.path.isfile(sibling) else include[0]
