"""Compile on a miss, and lay the result out as an entry. A hit never imports this."""

import json
import time
import zlib

from jitcache import counters, log
from jitcache.artifacts.artifact import Metadata
from jitcache.cache.entry import Entry
from jitcache.cache.key import Key
from jitcache.compiler import cubin, probing
from jitcache.compiler.choice import Choice
from jitcache.compiler.probing import Compiled
from jitcache.compiler.target import Target
from jitcache.errors import CompileError
from jitcache.templates.template import Source


def build(key: Key, source: Source, wanted: Target, choice: Choice, subject: str) -> Entry:
    started = time.monotonic()
    try:
        compiled = probing.compile_source(source, choice, subject)
    except CompileError:
        counters.add("compile_errors")
        raise
    counters.add("compiles")
    log.info(f"compiled {source.entry} for {wanted} with {choice.toolchain} in {time.monotonic() - started:.2f} s")
    return _to_entry(key, source, wanted, choice, compiled)


def _to_entry(key: Key, source: Source, wanted: Target, choice: Choice, compiled: Compiled) -> Entry:
    resources = {}
    if info := compiled.cubin and cubin.kernel_info(compiled.cubin, compiled.symbol):
        resources = {
            "registers": info.registers,
            "shared_bytes": info.shared_bytes,
            "local_bytes": info.local_bytes,
        }
    metadata = Metadata(
        name=source.name,
        entry=source.entry,
        params=dict(source.call.params),
        options=list(source.options),
        wanted=str(wanted),
        target=str(choice.target),
        nvrtc=list(choice.toolchain.release),
        symbol=compiled.symbol,
        signature=[list(parameter) for parameter in compiled.signature],
        resources=resources,
    )
    texts = json.dumps(list(source.unit.files.items()))
    return Entry(key, metadata._asdict(), (compiled.cubin, zlib.compress(compiled.ptx), zlib.compress(texts.encode())))
