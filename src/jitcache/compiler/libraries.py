"""Headers that go by `-I` beside the toolkit's: jitcache's own C and C++ libraries, and CUTLASS from its wheel."""

import functools
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from jitcache.compiler import discovery, headers
from jitcache.compiler.toolchain import Toolchain
from jitcache.templates import finder, includes, text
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
    cutlass = cutlass_for(unit)
    return [*([supplied_dir("cxx")] if has_cccl else []), *toolkit, *(cutlass.roots if cutlass else ()), *ours]


def needs_cccl(header: str) -> bool:
    """Whether it is one of the C++ headers that are ours only where libcu++ is installed."""
    return header in os.listdir(supplied_dir("cxx"))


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
