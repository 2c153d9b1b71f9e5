"""The texts that NVRTC gets for a source: the hashed ones, marked so that its log says what it read and where."""

import re

from jitcache.compiler import libraries
from jitcache.templates import includes, scan
from jitcache.templates.options import wants_line_info
from jitcache.templates.template import Source

MACRO_INCLUDE = "jc_include"

# A remark survives -w, and the first pragma overrides --diag-suppress.
_REPORTED_INCLUDE = f"""\
#define jc_quote(...) #__VA_ARGS__
#define jc_expand(...) jc_quote(__VA_ARGS__)
#pragma nv_diag_remark 20200
{{line}}
#pragma message("{MACRO_INCLUDE} " jc_expand({{operand}}))
{{line}}
#include {{operand}}"""


def files(source: Source) -> dict[str, str]:
    """The main file, and then each header that is passed in memory."""
    unit = source.unit
    texts = unit.files
    for name in unit.macro_includers:
        texts |= _with_reported_includes(source, name)
    for name in unit.files:
        texts[name] = f"{_line(source, name, 1)}\n{texts[name]}"
    # A source that brings its own <stdint.h> may disagree with ours, which cuda.h would include, on uint64_t.
    if "uint64_t" in texts.get(own := f"{includes.PREFIX}stdint.h", ""):
        texts.setdefault("stdint.h", f'#include "{own}"')
    if cutlass := libraries.cutlass_for(unit):
        texts |= {name: text for name, text in libraries.patched_headers(cutlass).items() if name not in texts}
    return texts


def unhashed_include(log: str, source: Source) -> tuple[str, str] | None:
    """The place and the name of an include by a macro that may have read a file which the key knows nothing of."""
    for match in re.finditer(rf'(?m)^(.*): [^:\n]*: #pragma message: "{MACRO_INCLUDE} ["<] ?(.*?) ?[">]"$', log):
        if includes.escapes(match[2].replace("\\", "/")) and match[2] not in source.unit.headers:
            return match[1], match[2]
    return None


def _with_reported_includes(source: Source, name: str) -> dict[str, str]:
    """Move each include by a macro to a header that logs the name. More lines in place would shift the file's own."""
    text = source.unit.files[name]
    moved = {}
    for each in reversed(scan.references(text)):
        if each.header is None and not each.unsupported_reason:
            operand, header = text[each.start : each.end], f"{MACRO_INCLUDE}/{name}/{each.start}"
            line = _line(source, name, text.count("\n", 0, each.start) + 1)
            moved[header] = _REPORTED_INCLUDE.format(line=line, operand=scan.blank(operand, literals=False))
            text = f'{text[: each.start]}"{header}"' + "\n" * operand.count("\n") + text[each.end :]
    return {name: text, **moved}


def _line(source: Source, name: str, number: int) -> str:
    shown = source.unit.paths.get(name, name) if wants_line_info(source.options) else name
    shown = re.sub(r'["\\\0-\x1f]', "?", shown)  # NVRTC would copy these into the PTX unescaped
    return f'#line {number} "{shown}"'
