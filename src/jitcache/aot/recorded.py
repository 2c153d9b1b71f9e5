"""The entries of a manifest that only a real run can make: tuning results, and Triton's kernels and failures."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from jitcache import ops
from jitcache.aot import selecting
from jitcache.artifacts import misses, stores
from jitcache.artifacts.artifact import Artifact, entry_of
from jitcache.artifacts.fetch import Destination
from jitcache.artifacts.manifest import Table
from jitcache.cache.entry import FROM_REAL_RUNS, KEY_PATTERN, TUNING, Key
from jitcache.cache.store import Query
from jitcache.compiler.target import Target
from jitcache.errors import ArgumentError, NotWarmedError
from jitcache.runtime.kernel import Kernel
from jitcache.wording import listed

_FIELDS = ("stored", "name", "target", "key")


class RecordedEntry(NamedTuple):
    name: str
    target: Target
    key: Key | None  # None stands for all that a run would use on a target for which none was recorded

    @classmethod
    def of(cls, table: Table) -> "RecordedEntry":
        if set(table) != set(_FIELDS) or not all(isinstance(value, str) for value in table.values()):
            raise ArgumentError(f"a stored entry has the strings {listed(_FIELDS)}, and nothing else.")
        if table["stored"] not in FROM_REAL_RUNS:
            raise ArgumentError(f"`stored` is {table['stored']!r}; it must be {listed(FROM_REAL_RUNS, 'or')}.")
        if not re.fullmatch(KEY_PATTERN, table["key"]):
            raise ArgumentError(f"{table['key']!r} is not a key.")
        return cls(table["name"], Target.parse(table["target"]), Key.parse(table["key"], table["stored"]))

    @property
    def request(self) -> str:
        """What sets it apart from every other job."""
        return repr(self.key or self.target)

    def fetch(self, destination: Destination) -> Artifact:
        if not (key := self.key):
            raise NotWarmedError(
                f"the manifest has tuning results or Triton's kernels, but none for {self.target}.\n"
                "  Record a real run on that GPU too."
            )
        store = stores.current()
        if hit := store.find(Query((key.request,), None, lambda entry: entry.key == key, key.kind)):
            return Artifact(*hit)
        why = f"{distrust}\n  " if (distrust := store.untrusted.get(key.request)) else misses.outages_of(store)
        raise NotWarmedError(
            f"{self} for {self.target} is not in the cache.\n  {why}Only a real run on that GPU can make it. "
            "If the program or Triton has changed, record a new manifest."
        )

    def __str__(self) -> str:
        return f"the {self.key.kind} entry {self.key.request[:12]} of {self.name}" if self.key else self.name


def for_destination(recorded: Sequence[RecordedEntry], destination: Destination) -> list[RecordedEntry | Kernel]:
    """The entries of one target, and the kernels to which `warmup --tune` has pointed its operators."""
    own = [each for each in recorded if each.target.sm == destination.target.sm]
    winners = []
    for each in own:
        if each.key and each.key.kind == TUNING and each.name in ops.__all__:
            with contextlib.suppress(NotWarmedError):  # which the entry's own job reports
                winners += selecting.of_winners(entry_of(each.fetch(destination)))
    return [*own, *winners] or [RecordedEntry("a recorded run", destination.target, None)]
