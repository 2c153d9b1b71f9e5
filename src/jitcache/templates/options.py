"""Compiler options: put them in one form, and refuse those whose effect cannot be keyed."""

import re
from collections.abc import Iterable, Mapping

from jitcache.errors import TemplateError
from jitcache.templates import text
from jitcache.templates.block import Value, spell

Defines = Mapping[str, Value | None] | Iterable[str]

_REFUSED = {
    r"-I|--?include-path": "pass the directory in include_dirs=, so that its headers are hashed",
    r"--?include\b|--?pre-include": "write an #include in the source, so that the header is hashed",
    r"--?arch\b|--?gpu-architecture|--?gencode": "jitcache sets the target; use compile(target) or --arch",
    r"--?(\w+-)?pch|--?options-file|-optf|@": "it makes the compiler read files that are not hashed",
    r"--?dlto\b|--?dlink-time-opt|--?optix-ir|--?(device-c|dc)$|--?(rdc|relocatable-device-code)=true": (
        "its output needs a link step, and jitcache loads cubins"
    ),
}

# Left for NVRTC to refuse, since what it takes differs between releases.
_NVCC_ONLY = {
    r"-O\d?$|--optimize": "NVRTC always optimises device code",
    r"-Xcompiler|--compiler-options|-ccbin|--compiler-bindir|-Xlinker|-shared|-fPIC|-fopenmp|-[lL]|-W|-g$": (
        "it is for the host's compiler or linker, with any value that follows it"
    ),
    r"--?(expt-)?(relaxed-constexpr|extended-lambda)": "device code may always use lambdas and constexpr functions",
    r"--threads|-t$|-c$|-o$|--?(cubin|ptx|fatbin)$|-Xfatbin|--?keep": "it is about how nvcc runs, and what it writes",
}


def normalise(options: str | Iterable[str], defines: Defines = ()) -> tuple[str, ...]:
    """Options and defines as one checked tuple. A string is split as a shell would, and a mapping is sorted."""
    if isinstance(options, str):
        import shlex

        try:
            options = shlex.split(options)
        except ValueError as error:
            raise TemplateError(f"cannot split the options {options!r}: {error}.") from None
    if isinstance(defines, Mapping):
        defines = [name if value is None else f"{name}={spell(value)}" for name, value in sorted(defines.items())]
    elif isinstance(defines, str):
        defines = [defines]
    return tuple(_checked(option) for option in (*options, *(f"-D{define}" for define in defines)))


def _checked(option: object) -> str:
    if not isinstance(option, str) or "\n" in option or "\r" in option:
        raise TemplateError(f"a compiler option or define must be one line of text, not {option!r}.")
    option = text.check(option, f"the option {option!r}").strip()
    if not option.startswith("-D"):
        for pattern, why in _REFUSED.items():
            if re.match(pattern, option):
                raise TemplateError(f"the option {option!r} is refused: {why}.")
    return option


def wants_debugging(options: Iterable[str]) -> bool:
    return any(option.lstrip("-") in ("G", "device-debug") for option in options)


def wants_line_info(options: Iterable[str]) -> bool:
    return any(option.lstrip("-") in ("lineinfo", "generate-line-info", "G", "device-debug") for option in options)


def advice_on(unknown: str, options: Iterable[str]) -> list[str]:
    """What to do about an option that NVRTC does not know. It names only the first, so this lists all of nvcc's."""
    reasons = {option: why for option in options for pattern, why in _NVCC_ONLY.items() if re.match(pattern, option)}
    advice = [f"Drop {option}, which is nvcc's: {why}." for option, why in reasons.items()]
    return advice if unknown in reasons else [f"Drop {unknown}, or check its spelling.", *advice]
