"""Compile a source with the probes that make the compiler describe its kernels."""

from typing import NamedTuple

from jitcache.compiler import nvrtc, signature
from jitcache.compiler.choice import Choice
from jitcache.compiler.signature import Signature
from jitcache.templates.template import Source


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    symbol: str
    signature: Signature


def compile_source(source: Source, choice: Choice, subject: str) -> Compiled:
    expressions = [source.entry, signature.expression(source.entry)]
    cubin, ptx, (symbol, probe) = nvrtc.compile_program(source, choice, subject, signature.PRELUDE, expressions)
    function = _function_name(source.entry)
    declared = [each.parameters for each in nvrtc.declared_kernels(source) if _function_name(each.name) == function]
    return Compiled(cubin, ptx, symbol, signature.decode(probe, declared))


def _function_name(entry: str) -> str:
    return entry.partition("<")[0].rpartition("::")[2].strip()
