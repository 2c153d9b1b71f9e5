"""Compile on a miss, and lay the result out as an entry. A hit never imports this."""

import contextlib
import json
import time
import zlib
from collections.abc import Callable, Iterator

from jitcache import counters, log, settings
from jitcache.artifacts import stores
from jitcache.artifacts.artifact import RESOURCES
from jitcache.cache.entry import Entry, Key
from jitcache.cache.store import Hit, Query
from jitcache.compiler import cubin, probing
from jitcache.compiler.choice import Choice
from jitcache.compiler.probing import Compiled, CompiledKernel
from jitcache.compiler.target import Target
from jitcache.errors import CompileError
from jitcache.templates.template import Source, label


def once(query: Query, key: Key, subject: str, make: Callable[[], Entry]) -> Hit:
    """Make an entry and publish it, unless another thread or rank is already doing so."""
    return stores.current().find_or_build(query, key, subject, settings.current().lock_timeout, make)


@contextlib.contextmanager
def counted(what: str) -> Iterator[None]:
    """Count and log the compile in its body."""
    started = time.monotonic()
    try:
        yield
    except CompileError:
        counters.add("compile_errors")
        raise
    finally:
        counters.add("compile_seconds", time.monotonic() - started)
    counters.add("compiles")
    log.info(f"compiled {what} in {time.monotonic() - started:.2f} s")


def build(key: Key, source: Source, wanted: Target, choice: Choice, subject: str) -> Entry:
    with counted(f"{label(source)} for {wanted} with {choice.toolchain}"):
        compiled = probing.compile_source(source, choice, subject)
    return _to_entry(key, source, wanted, choice, compiled)


def _to_entry(key: Key, source: Source, wanted: Target, choice: Choice, compiled: Compiled) -> Entry:
    metadata: dict[str, object] = {
        "name": source.name,
        "entry": source.entry,
        "params": dict(source.call.params),
        "options": list(source.options),
        "wanted": str(wanted),
        "target": str(choice.target),
        "nvrtc": list(choice.toolchain.release),
    }
    kernels = {entry: _describe(kernel, compiled.cubin) for entry, kernel in compiled.kernels.items()}
    if source.entries:
        variables = {name: [*each[:3], list(each.shape), each.const] for name, each in compiled.variables.items()}
        elements = {name: each.element for name, each in compiled.variables.items()}
        metadata |= {"kernels": kernels, "variables": variables, "variable_elements": elements}
        if compiled.variable_layouts:
            metadata["variable_layouts"] = {name: each.to_row() for name, each in compiled.variable_layouts.items()}
    else:
        metadata |= kernels[source.entry]
    texts = json.dumps(list(source.unit.files.items()))
    return Entry(key, metadata, (compiled.cubin, zlib.compress(compiled.ptx), zlib.compress(texts.encode())))


def _describe(kernel: CompiledKernel, image: bytes) -> dict[str, object]:
    """The fields of `Metadata` that each kernel of a module has for itself."""
    info = cubin.kernel_info(image, kernel.symbol) if image else None
    structs = {"layouts": [each and each.to_row() for each in kernel.layouts], "read_only": list(kernel.read_only)}
    return {
        "symbol": kernel.symbol,
        "signature": [list(parameter[:-1]) for parameter in kernel.signature],
        "resources": {name: getattr(info, name) for name in RESOURCES if info},
        "elements": [parameter.element for parameter in kernel.signature],
        **(structs if kernel.layouts else {}),
    }
