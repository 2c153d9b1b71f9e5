"""Compile a source with the probes that make the compiler describe its kernels and variables."""

from collections.abc import Sequence
from typing import NamedTuple

from jitcache.compiler import nvrtc, signature, symbols
from jitcache.compiler.choice import Choice
from jitcache.compiler.signature import Signature, Variable
from jitcache.templates.template import EVERY_KERNEL, Source


class CompiledKernel(NamedTuple):
    symbol: str
    signature: Signature


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    kernels: dict[str, CompiledKernel]  # by entry
    variables: dict[str, Variable]


def compile_source(source: Source, choice: Choice, subject: str) -> Compiled:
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
    expressions = [each for entry in entries for each in (entry, signature.expression(entry))]
    expressions += [each for name in variables for each in (f"&{name}", signature.variable_expression(name))]
    cubin, ptx, lowered = nvrtc.compile_program(source, choice, subject, signature.PRELUDE, expressions)
    probed = list(zip(lowered[::2], lowered[1::2], strict=True))
    declared = nvrtc.declared_kernels(source)
    kernels = {}
    for entry, (symbol, probe) in zip(entries, probed, strict=False):
        names = [each.parameters for each in declared if _function_name(each.name) == _function_name(entry)]
        kernels[entry] = CompiledKernel(symbol, signature.decode(probe, names))
    described = [signature.decode_variable(*each) for each in probed[len(entries) :]]
    return Compiled(cubin, ptx, kernels, dict(zip(variables, described, strict=True)))


def _function_name(entry: str) -> str:
    return entry.partition("<")[0].rpartition("::")[2].strip()
