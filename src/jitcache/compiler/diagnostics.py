"""Turn NVRTC's log into what a user needs: the cause of a failure, or the warnings about their own code."""

import os
import re
import shlex
from collections.abc import Callable, Sequence

from jitcache.compiler import headers, host_code, libraries
from jitcache.compiler.toolchain import Toolchain
from jitcache.templates import builtin, includes, scan
from jitcache.templates.options import advice_on
from jitcache.templates.template import Source
from jitcache.wording import suggest

_MAX_LOG_LINES = 80
_MAX_LOG_LINES_WITH_HOST_CODE = 9  # most of the others follow from it
# Warnings too: mixing <stdint.h> with cuda/std gives dozens, which would crowd the error out.
_BESIDE_THE_POINT = re.compile(r"\S.*?:\d+: (warning|remark) #|Remark: |\d+ .*detected in the compilation")
_NAME_MAP = "__nv_name_map"  # where NVRTC says that an error in a name expression is
_PLACE = re.compile(r"(?m)^(\S.*?):(\d+): (catastrophic error|error|warning)\b")
_INSTANTIATED = re.compile(r"(?m) at line (\d+)(?: of (.+))?$")
_MISSING = re.compile(r'(?:could not|cannot) open source file "([^"]+)"')
_SYSTEM_HEADERS = re.compile(r"/usr/(local/)?include(/[^/]*-linux-gnu|/c\+\+.*)?")
_ABOUT_TORCH = (
    "jitcache supplies only some of torch's device code: its number types, accessors, TensorInfo, acc_type and atomics."
)


def with_users_paths(log: str, source: Source) -> str:
    def located(match: re.Match[str]) -> str:
        return f"{source.unit.paths.get(match[1], match[1])}:{match[2]}: "

    log = re.sub(r"nvrtc: warning: Architectures prior to .*\n?", "", log)
    log = re.sub(r"(?m)( at line \d+ of )(.+)$", lambda each: each[1] + source.unit.paths.get(each[2], each[2]), log)
    return re.sub(r"(?m)^(\S.*?)\((\d+)\): ", located, log).strip()


def users_warnings(log: str, source: Source) -> list[str]:
    """Each warning that is about the user's own files, with its line of code."""
    names = _users_files(source)
    found = []
    for paragraph in log.split("\n\n"):
        place = _PLACE.match(paragraph)
        if place and place[3] == "warning" and place[1] in names and not _is_due_to_us(paragraph, source):
            found.append("\n".join(paragraph.splitlines()[:3]))
    return found


def _is_due_to_us(warning: str, source: Source) -> bool:
    """Whether it is about a macro that one of our headers also defines, or the arithmetic that makes our INFINITY."""
    if re.search("#(222|39)-D", warning):
        return any(re.search("INFINITY|HUGE_VAL", text) for text in source.unit.files.values())
    return any(folder in warning for folder in (includes.standard_dir(), libraries.supplied_dir("")))


def explain(log: str, failure: str, source: Source, toolchain: Toolchain, expressions: Sequence[str]) -> str:
    """The errors of a failed compile, and then what to do about them."""
    paragraphs = [part for part in log.split("\n\n") if not _BESIDE_THE_POINT.match(part)]
    in_source = [part for part in paragraphs if not part.startswith(_NAME_MAP)]
    if in_source != paragraphs and not any("error" in part for part in in_source):
        return _explain_entry([part for part in paragraphs if part.startswith(_NAME_MAP)], source, expressions)
    lines = "\n".join(in_source).splitlines() or [failure]
    to_guard = _what_to_guard(log, source)
    limit = _MAX_LOG_LINES_WITH_HOST_CODE if to_guard else _MAX_LOG_LINES
    if len(lines) > limit:
        lines[limit:] = [f"... and {len(lines) - limit} more lines"]
    missing = _MISSING.search(log)
    if missing and not (to_guard and host_code.is_host_header(missing[1])):
        lines.append(_where_to_find(missing[1], source, toolchain))
    lines += about_include_dirs(source.unit)
    if unresolved := re.search(r"Unresolved extern function '(.*)'", log):
        lines.append(
            f"{unresolved[1]} is declared but not defined. Nothing is linked, so a function from another file "
            "must be defined in a header, or that file must be included."
        )
    if not to_guard and re.search(r"error: .*(\n.*)?\b(c10|at|torch)(::|\")", "\n".join(lines)):
        lines.append(_ABOUT_TORCH)
    if "cute/container/" in log and "tuple_size.h" in log:
        lines.append("This CUTLASS and this CCCL declare std::tuple_size differently. Use the nvidia-cutlass wheel.")
    if option := re.search(r"(?:unrecognized|unknown) option (\S+)", log):
        lines += advice_on(option[1], source.options)
    return "\n".join([*lines, *to_guard])


def _users_files(source: Source) -> dict[str, str]:
    """The name in the unit of each file of the user's, by what the log calls it."""
    unit = source.unit
    return {unit.paths.get(name, name): name for name in unit.files if not includes.is_stand_in(unit, name)}


def errors_in(log: str, name_of: Callable[[str], str]) -> list[host_code.Error]:
    """The errors of a log. `name_of` gives the name by which the caller knows each file."""
    found = []
    for paragraph in log.split("\n\n"):
        if (place := _PLACE.search(paragraph)) and place[3] != "warning":
            callers = [(path, line) for line, path in _INSTANTIATED.findall(paragraph)]
            places = [(name_of(path or place[1]), int(line)) for path, line in [place.group(1, 2), *callers]]
            found.append(host_code.Error(paragraph[place.end() :].partition("\n")[0], places))
    return found


