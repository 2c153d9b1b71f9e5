"""Point at the host code in a file that failed to compile. This only words an error: nothing is stripped."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jitcache.templates import includes, scan

_HOST_HEADER = re.compile(
    r"(torch|ATen|c10|pybind11|nanobind|tvm|boost|nvtx3|sys(?!/types)|GL)/.*|thrust/(host|device)_\w+\.h"
    r"|cub/device/.*|(cublas|cudnn|cufft|cusparse|cusolver|nccl|nvml|nvToolsExt|nvrtc|cuda_profiler_api)\w*\.h"
    r"|(Python|curand|unistd|fcntl|pthread|dlfcn|dirent|getopt|signal|errno|ctype|strings|memory|malloc|omp|mpi)\.h"
    r"|\w+intrin\.h|(io|i|o|f|s)stream|iomanip|iosfwd|string|string_view|vector|list|deque|queue|stack|regex"
    r"|(unordered_)?(map|set)|memory|chrono|random|thread|mutex|atomic|future|condition_variable|filesystem"
    r"|exception|stdexcept|typeinfo|cerrno|cctype"
)
_HOST_SIGN = re.compile(
    r"<<<|\b(?:__host__|throw|FILE|stderr|stdout|PYBIND11_MODULE|TORCH_\w+|AT_DISPATCH\w+)\b"
    r"|\b(?:torch|at|c10|pybind11|py|thrust)::\w+"
    r"|\bstd::(?:cout|cerr|endl|[io]?(?:string|f)?stream|string|vector|map|chrono|\w+_ptr|\w+_error|mt19937)\b"
    r"|\b(?:main|exit|s?rand|cuda(?!GridDep|TriggerProg)[A-Z]\w*(?<!_t)|cu(?!C[a-z]{3,4}f?\b)[A-Z]\w+)(?=\s*\()"
    r"|\b(?:cublas|cudnn|cufft|cusparse|nccl)[A-Z]\w*"
)
_DEVICE_MARK = re.compile(r"\b(?:__global__|__device__|__constant__|[A-Z_]*(?:DEVICE|GLOBAL)(?:_INLINE)?)\b")
_DEFINE = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)((?:\\\n|[^\n])*)")
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:\\\n|[^\n])*")
_NAME = re.compile(r"\b(?:struct|class)\s+(\w+)\s*[:{]|(?<!\w)(?!__)(\w+)\s*(?:<[^(){};]*>\s*)?[(=;\[]")


class Span(NamedTuple):
    first: int  # lines, from 1
    last: int
    sign: str  # what gives it away


def is_host_header(name: str) -> bool:
    return _HOST_HEADER.fullmatch(name.removeprefix(includes.PREFIX)) is not None


def spans(text: str, error_lines: Collection[int] = ()) -> list[Span]:
    """The host includes and declarations that no guard hides yet, with neighbours joined.

    A declaration that is not marked for the device is host code if it shows a sign of that, uses other host code,
    or holds one of `error_lines`.
    """
    code = scan.device_code(text)
    signs = {
        range(each.start, each.end): f"#include <{each.header.removeprefix(includes.PREFIX)}>"
        for each in scan.references(text)
        if each.header and is_host_header(each.header) and not each.host_only
    }
    macros = dict(_DEFINE.findall(code))
    host_names = {name for name, body in macros.items() if _HOST_SIGN.search(body) and not _DEVICE_MARK.search(body)}
    bare = _DIRECTIVE.sub(lambda match: " " * len(match[0]), code)
    for where in _declarations(bare, macros):
        declaration = bare[where.start : where.stop]
        if _DEVICE_MARK.search(re.split(r"\{", declaration)[0]) or "__device__" in declaration:
            continue
        uses = next((word for word in re.findall(r"\w+", declaration) if word in host_names), None)
        sign = match[0] if (match := _HOST_SIGN.search(declaration)) else uses
        first, last = _lines(text, where)
        if sign or any(first <= line <= last for line in error_lines):
            signs[where] = sign or "not marked __device__"
            if name := _NAME.search(re.sub(r"^template\s*<[^{(]*?>", "", declaration)):
                host_names.add(name[1] or name[2])
    found: list[Span] = []
    end = 0
    for where in sorted(signs, key=lambda each: each.start):
        first, last = _lines(text, where)
        if found and re.fullmatch(r"[\s;]*(#\s*include\s*)?", code[end : where.start]):
            found[-1] = found[-1]._replace(last=last)
        else:
            found.append(Span(first, last, signs[where]))
        end = where.stop
    return found


def _lines(text: str, where: range) -> tuple[int, int]:
    first = text.count("\n", 0, where.start) + 1
    return first, first + text.count("\n", where.start, where.stop)


def _declarations(code: str, macros: Collection[str]) -> Iterator[range]:
    """The extent of each declaration in a namespace, by matching brackets."""
    start, depth = None, 0
    for match in re.finditer(r"[\w\"]+|\S", code):
        token = match[0]
        if start is None and token in ("}", ";"):
            continue
        start = match.start() if start is None else start
        if depth == 0 and token == "{" and re.match(r'(inline\s+)?namespace\b|extern\s*" *"\s*\{', code[start:]):
            start = None
            continue
        depth += (token in "{(") - (token in "})")
        if depth or token not in ";})":
            continue
        following = code[match.end() : match.end() + 200].lstrip()[:1]
        head = code[start : match.start()].partition("(")[0].strip()
        if token == ";" or (following not in (";", ",", "{") and (token == "}" or head in macros)):
            yield range(start, match.end())
            start = None
