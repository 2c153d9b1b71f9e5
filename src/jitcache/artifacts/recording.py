"""`JITCACHE_RECORD`: add what this process uses to a manifest that all ranks share."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from jitcache import log
from jitcache.artifacts import manifest
from jitcache.artifacts.manifest import Table
from jitcache.cache import files
from jitcache.cache.key import digest
from jitcache.errors import JitCacheError
from jitcache.process import state
from jitcache.templates import text
from jitcache.templates.template import Source

_LOCK_SECONDS = 10


def note_operator(path: str, name: str, settings: Mapping[str, object]) -> None:
    """Record the operator and its settings. Variants are not recorded, because each GPU selects its own."""
    _note(path, {"operator": name, **settings}, {})


def note_source(path: str, source: Source) -> None:
    unit, call, home = source.unit, source.call, os.path.dirname(path)
    table: Table = {}
    if template := unit.paths.get(unit.filename):
        relative = os.path.relpath(template, home)
        table["template"] = call.resource or (relative if "/" in relative else f"./{relative}")
    elif not unit.headers:
        table["source"] = unit.text
    table |= call.params
    include_dirs = [os.path.relpath(folder, home) for folder in unit.include_dirs if template]
    keywords = {
        "entry": call.entry,
        "entries": list(call.entries),
        "options": list(call.options),
        "include_dirs": include_dirs,
    }
    table |= {name: value for name, value in keywords.items() if value}
    if "source" not in table:
        table["copy"] = digest(unit.files.items())[:12]
    _note(path, table, unit.files)


def _note(path: str, table: Table, copied: Mapping[str, str]) -> None:
    addition = manifest.format_kernel(table)
    if (path, addition) in state.recorded:
        return
    try:
        files.make_directories(os.path.dirname(path))
        with _exclusive(path), open(path, "a+b", buffering=0, opener=files.open_regular) as file:
            file.seek(0)
            before = file.read(text.MAX_SOURCE_BYTES)
            start = "" if before.strip() else manifest.HEADER
            content = start or text.normalise(before.decode("utf-8", "surrogateescape"))
            known = manifest.parse(content, path)
            if table not in known.kernels:
                more = addition
                if "copy" in table and table["copy"] not in known.copies:
                    more += manifest.format_copy(table["copy"], copied)
                manifest.parse(content + more, path)  # never leave it unreadable
                _append(file.fileno(), text.encode(start + more), len(before))
    except (OSError, JitCacheError) as error:
        log.warn_once(("record", path), f"cannot record to {path}: {error}")
    state.recorded.add((path, addition))


def _append(descriptor: int, data: bytes, size_before: int) -> None:
    if os.write(descriptor, data) < len(data):
        os.ftruncate(descriptor, size_before)
        raise OSError("the disk is full")


@contextlib.contextmanager
def _exclusive(path: str) -> Iterator[None]:
    """A lock made with O_EXCL, which holds across nodes where flock may not. An append is safe without it."""
    import filelock

    lock = filelock.SoftFileLock(f"{path}.lock")
    try:
        lock.acquire(_LOCK_SECONDS, poll_interval=0.01)
    except TimeoutError:
        files.remove(f"{path}.lock")  # its holder is dead or stopped, and should delay nobody else
    except OSError:
        pass  # the file may be writable where its directory is not
    try:
        yield
    finally:
        lock.release()
