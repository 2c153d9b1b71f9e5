"""Compile one source, and word the failure if it does not."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jitcache import log
from jitcache.compiler import headers, inputs, libraries, pool
from jitcache.compiler.choice import Choice
from jitcache.errors import CompileError
from jitcache.templates import scan
from jitcache.templates.template import Source
from jitcache.templates.text import decode, encode
from jitcache.wording import byte_size, indented, printable, suggest

_MACRO = re.compile(r"-D(?!_|NDEBUG\b)([^=]+)(?:=(.*))?")  # the two exceptions are meant for NVRTC's header
_MAX_LOG_LINES = 80
# Warnings too: mixing <stdint.h> with cuda/std gives dozens, which would crowd the error out.
_BESIDE_THE_POINT = re.compile(r"\S.*?:\d+: (warning|remark) #|Remark: |\d+ .*detected in the compilation")
_NAME_MAP = "__nv_name_map"  # where NVRTC says that an error in the entry's name is


class Program(NamedTuple):
    cubin: bytes
    ptx: bytes
    lowered: list[str]  # the mangled name of each name expression


def compile_program(source: Source, choice: Choice, subject: str, prelude: str, expressions: Sequence[str]) -> Program:
    """Compile `prelude` and then the source, instantiating what the name expressions name."""
    (filename, main), *included = inputs.files(source).items()
    request = (
        "compile",
        encode(filename),
        encode(f"{prelude}{_macros(source)}{main}\n"),
        {encode(name): encode(text + "\n") for name, text in included},
        [encode(option) for option in _options(source, choice)],
        [encode(expression) for expression in expressions],
    )
    reply = pool.ask(choice.toolchain, request, f"compiling {subject}")
    messages = _with_users_paths(decode(reply["log"]), source)
    if found := inputs.unhashed_include(messages, source):
        raise CompileError(printable(f"{found[0]}: a macro names {found[1]}, which is not hashed. Name the file."))
    if "failure" in reply:
        explanation = _explain(messages, reply["failure"], source, choice)
        if "out of memory" in explanation.lower().replace("_", " "):
            explanation += f"\nA compile may use {byte_size(pool.MEMORY_LIMIT)} of memory."
        raise CompileError(printable(f"{choice.toolchain} cannot compile {subject}:\n{indented(explanation)}"))
    if messages:
        log.info(f"{choice.toolchain} on {subject}:\n{indented(messages)}")
    return Program(reply["cubin"], reply["ptx"], reply["lowered"])


def _options(source: Source, choice: Choice) -> list[str]:
    """All the options that NVRTC gets. A change to what they do to the code needs a new key version."""
    architecture = str(choice.target).replace("sm_", "compute_" if choice.ptx_only else "sm_")
    # Without --no-source-include, a header in the working directory would beat the hashed one.
    options = [f"--gpu-architecture={architecture}", "--no-source-include"]
    # As in nvcc, generic lambdas and constexpr functions then need no __device__.
    options.append("--device-as-default-execution-space")
    if choice.toolchain.release >= (12, 9):
        options.append("--no-cache")  # or NVRTC loads the driver and calls cuInit
    if not any(option.startswith(("-std", "--std")) for option in source.options):
        options.append("--std=c++17")
    if source.unit.uses_toolkit:
        options += [f"--include-path={folder}" for folder in libraries.search_path(source.unit, choice.toolchain)]
    users = [option for option in source.options if not _MACRO.fullmatch(option)]
    # The signature probe needs C++14, which takes all that C++11 does.
    return [*options, *(re.sub(r"^--?std=c\+\+11$", "--std=c++14", option) for option in users)]


def _macros(source: Source) -> str:
    """As an option, -DT=float would also rewrite NVRTC's own built-in header, and break it."""
    matches = filter(None, map(_MACRO.fullmatch, source.options))
    return "".join(f"#define {match[1]} {'1' if match[2] is None else match[2]}\n" for match in matches)


def declared_kernels(source: Source) -> list[scan.Declaration]:
    texts = [source.unit.text, *source.unit.headers.values()]
    return [kernel for text in texts if "__global__" in text for kernel in scan.kernels(text)]


def _with_users_paths(messages: str, source: Source) -> str:
    def located(match: re.Match[str]) -> str:
        return f"{source.unit.paths.get(match[1], match[1])}:{match[2]}: "

    messages = re.sub(r"nvrtc: warning: Architectures prior to .*\n?", "", messages)
    return re.sub(r"(?m)^(\S.*?)\((\d+)\): ", located, messages).strip()


def _explain(messages: str, failure: str, source: Source, choice: Choice) -> str:
    paragraphs = [part for part in messages.split("\n\n") if not _BESIDE_THE_POINT.match(part)]
    in_source = [part for part in paragraphs if not part.startswith(_NAME_MAP)]
    if in_source != paragraphs and not any("error" in part for part in in_source):
        return _explain_entry(paragraphs, source)
    lines = "\n".join(in_source).splitlines() or [failure]
    if len(lines) > _MAX_LOG_LINES:
        lines[_MAX_LOG_LINES:] = [f"... and {len(lines) - _MAX_LOG_LINES} more lines"]
    if missing := re.search(r'(?:could not|cannot) open source file "([^"]+)"', messages):
        if package := headers.package_for(missing[1], choice.toolchain):
            lines.append(f"{missing[1]} comes with the CUDA toolkit: pip install {package}")
        else:
            lines.append("Headers are looked for beside the file that includes them, then in include_dirs.")
    return "\n".join(lines)


def _explain_entry(paragraphs: list[str], source: Source) -> str:
    names = [kernel.name for kernel in declared_kernels(source)]
    function = source.entry.partition("<")[0].strip()
    errors = [part.splitlines()[0].partition("error: ")[2] for part in paragraphs if part.startswith(_NAME_MAP)]
    reason = next((error for error in errors if error and "jc_" not in error), "it is ambiguous")
    if function not in names:
        hint = f"{suggest(function, names).strip()} Kernels in the source: {', '.join(names) or 'none'}."
    elif "<" not in source.entry:
        hint = f'If it is a template, give its arguments, as in entry="{function}<float>".'
    else:
        hint = "Check its template arguments."
    return f"The entry {source.entry!r} does not name one __global__ function: {reason}.\n{hint.strip()}"
