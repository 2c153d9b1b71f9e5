"""Compile one source with NVRTC."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitcache import log
from jitcache.compiler import diagnostics, implicit, libraries, pool
from jitcache.compiler.choice import Choice
from jitcache.compiler.toolchain import Toolchain
from jitcache.errors import CompileError
from jitcache.templates import includes, scan
from jitcache.templates.options import wants_debugging, wants_line_info
from jitcache.templates.template import Source
from jitcache.templates.text import decode, encode
from jitcache.wording import byte_size, indented, printable

_MACRO = re.compile(r"-D(?!_|NDEBUG\b)([^=]+)(?:=(.*))?")  # the two exceptions are meant for NVRTC's header
_FIRST_WITH_HAS_INCLUDE = (12, 4)
_FIRST_WITH_SYNTAX_ONLY = (12, 4)
_MAX_WARNINGS = 10  # for one compile
_MACRO_INCLUDE = "jc_include"

# A remark survives -w, and the first pragma overrides --diag-suppress.
_REPORTED_INCLUDE = f"""\
#define jc_quote(...) #__VA_ARGS__
#define jc_expand(...) jc_quote(__VA_ARGS__)
#pragma nv_diag_remark 20200
{{line}}
#pragma message("{_MACRO_INCLUDE} " jc_expand({{operand}}))
{{line}}
#include {{operand}}"""


class Program(NamedTuple):
    cubin: bytes
    ptx: bytes
    lowered: list[str]  # the mangled name of each name expression
    declared: list[str]  # the lines for the names that the source takes for granted


class _Debugging(NamedTuple):
    """An NVRTC with workers of its own. After one compile with `-G`, a process optimises all later ones less."""

    toolchain: Toolchain

    @property
    def library(self) -> str:
        return self.toolchain.library

    @property
    def binding(self) -> tuple[str, ...]:
        return self.toolchain.binding

    def __str__(self) -> str:
        return str(self.toolchain)


def compile_program(
    source: Source, choice: Choice, subject: str, prelude: str, expressions: Sequence[str], declared: Sequence[str] = ()
) -> Program:
    """Compile `prelude` and then the source, instantiating what the name expressions name.

    `declared` is that of an earlier `Program` of this source. It saves the failed compiles that found it out.
    """
    declared = list(declared)
    reply, messages = _ask_until_declared(source, choice, subject, prelude, declared, expressions)
    if found := _unhashed_include(messages, source):
        why = f"{found[0]}: a macro names {found[1]}, which was not hashed. Name the file in the #include itself."
        raise CompileError(printable(f"{choice.toolchain} cannot compile {subject}:\n{indented(why)}"))
    if "failure" in reply:
        explanation = diagnostics.explain(messages, reply["failure"], source, choice.toolchain, expressions)
        if "out of memory" in explanation.lower().replace("_", " "):
            explanation += f"\nA compile may use {byte_size(pool.MEMORY_LIMIT)} of memory."
        raise CompileError(printable(f"{choice.toolchain} cannot compile {subject}:\n{indented(explanation)}"))
    if messages:
        log.info(f"{choice.toolchain} on {subject}:\n{indented(messages)}")
        for warning in diagnostics.users_warnings(messages, source)[:_MAX_WARNINGS]:
            log.warn_once(warning, warning)
    return Program(reply["cubin"], reply["ptx"], reply["lowered"], declared)


def log_of_failure(source: Source, choice: Choice, subject: str, declared: list[str]) -> str | None:
    """Check a source, and return the log if it has errors. `declared` carries over from one call to the next."""
    if choice.toolchain.release >= _FIRST_WITH_SYNTAX_ONLY:
        source = source._replace(options=(*source.options, "--fdevice-syntax-only"))
    reply, messages = _ask_until_declared(source, choice._replace(ptx_only=True), subject, "", declared, [])
    return messages if "failure" in reply else None


def _ask_until_declared(
    source: Source, choice: Choice, subject: str, prelude: str, declared: list[str], expressions: Sequence[str]
) -> tuple[Any, str]:
    """The compiler's reply and its log, once `declared` has been given each missing name that nvcc would have had."""
    while True:
        reply = _ask(source, choice, subject, prelude, declared, expressions)
        messages = diagnostics.with_users_paths(decode(reply["log"]), source)
        missing = implicit.declarations(messages, source) if "failure" in reply and implicit.may_need(source) else []
        if set(missing) <= set(declared):
            return reply, messages
        declared += [line for line in dict.fromkeys(missing) if line not in declared]


