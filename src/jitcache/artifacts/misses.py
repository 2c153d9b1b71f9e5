"""Say why a kernel is not in the cache: how it differs from the nearest entry that is."""

import contextlib
import difflib
import time
import zlib

from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Metadata, sources
from jitcache.artifacts.successors import successor
from jitcache.cache.entry import Entry
from jitcache.cache.key import COMPILED
from jitcache.cache.store import Store
from jitcache.compiler.target import Target
from jitcache.templates import builtin
from jitcache.templates.template import Source

_SEARCH_SECONDS = 3


def explain(store: Store, source: Source, wanted: Target, request: str) -> str:
    """Why the kernel is missing, and then how to build it."""
    found = []
    for entry, _ in store.walk(request, time.monotonic() + _SEARCH_SECONDS, keys.kind(source)):
        if entry.key.kind not in COMPILED:
            continue
        metadata = Metadata.of(entry)
        if Target.parse(metadata.wanted).sm == wanted.sm and _is_earlier_form(entry, source):
            return (
                "An earlier release of jitcache built it, and it has changed since.\n  Run: jitcache warmup --upgrade"
            )
        if metadata.name != source.name and metadata.entry != source.entry:
            continue
        with contextlib.suppress(ValueError, TypeError, zlib.error):
            differences = _differences(entry, source, wanted)
            likeness = difflib.SequenceMatcher(None, metadata.entry, source.entry).ratio()
            # Another target or parameter is the likelier story, and an older source the less likely.
            distance = (len(differences), "compiler" not in differences, "source" in differences, -likeness)
            found.append((distance, differences, entry.key))
    places = ", ".join(tier.where for tier in store.tiers) or "memory"
    remedy = f"Record a run with JITCACHE_RECORD=FILE, then: jitcache warmup --manifest FILE --arch {wanted}"
    if source.entry.startswith(builtin.NAMESPACE) and any(tier.name == "remote" for tier in store.tiers):
        remedy += "\n  If an earlier release of jitcache filled the remote cache, run: jitcache warmup --upgrade"
    if not found:
        return f"There is no entry for {source.name} in {places}.\n  {remedy}"
    _, differences, key = min(found, key=lambda each: each[0])
    return f"The nearest entry, {key.request[:12]}, differs in {'; and in '.join(differences.values())}.\n  {remedy}"


def _is_earlier_form(entry: Entry, source: Source) -> bool:
    """Whether the entry holds a built-in kernel that `source` has replaced."""
    metadata = Metadata.of(entry)
    today = successor(metadata) if source.entry.startswith(builtin.NAMESPACE) else None
    if not today or (today.entry, today.options, today.unit.files) != (source.entry, source.options, source.unit.files):
        return False
    return entry.key.request != keys.request(source, Target.parse(metadata.wanted))


def _differences(entry: Entry, source: Source, wanted: Target) -> dict[str, str]:
    metadata, unit = Metadata.of(entry), source.unit
    (filename, text), *rest = sources(entry).items()
    headers, found = dict(rest), {}
    if text != unit.text:
        found["source"] = f"the source ({unit.paths.get(unit.filename, 'the given text')} has changed)"
    if filename != unit.filename:
        found["filename"] = f"the file's name (it has {filename}, not {unit.filename})"
    for name in sorted({*headers, *unit.headers}):
        if headers.get(name) != unit.headers.get(name):
            found[name] = f"the header {unit.paths.get(name, name)}"
    for what, theirs, ours in (
        ("kind", f"a {entry.key.kind}", f"a {keys.kind(source)}"),
        ("entries" if source.entries else "template parameters", metadata.entry, source.entry),
        ("options", " ".join(metadata.options) or "none", " ".join(source.options) or "none"),
        ("target", metadata.wanted, str(wanted)),
    ):
        if theirs != ours:
            found[what] = f"the {what} (it has {theirs}, not {ours})"
    compiler = "the compiler (it is from NVRTC {}.{}, whose code this driver cannot load)"
    return found or {"compiler": compiler.format(*metadata.nvrtc)}
