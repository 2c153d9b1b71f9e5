"""Compile a source with the probes that make the compiler describe its kernels and variables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jitcache import log
from jitcache.compiler import constants, nvrtc, signature, symbols
from jitcache.compiler.choice import Choice
from jitcache.compiler.signature import Parameter, Signature, Variable
from jitcache.errors import CompileError
from jitcache.templates import builtin
from jitcache.templates.template import EVERY_KERNEL, Source

if TYPE_CHECKING:
    from jitcache.compiler.layout import Layout


class CompiledKernel(NamedTuple):
    symbol: str
    signature: Signature
    layouts: Sequence["Layout | None"] = ()  # for each parameter, if any is a struct and its fields are known
    read_only: Sequence[list[int]] = ()  # likewise, the offsets of the pointers in it that are never written through


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    kernels: dict[str, CompiledKernel]  # by entry
    variables: dict[str, Variable]
    variable_layouts: dict[str, "Layout"]
    declared: list[str]  # as a `Program`'s


def compile_source(source: Source, choice: Choice, subject: str) -> Compiled:
    compiled = _compile_entries(source, choice, subject)
    if source.entry.startswith(builtin.NAMESPACE):  # an operator packs its own structs
        return compiled
    try:
        return _with_layouts(compiled, source, choice, subject)
    except (CompileError, ValueError) as error:
        log.warning(f"the structs of {subject} can be given only as bytes, since their fields are not known: {error}")
        return compiled


def _with_layouts(compiled: Compiled, source: Source, choice: Choice, subject: str) -> Compiled:
    kernels = {name: each for name, each in compiled.kernels.items() if any(one.is_struct for one in each.signature)}
    variables = {name: each for name, each in compiled.variables.items() if each.kind == "struct" and not each.const}
    if not (kernels or variables):
        return compiled
    from jitcache.compiler import dataflow, reflection

    subjects = [reflection.Subject.of_kernel(name, each.signature) for name, each in kernels.items()]
    subjects += [reflection.Subject.of_variable(name, each.size) for name, each in variables.items()]
    found = iter(reflection.layouts(source, choice, subject, subjects, compiled.declared))
    ptx = compiled.ptx.decode(errors="replace")
    for name, kernel in kernels.items():
        layouts = [_as_declared(*each) for each in zip(next(found), kernel.signature, strict=True)]
        for index, size in symbols.struct_sizes(ptx, kernel.symbol).items():
            if (layout := layouts[index]) and size != (declared := kernel.signature[index].size):
                log.warning(
                    f"{name} cannot take {layout.type} as a dict: its sizeof is {declared}, but {choice.toolchain} "
                    f"gives it {size} bytes in the code. #pragma pack or alignas on a member can do that."
                )
                layouts[index] = None
        pointers = [[at for at, one in each.pointers() if not one.const] if each else [] for each in layouts]
        kernels[name] = kernel._replace(layouts=layouts, read_only=dataflow.never_written(ptx, kernel.symbol, pointers))
    of_variables = {name: layout for name, (layout,) in zip(variables, found, strict=True) if layout}
    return compiled._replace(kernels=compiled.kernels | kernels, variable_layouts=of_variables)


def _as_declared(layout: "Layout | None", parameter: Parameter) -> "Layout | None":
    """Give a parameter's layout what only the signature knows, such as that it is a complex number."""
    return layout and layout._replace(parameter=parameter._replace(size=layout.parameter.size))


def _compile_entries(source: Source, choice: Choice, subject: str) -> Compiled:
    if not source.entries:
        return _compile(source, choice, subject, [source.entry], [])
    # A probe needs a name, and some are known only after a first pass. NVRTC has no way to list them sooner.
    entries = [entry for entry in source.entries if entry != EVERY_KERNEL]
    first = _compile(source, choice, subject, entries, [])
    ptx = first.ptx.decode(errors="replace")
    unlisted = [name for name in symbols.kernels(ptx) if EVERY_KERNEL in source.entries and name not in entries]
    variables = symbols.variables(ptx, source.unit.files.values())
    return _compile(source, choice, subject, entries + unlisted, variables) if unlisted or variables else first


def _compile(
    source: Source, choice: Choice, subject: str, entries: Sequence[str], variables: Sequence[str]
) -> Compiled:
    epilogue, functions = constants.probes(entries)
    source = source._replace(unit=source.unit._replace(text=source.unit.text + epilogue))
    expressions = [each for function in functions for each in (function, signature.expression(function))]
    expressions += [each for name in variables for each in (f"&{name}", signature.variable_expression(name))]
    cubin, ptx, lowered, implicit = nvrtc.compile_program(source, choice, subject, signature.PRELUDE, expressions)
    probed = list(zip(lowered[::2], lowered[1::2], strict=True))
    declared = nvrtc.declared_kernels(source)
    kernels = {}
    for entry, (symbol, probe) in zip(entries, probed, strict=False):
        names = [each.parameters for each in declared if _function_name(each.name) == _function_name(entry)]
        kernels[entry] = CompiledKernel(symbol, signature.decode(probe, names))
    described = [signature.decode_variable(*each) for each in probed[len(entries) :]]
    return Compiled(cubin, ptx, kernels, dict(zip(variables, described, strict=True)), {}, implicit)


def _function_name(entry: str) -> str:
    return entry.partition("<")[0].rpartition("::")[2].strip()