def _ask(
    source: Source, choice: Choice, subject: str, prelude: str, declared: Sequence[str], expressions: Sequence[str]
) -> Any:
    files = _marked_files(source)
    folders = libraries.search_path(source.unit, choice.toolchain) if source.unit.uses_toolkit or declared else []
    if choice.toolchain.release < _FIRST_WITH_HAS_INCLUDE:
        files = _with_has_include_answered(files, folders)
    (filename, main), *included = files.items()
    options = [*_options(source, choice), *(f"--include-path={folder}" for folder in folders)]
    options += [each for each in declared if each == implicit.INT128_OPTION]
    lines = sorted(
        set(declared) - {implicit.INT128_OPTION}, key=lambda line: ("#include" in line, declared.index(line))
    )
    # Under another name, so that a warning about the prelude is not taken for one about the source.
    before = "\n".join(['#line 1 "<jitcache>"', prelude, *lines, _macros(source)])
    request = (
        "compile",
        encode(filename),
        encode(f"{before}{main}\n"),
        {encode(name): encode(text + "\n") for name, text in included},
        [encode(option) for option in options],
        [encode(expression) for expression in expressions],
    )
    compiler = _Debugging(choice.toolchain) if wants_debugging(source.options) else choice.toolchain
    return pool.ask(compiler, request, f"compiling {subject}")


def _marked_files(source: Source) -> dict[str, str]:
    """The main file and each header that is passed in memory, marked so that the log says what was read and where."""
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
    return texts | {name: text for name, text in libraries.torch_headers(unit).items() if name not in texts}


def _unhashed_include(log: str, source: Source) -> tuple[str, str] | None:
    """The place and the name of an include by a macro that may have read a file which the key knows nothing of."""
    for match in re.finditer(rf'(?m)^(.*): [^:\n]*: #pragma message: "{_MACRO_INCLUDE} ["<] ?(.*?) ?[">]"$', log):
        if includes.escapes(match[2].replace("\\", "/")) and match[2] not in source.unit.headers:
            return match[1], match[2]
    return None


def _with_reported_includes(source: Source, name: str) -> dict[str, str]:
    """Move each include by a macro to a header that logs the name. More lines in place would shift the file's own."""
    text = source.unit.files[name]
    moved = {}
    for each in reversed(scan.references(text)):
        if each.header is None and not each.unsupported_reason:
            operand, header = text[each.start : each.end], f"{_MACRO_INCLUDE}/{name}/{each.start}"
            line = _line(source, name, text.count("\n", 0, each.start) + 1)
            moved[header] = _REPORTED_INCLUDE.format(line=line, operand=scan.blank(operand, literals=False))
            text = f'{text[: each.start]}"{header}"' + "\n" * operand.count("\n") + text[each.end :]
    return {name: text, **moved}


def _line(source: Source, name: str, number: int) -> str:
    shown = source.unit.paths.get(name, name) if wants_line_info(source.options) else name
    shown = re.sub(r'["\\\0-\x1f]', "?", shown)  # NVRTC would copy these into the PTX unescaped
    return f'#line {number} "{shown}"'


def _with_has_include_answered(files: dict[str, str], folders: Sequence[str]) -> dict[str, str]:
    """Answer each `__has_include`. NVRTC 12.1 takes all as false, and would silently compile the other branch."""

    def answer(query: re.Match[str]) -> str:
        header = query[1]
        return str(int(header in files or any(os.path.isfile(os.path.join(each, header)) for each in folders)))

    return {name: scan.HAS_INCLUDE.sub(answer, text) for name, text in files.items()}


def _options(source: Source, choice: Choice) -> list[str]:
    """NVRTC's options, but for the search path. A change to what they do to the code needs a new key version."""
    architecture = str(choice.target).replace("sm_", "compute_" if choice.ptx_only else "sm_")
    # Without --no-source-include, a header in the working directory would beat the hashed one.
    options = [f"--gpu-architecture={architecture}", "--no-source-include"]
    # As in nvcc, generic lambdas and constexpr functions then need no __device__.
    options.append("--device-as-default-execution-space")
    if choice.toolchain.release >= (12, 9):
        options.append("--no-cache")  # or NVRTC loads the driver and calls cuInit
    if not any(option.startswith(("-std", "--std")) for option in source.options):
        options.append("--std=c++17")
    users = [option for option in source.options if not _MACRO.fullmatch(option)]
    # The signature probe needs C++14, which takes all that C++11 does.
    return [*options, *(re.sub(r"^--?std=c\+\+11$", "--std=c++14", option) for option in users)]


def _macros(source: Source) -> str:
    """Write `-D` options as `#define` lines. As an option, -DT=float would also break NVRTC's built-in header."""
    matches = filter(None, map(_MACRO.fullmatch, source.options))
    return "".join(f"#define {match[1]} {'1' if match[2] is None else match[2]}\n" for match in matches)


def declared_kernels(source: Source) -> list[scan.Declaration]:
    return scan.kernels_in(source.unit.files.values())