def about_include_dirs(unit: includes.Unit) -> list[str]:
    """Advice on each folder of headers that NVRTC cannot compile."""
    advice = []
    for folder in unit.include_dirs:
        if _SYSTEM_HEADERS.fullmatch(folder):
            advice.append(f"Drop {folder} from include_dirs: NVRTC cannot compile the host's C and C++ headers.")
        elif os.path.isfile(os.path.join(folder, "torch/extension.h")) or folder.endswith("torch/csrc/api/include"):
            advice.append(f"Drop {folder} from include_dirs: jitcache supplies the device code of torch's headers.")
    return advice


def _what_to_guard(log: str, source: Source) -> list[str]:
    """The host code in the main file and in each file with an error, if some error is due to host code."""
    unit, names = source.unit, _users_files(source)
    if source.entry.startswith(builtin.NAMESPACE) or about_include_dirs(unit):
        return []
    host = host_code.HostCode({name: unit.files[name] for name in names.values()}, unit.headers)
    errors = errors_in(log, lambda path: names.get(path, path))
    places = [place for error in errors for place in error.places if place[0] in host.files]
    # A source with guards is written for nvcc too, where an unmarked function is the host's and may use what they hide.
    has_guards = any(scan.GUARD in text for text in unit.files.values())
    host.find(errors, sorted({unit.filename, *(name for name, _ in places)}), trust_errors=has_guards)
    found, blamed = [], bool(re.search(r"/(thrust|cub/device)/.*error|/memory\.h:", log))
    for name, text in unit.files.items():
        for start, end, reason in host.joined(name):
            first, last = (text.count("\n", 0, position) + 1 for position in (start, end))
            found.append(f"  {unit.paths.get(name, name)}:{first}{f'-{last}' * (last > first)}: {reason}")
            blamed |= any(each == name and first <= line <= last for each, line in places)
    if not (found and blamed):
        return []
    advice = f"NVRTC compiles only device code. Put this host code between `#ifndef {scan.GUARD}` and `#endif`:"
    if unit.filename not in unit.paths:
        return [advice, *found]
    words = [unit.paths[unit.filename], *(f"-I{folder}" for folder in unit.include_dirs)]
    words += [option for option in source.call.options if option.startswith("-D")]
    return [advice, *found, f"This adds those guards and any others: jitcache guard --write {shlex.join(words)}"]


def _where_to_find(header: str, source: Source, toolchain: Toolchain) -> str:
    if libraries.needs_cccl(header):
        package = headers.package_for("cuda/std", toolchain)
        return f"<{header}> is built on the CUDA toolkit's libcu++: pip install {package}"
    if header.startswith(headers.CUTLASS_PREFIXES):
        if cutlass := libraries.cutlass_for(source.unit):
            return f"The CUTLASS in {cutlass.roots[0]} has no {header}. Name a checkout's include/ in include_dirs."
        return f"{header} comes with CUTLASS: pip install nvidia-cutlass, or name a checkout's include/ in include_dirs"
    if header.startswith("curand"):
        package = "nvidia-curand-cu12" if toolchain.release[0] == 12 else "nvidia-curand"
        return f"{header} comes with cuRAND: pip install {package}"
    if header.startswith("cupy/"):
        return f"{header} comes with CuPy. Name the folder cupy/_core/include in include_dirs."
    if package := headers.package_for(header, toolchain):
        return f"{header} comes with the CUDA toolkit: pip install {package}"
    return (
        "Headers are looked for beside the file that includes them, then in include_dirs.\n"
        f"If only host code needs {header}, put its #include between `#ifndef {scan.GUARD}` and `#endif`."
    )


def _explain_entry(paragraphs: list[str], source: Source, expressions: Sequence[str]) -> str:
    kernels = [kernel.name for kernel in scan.kernels_in(source.unit.files.values())]
    errors = [part.splitlines()[0].partition("error: ")[2] for part in paragraphs]
    reason = next((error for error in errors if error and "jc_" not in error), "it is ambiguous")
    entry = _entry_at_fault(paragraphs, expressions) or source.entry
    function = entry.partition("<")[0].strip()
    if re.search(r"\b(c10|at|torch)::", entry) and re.search(r'"(c10|at|torch)\b', reason):
        hint = _ABOUT_TORCH
    elif function not in kernels:
        hint = f"{suggest(function, kernels).strip()} Kernels in the source: {', '.join(kernels) or 'none'}."
    elif "<" not in entry:
        hint = f'If it is a template, give its arguments, as in entry="{function}<float>".'
    else:
        hint = "Check its template arguments."
    return f"The entry {entry!r} does not name one __global__ function: {reason}.\n{hint.strip()}"


def _entry_at_fault(paragraphs: list[str], expressions: Sequence[str]) -> str | None:
    """The entry that the log quotes, alone or inside its probe."""
    quoted = re.findall(r'Input name expression was: "(.*)"|#pragma nv_mangled_name (.*)', "\n".join(paragraphs))
    by_spelling = {each.replace(" ", ""): each for each in expressions if "jc_" not in each}
    for spelling in ("".join(groups).replace(" ", "") for groups in quoted):
        inside = [each for each in by_spelling if each == spelling or f"{each})" in spelling]
        if inside:
            return by_spelling[max(inside, key=len)].removeprefix("&")
    return None
