"""Triton's `CacheManager` over the store. Tried on Triton 3.6, 3.7 and 3.9."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from triton import knobs
from triton.runtime import cache

from jitcache import counters, log, settings
from jitcache.artifacts import stores
from jitcache.artifacts.triton_groups import Group, key_of, validate
from jitcache.cache.entry import TRITON, DamagedError, Key
from jitcache.cache.store import Query
from jitcache.compat.triton import unpacked
from jitcache.compat.triton.flight import Flight, stack
from jitcache.errors import NotWarmedError

_unpacked: dict[Key, dict[str, str]] = {}  # the groups that this process has written out


class CacheManager(cache.CacheManager):  # type: ignore[misc]
    """Triton makes one for each compile. It calls `get_group`, and after a miss `put` for each file and `put_group`.

    Any other use, such as for a launcher, a dump or an override, goes to Triton's own manager.
    """

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self._override, self._dump = override, dump
        self._target = ""
        self._folder: str | None = None
        self._compiled: dict[str, bytes] | None = None  # by file name, between a miss and `put_group`
        self._flight: Flight | None = None

    @functools.cached_property
    def _stock(self) -> Any:
        return cache.FileCacheManager(self.key, override=self._override, dump=self._dump)

    def get_file(self, filename: str) -> str | None:
        path: str | None = self._stock.get_file(filename)
        return path

    def get_group(self, filename: str) -> dict[str, str] | None:
        compiling = None if self._override or self._dump else _shareable_compile()
        if not compiling:
            paths: dict[str, str] | None = self._stock.get_group(filename)
            return paths
        self._target = f"sm_{compiling.f_locals['target'].arch}"
        name = filename.removesuffix(".json")
        key, store = key_of(self.key, name), stores.current()
        query = Query((key.request,), key.toolchain, lambda entry: False, TRITON)
        always = knobs.compilation.always_compile
        if always or not (hit := store.find(query)):
            what = f"the Triton kernel {name} for {self._target}"
            _report_miss(what, key, always)
            self._flight = None if always else Flight(store, query, key, what, compiling)
            if not (hit := self._flight.wait() if self._flight else None):
                self._compiled = {}
                return None
        files = {f"{name}.{suffix}": data for suffix, data in Group.of(hit.entry).files.items()}
        paths = _unpacked.get(key)
        if not paths or not all(map(os.path.exists, paths.values())):
            paths = _unpacked[key] = {each: self._write(each, data) for each, data in files.items()}
        self._copy_for_inductor(filename, files)
        return dict(paths)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        if self._compiled is None:
            return str(self._stock.put(data, filename, binary))
        self._compiled[filename] = data if isinstance(data, bytes) else str(data).encode()
        return self._write(filename, self._compiled[filename])

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        if self._compiled is None:
            self._stock.put_group(filename, group)
            return
        name = filename.removesuffix(".json")
        files = {each: data for each, data in self._compiled.items() if each in group}
        self._compiled = None
        counters.add("compiles")
        by_suffix = {each.removeprefix(f"{name}."): data for each, data in files.items()}
        entry = Group(self.key, name, self._target, by_suffix).to_entry()
        try:
            validate(entry)
            stores.current().publish(entry)
            _unpacked[entry.key] = dict(group)
        except DamagedError as reason:
            log.warn_once("triton group", f"the Triton kernel {name} is not cached: {reason}.")
        finally:
            if self._flight:
                self._flight.finish()
        self._copy_for_inductor(filename, files)

    def _write(self, filename: str, data: bytes) -> str:
        try:
            self._folder = self._folder or unpacked.new_folder()
            return unpacked.write(self._folder, filename, data)
        except OSError as error:
            message = f"cannot unpack Triton's kernels ({error}), so they go to {knobs.cache.dir}. Set TMPDIR."
            log.warn_once("triton unpack", message)
            return str(self._stock.put(data, filename))

    def _copy_for_inductor(self, filename: str, files: dict[str, bytes]) -> None:
        """Inductor's static launcher and bundler bypass the manager, and read Triton's own directory.

        They do so in the parent of a compile worker, perhaps after it has ended, so the copy is left to Inductor.
        """
        if "torch._inductor" not in sys.modules or not _called_from("torch._inductor."):
            return
        try:
            paths = {name: self._copy(name, data) for name, data in files.items()}
            if self._stock.get_group(filename) != paths:
                self._stock.put_group(filename, paths)
        except OSError as error:
            log.warn_once("triton copy", f"cannot copy Triton's kernels for Inductor ({error}). Set TRITON_CACHE_DIR.")

    def _copy(self, name: str, data: bytes) -> str:
        with contextlib.suppress(OSError):
            if (path := self.get_file(name)) and Path(path).read_bytes() == data:
                return path
        return str(self._stock.put(data, name))


def _called_from(prefix: str) -> FrameType | None:
    frames = stack(sys._getframe(1))
    return next((frame for frame in frames if frame.f_globals.get("__name__", "").startswith(prefix)), None)


def _shareable_compile() -> FrameType | None:
    """The frame of the `triton.compile` that is asking, unless its result must stay out of the tiers."""
    frame = _called_from("triton.compiler.compiler")
    if not frame or getattr(frame.f_locals.get("target"), "backend", None) != "cuda":
        reason = "it is not from triton.compile for an NVIDIA GPU"
    elif knobs.compilation.override or knobs.compilation.use_ir_loc:
        # The first changes the code under the same key, and the second points it at files that have to stay.
        reason = "TRITON_KERNEL_OVERRIDE or USE_IR_LOC is set"
    else:
        return frame
    log.warn_once(reason, f"a Triton kernel is left to Triton's own cache, and is never frozen: {reason}.")
    return None


def _report_miss(what: str, key: Key, always: bool) -> None:
    if (on_miss := settings.current().on_miss) == "compile":
        return
    if always:
        message = f"{what} must be compiled although the cache is frozen.\n  Unset TRITON_ALWAYS_COMPILE."
    else:
        from jitcache.artifacts import misses

        store = stores.current()
        places = ", ".join(tier.where for tier in store.tiers) or "memory"
        why = store.untrusted.get(key.request, f"It was not found in {places}.")
        message = (
            f"{what} was not warmed.\n  {misses.outages_of(store)}{why}\n"
            "  Run the same work once with the same Triton and GPU model: "
            "JITCACHE_ON_MISS=compile jitcache run --cache-triton -- COMMAND"
        )
    if on_miss == "error":
        raise NotWarmedError(message)
    log.warning(message)
