"""How costs grow: a look-up and a publish with the entries present; recording, replay and --check with the kernels."""

import contextlib
import functools
import io
import json
import random
import tempfile
import time
from pathlib import Path

import harness

import jitcache
from jitcache import cli
from jitcache.aot import replay, warmup
from jitcache.artifacts import recording, stores
from jitcache.artifacts.artifact import entry_of, validate
from jitcache.cache.directory import Directory
from jitcache.cache.entry import Entry, Key
from jitcache.cache.store import Query, Store
from jitcache.settings import Settings

SIZES = (100, 10_000)
BATCH, ROUNDS = 50, 41
KERNELS, MANIFEST_ROUNDS = (50, 500), 5
TEMPLATE = """\
// /// kernel
// entry = "fill<N>"
// [params]
// N = 0
// ///
#include "value.h"
template <int N> __global__ void fill(int* out) { *out = VALUE + N; }
"""


class Filled:
    def __init__(self, folder: Path, model: Entry, count: int) -> None:
        self.directory, self.model = Directory(str(folder), Settings().max_size), model
        self.random = random.Random(count)
        self.keys = [self.publish() for _ in range(count)]

    def publish(self) -> Key:
        key = self.model.key._replace(request=self.random.randbytes(32).hex())
        assert Store([self.directory], validate).write(self.directory, self.model._replace(key=key)) is None
        return key

    def time_publishes(self) -> float:
        started = time.perf_counter()
        added = [self.publish() for _ in range(BATCH)]
        elapsed = time.perf_counter() - started
        for key in added:
            self.directory.remove(key)
        return elapsed / BATCH

    def time_look_ups(self) -> float:
        started = time.perf_counter()
        for key in self.random.sample(self.keys, BATCH):
            assert Store([self.directory], validate).find(Query((key.request,), key.toolchain, bool))
        return (time.perf_counter() - started) / BATCH


class Recorded:
    """A manifest of `count` kernels, and a cache that has them all for sm_89. Times are CPU seconds."""

    def __init__(self, folder: Path, count: int) -> None:
        folder.mkdir()
        (folder / "value.h").write_text("#define VALUE 1\n")
        (folder / "fill.cu").write_text(TEMPLATE)
        self.manifest, self.cache = folder / "run.toml", folder / "cache"
        self.kernels = [jitcache.get(folder / "fill.cu", N=n) for n in range(count)]
        jitcache.configure(dir=self.cache, local_dir="off")
        jitcache.warmup(*self.kernels, arch="sm_89")
        self.time_recording()

    def time_recording(self) -> float:
        self.manifest.unlink(missing_ok=True)
        recording.recorded.clear()
        started = time.process_time()
        for kernel in self.kernels:
            recording.note_source(str(self.manifest), kernel.source)
        return time.process_time() - started

    def time_replay(self) -> float:
        started = time.process_time()
        jobs = warmup.plan(replay.selections(str(self.manifest)), warmup.destinations("sm_89"))
        assert len(jobs) == len(self.kernels)
        return time.process_time() - started

    def time_check(self, arch: str, outcome: str) -> float:
        jitcache.configure(dir=self.cache)
        stores.state.stores.clear()
        started = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            cli.main(["warmup", "--manifest", str(self.manifest), "--arch", arch, "--check", "--json"])
        elapsed = time.process_time() - started
        assert len(json.loads(printed.getvalue())[outcome]) == len(self.kernels)
        return elapsed


def manifests() -> None:
    methods = {
        "recording": Recorded.time_recording,
        "replay": Recorded.time_replay,
        "--check, all present": functools.partial(Recorded.time_check, arch="sm_89", outcome="artifacts"),
        "--check, all missing": functools.partial(Recorded.time_check, arch="sm_90", outcome="errors"),
    }
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        runs = {str(count): Recorded(Path(folder, str(count)), count) for count in KERNELS}
        for label, method in methods.items():
            contestants = {name: functools.partial(method, each) for name, each in runs.items()}
            results[label] = harness.interleaved(contestants, MANIFEST_ROUNDS)
    rows = [[label, *(f"{1e3 * seconds:.1f}" for seconds in times.values())] for label, times in results.items()]
    harness.table(["", *(f"{count:,} kernels (ms)" for count in KERNELS)], rows)
    for label, times in results.items():
        harness.at_most(label, times[str(KERNELS[1])] / times[str(KERNELS[0])], 12)


def entries() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jitcache.configure(dir=Path(folder, "model"))
        model = entry_of(jitcache.warmup("rmsnorm", arch="sm_89", dtype="bfloat16")[0])
        caches = {str(count): Filled(Path(folder, str(count)), model, count) for count in SIZES}
        results = {
            label: harness.interleaved({name: functools.partial(method, each) for name, each in caches.items()}, ROUNDS)
            for label, method in (("look-up", Filled.time_look_ups), ("publish", Filled.time_publishes))
        }
    rows = [[label, *(f"{1e6 * seconds:.0f}" for seconds in times.values())] for label, times in results.items()]
    harness.table(["", *(f"{count:,} entries (µs)" for count in SIZES)], rows)
    for label, times in results.items():
        harness.at_most(label, times[str(SIZES[1])] / times[str(SIZES[0])], 1.3)


if __name__ == "__main__":
    entries()
    print()
    manifests()
