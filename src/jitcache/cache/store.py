"""Look an entry up through the tiers, or have it built once. A cache fault is never the caller's."""

import contextlib
import math
import time
from _thread import LockType, allocate_lock  # `threading` would add a millisecond to a warm start
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jitcache import counters, log
from jitcache.cache import single_flight
from jitcache.cache.entry import MAX_BYTES, DamagedError, Entry, unpack
from jitcache.cache.key import KERNEL, Key
from jitcache.cache.tier import Tier
from jitcache.wording import byte_size


class Query(NamedTuple):
    requests: tuple[str, ...]  # any of them will do; the best comes first
    toolchain: str | None  # None: whichever built it
    usable: Callable[[Entry], bool]  # asked of an entry from another toolchain
    kind: str = KERNEL


class Hit(NamedTuple):
    entry: Entry
    origin: str


class Store:
    def __init__(self, tiers: Sequence[Tier], validate: Callable[[Entry], object]) -> None:
        """`validate` raises DamagedError for a well-formed entry whose content makes no sense."""
        self.tiers = tiers
        self._validate = validate
        self._memory: dict[str, dict[Key, Entry]] = {}  # by request
        self._building: dict[Key, LockType] = {}
        self._damaged: set[tuple[str, Key]] = set()

    def find(self, query: Query) -> Hit | None:
        for request in query.requests:
            for entry in list(self._memory.get(request, {}).values()):
                if entry.key.toolchain == query.toolchain or (query.toolchain is None and query.usable(entry)):
                    counters.add("memory_hits")
                    return Hit(entry, "memory")
        for tier in self.tiers:
            for entry in self._candidates(tier, query):
                self.use(hit := Hit(entry, tier.name))
                return hit
        return None

    def find_or_build(self, query: Query, key: Key, what: str, timeout: float, build: Callable[[], Entry]) -> Hit:
        """After a miss, build the entry, or wait for whoever is already building it."""
        hit = None

        def arrived() -> bool:
            nonlocal hit
            hit = hit or self.find(query)
            return hit is not None

        with self.single_flight(key, f"compile {what}", timeout, arrived):
            if not arrived():
                hit = Hit(build(), "compiled")
                self.publish(hit.entry)
        assert hit
        return hit

    def find_all(self, request: str, kind: str) -> list[Hit]:
        """The entries of one request in every tier. One that is chosen from them should be passed to `use`."""
        found = {key: Hit(entry, "memory") for key, entry in self._memory.get(request, {}).copy().items()}
        for tier in self.tiers:
            for key in self.keys(tier, request, kind):
                if key not in found and (entry := self.read(tier, key)):
                    found[key] = Hit(entry, tier.name)
        return list(found.values())

    def use(self, hit: Hit) -> None:
        """Count a hit, and fill the nearer tiers with it."""
        counters.add(f"{hit.origin}_hits")
        names = [tier.name for tier in self.tiers]
        self._keep(hit.entry, self.tiers[: names.index(hit.origin)] if hit.origin in names else ())

    def publish(self, entry: Entry) -> None:
        self._keep(entry, self.tiers)

    @contextlib.contextmanager
    def single_flight(self, key: Key, task: str, timeout: float, arrived: Callable[[], bool]) -> Iterator[None]:
        """Be the one thread of all ranks that works on `key`, unless its entry has `arrived` or the wait runs out."""
        writable = [tier for tier in self.tiers if tier.writable]
        with (
            self._building.setdefault(key, allocate_lock()),
            single_flight.acquire(writable, key, task, timeout, arrived),
        ):
            yield

    def read(self, tier: Tier, key: Key, use: bool = True) -> Entry | None:
        try:
            data = tier.get(key, use)
        except Exception as error:
            _warn(tier, "read", error)
            return None
        try:
            return None if data is None else self._open(data, key)
        except DamagedError as damage:
            if (tier.where, key) not in self._damaged:
                self._damaged.add((tier.where, key))
                counters.add("damaged")
            message = f"passed over the damaged entry {key.request[:12]} at {tier.where}: {damage}."
            log.warn_once(("damage", tier.where), message)
            return None

    def walk(self, first: str | None = None, deadline: float = math.inf, kind: str = KERNEL) -> Iterator[Hit]:
        """Each sound entry, once, starting with those of the request `first` of this kind. None counts as used."""
        seen: set[Key] = set()
        for request in dict.fromkeys((first, None)):
            for tier in self.tiers:
                for key in self.keys(tier, request, kind):
                    if time.monotonic() > deadline:
                        return
                    if key not in seen and (entry := self.read(tier, key, use=False)):
                        seen.add(key)
                        yield Hit(entry, tier.name)

    def persist(self, entry: Entry, origin: str) -> str | None:
        """See that each tier that others share really has an entry, and say what went wrong if one cannot."""
        if origin == "prebuilt":
            return None
        writable = [tier for tier in self.tiers if tier.writable and tier.name != "local"]
        for tier in writable:
            if tier.name != origin and not self.read(tier, entry.key) and (reason := self.write(tier, entry)):
                return f"cannot store kernels in the cache at {tier.where}: {reason}."
        return None if writable else "there is no directory to store kernels in. Set JITCACHE_DIR."

    def write(self, tier: Tier, entry: Entry) -> str | None:
        """Store an entry in one tier, and return the reason if that failed."""
        try:
            data = entry.pack()
            if len(data) > MAX_BYTES:
                raise ValueError(f"the entry is over the limit of {byte_size(MAX_BYTES)}")
            tier.put(entry.key, data)
        except Exception as error:
            counters.add("write_errors")
            return _warn(tier, "write to", error)
        return None

    def keys(self, tier: Tier, request: str | None = None, kind: str = KERNEL) -> list[Key]:
        try:
            return tier.keys(request, kind)
        except Exception as error:
            _warn(tier, "list", error)
            return []

    def _open(self, data: bytes, key: Key) -> Entry:
        entry = unpack(data, key)
        self._validate(entry)
        return entry

    def _candidates(self, tier: Tier, query: Query) -> Iterator[Entry]:
        for request in query.requests:
            if query.toolchain and (entry := self.read(tier, Key(request, query.toolchain, query.kind))):
                yield entry
            # Whoever built a read-only tier rarely had this machine's toolchain.
            if query.toolchain is None or not tier.writable:
                for key in self.keys(tier, request, query.kind):
                    if (entry := self.read(tier, key)) and query.usable(entry):
                        yield entry

    def _keep(self, entry: Entry, tiers: Sequence[Tier]) -> None:
        self._memory.setdefault(entry.key.request, {})[entry.key] = entry
        for tier in tiers:
            if tier.writable:
                self.write(tier, entry)


def _warn(tier: Tier, verb: str, error: Exception) -> str:
    reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error).rstrip(".")
    log.warn_once(("fault", tier.where), f"cannot {verb} the cache at {tier.where}: {reason}. Carrying on without.")
    return reason
