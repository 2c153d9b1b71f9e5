"""The cost of a look-up and of a publish with 10,000 entries present, against that with 100."""

import functools
import random
import tempfile
import time
from pathlib import Path

import harness

import jitcache
from jitcache.artifacts.artifact import entry_of, validate
from jitcache.cache.directory import Directory
from jitcache.cache.entry import Entry
from jitcache.cache.key import Key
from jitcache.cache.store import Query, Store
from jitcache.settings import Settings

SIZES = (100, 10_000)
BATCH, ROUNDS = 50, 41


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


def main() -> None:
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
    main()
