"""An index of a store's kernels and modules, in which those nearest to a missed one are found without reading all."""

import bisect
import contextlib
import itertools
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from threading import RLock
from typing import NamedTuple

from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Metadata
from jitcache.artifacts.successors import Family, family_of, successor
from jitcache.cache.circuit_breaker import RefusedError
from jitcache.cache.entry import COMPILED, Key
from jitcache.cache.remote import Remote
from jitcache.cache.store import Store
from jitcache.cache.tier import Tier
from jitcache.compiler.target import Target
from jitcache.templates import builtin
from jitcache.templates.template import Source

_SEARCH_SECONDS = 3
_QUICK_SECONDS, _REST_SECONDS = 0.2, 60  # after a search that was not quick, the next is put off
_NEIGHBOURS = 4

_surveys: "weakref.WeakKeyDictionary[Store, Survey]" = weakref.WeakKeyDictionary()


class Listed(NamedTuple):
    entry: str
    options: list[str]
    wanted: str
    key: Key
    tier: Tier


class Survey:
    """Entries never change, so each is read once."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.is_complete = False  # as of now
        self.is_held = False  # the cache is taken not to change, and is searched once
        self._next_search = 0.0
        self._seen: set[Key] = set()
        self._targets: set[str] = set()
        self._by_request: dict[str, Listed] = {}
        self._groups: dict[tuple[str, str | None], list[Listed]] = defaultdict(list)  # each sorted by entry
        self._succeeded: set[str] = set()  # the requests of earlier releases' kernels, as today would make them
        self._replaced: set[tuple[Family, int]] = set()  # and the families of their tiled kernels, each with its SM

    def refresh(self, store: Store) -> None:
        started = time.monotonic()
        if self.is_held and self._next_search:
            return
        self.is_complete = False
        if started < self._next_search:
            return
        with contextlib.suppress(OSError, RefusedError):
            for tier, key in _listing(store):
                if time.monotonic() - started > _SEARCH_SECONDS:
                    break
                if key not in self._seen and key.kind in COMPILED and (entry := store.read(tier, key, use=False)):
                    self._add(Metadata.of(entry), key, tier)
            else:
                self.is_complete = not store.outages
        now = time.monotonic()
        self._next_search = now + _REST_SECONDS * (now - started > _QUICK_SECONDS)

    def near(self, source: Source, wanted: Target) -> list[Listed]:
        """This source for other targets, and the entries with its name that sort next to it."""
        requests = (keys.request(source, Target.parse(each)) for each in sorted(self._targets))
        found = [self._by_request[each] for each in requests if each in self._by_request]
        for group in itertools.product((source.name, source.entry), (str(wanted), None)):
            listed = self._groups.get(group, [])
            place = bisect.bisect_left(listed, source.entry, key=lambda each: each.entry)
            found += listed[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        return list({each.key: each for each in found}.values())

    def has_predecessor(self, source: Source, wanted: Target) -> bool:
        """Whether an earlier release left a built-in kernel that `source` has replaced."""
        is_built_in = source.entry.startswith(builtin.NAMESPACE)
        if is_built_in and (family_of(source.name, source.call.params), wanted.sm) in self._replaced:
            return True
        return keys.request(source, Target(wanted.sm)) in self._succeeded

    def _add(self, metadata: Metadata, key: Key, tier: Tier) -> None:
        self._seen.add(key)
        self._targets.add(metadata.wanted)
        self._by_request[key.request] = listed = Listed(metadata.entry, metadata.options, metadata.wanted, key, tier)
        for group in itertools.product({metadata.name, metadata.entry}, (metadata.wanted, None)):
            bisect.insort(self._groups[group], listed, key=lambda each: each.entry)
        wanted, today = Target.parse(metadata.wanted), successor(metadata, key)
        if isinstance(today, Family):
            self._replaced.add((today, wanted.sm))
        elif today and keys.request(today, wanted) != key.request:
            self._succeeded.add(keys.request(today, Target(wanted.sm)))


def of(store: Store) -> Survey:
    return _surveys.setdefault(store, Survey())


def _listing(store: Store) -> Iterator[tuple[Tier, Key]]:
    for tier in store.tiers:
        listed = itertools.chain(*map(tier.scan, COMPILED)) if isinstance(tier, Remote) else store.keys(tier)
        yield from ((tier, key) for key in listed)
