"""Look an entry up through the tiers, or have it built once. A cache fault is never the caller's."""

import contextlib
from _thread import LockType, RLock, allocate_lock, get_ident  # `threading` would add a millisecond to a warm start
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jitcache import counters, log, settings
from jitcache.cache import single_flight
from jitcache.cache.entry import ANY_TOOLCHAIN, KERNEL, MAX_BYTES, DamagedError, Entry, Key, UntrustedError, unpack
from jitcache.cache.tier import READ, REMOTE, WRITE, Offer, Tier, warn_of_fault
from jitcache.wording import byte_size

if TYPE_CHECKING:
    from jitcache.cache.signing import Keyring

MEMORY_BYTES = 128 << 20

_METADATA_BYTES = 2048  # about


class Memory:
    """The memory tier. Past its bound it drops the least recently used requests, but never the latest."""

    def __init__(self) -> None:
        self._by_request: dict[str, dict[Key, Entry]] = {}  # in order of use
        self._bytes = 0
        self._lock = RLock()

    def get(self, request: str) -> list[Entry]:
        with self._lock:
            if (entries := self._by_request.pop(request, None)) is None:
                return []
            self._by_request[request] = entries
            return list(entries.values())

    def put(self, entry: Entry) -> None:
        with self._lock:
            entries = self._by_request.pop(entry.key.request, {})
            self._bytes += _size(entry) - (_size(entries[entry.key]) if entry.key in entries else 0)
            self._by_request[entry.key.request] = entries | {entry.key: entry}
            while self._bytes > MEMORY_BYTES and len(self._by_request) > 1:
                self._bytes -= sum(map(_size, self._by_request.pop(next(iter(self._by_request))).values()))


def _size(entry: Entry) -> int:
    return _METADATA_BYTES + sum(map(len, entry.blobs))


class Query(NamedTuple):
    requests: tuple[str, ...]  # any of them will do; the best comes first
    toolchain: str | None  # None: whichever built it
    usable: Callable[[Entry], bool]  # asked of an entry from another toolchain
    kind: str = KERNEL


class Hit(NamedTuple):
    entry: Entry
    origin: str


class Store:
    def __init__(
        self, tiers: Sequence[Tier], validate: Callable[[Entry], object], keyring: "Keyring | None" = None
    ) -> None:
        """`validate` raises DamagedError for a well-formed entry whose content makes no sense."""
        self.tiers = tiers
        self.keyring = keyring
        self.outages: dict[str, str] = {}  # why each tier's last read failed, by its place
        self.untrusted: dict[str, str] = {}  # why an entry was passed over, by its request
        self._validate = validate
        self._memory = Memory()
        self._building: dict[Key, LockType] = {}
        self._counted: set[tuple[str, str, Key]] = set()  # each bad entry's counter, place and key
        self._polling: set[int] = set()  # the threads whose look-ups must spare the remote

    def find(self, query: Query) -> Hit | None:
        for request in query.requests:
            for entry in self._memory.get(request):
                if entry.key.toolchain == query.toolchain or (query.toolchain is None and query.usable(entry)):
                    counters.add("memory_hits")
                    return Hit(entry, "memory")
        # A frozen process asks for its own toolchain's entry first, and only then for one that it cannot do without.
        is_last_resort = query.toolchain in (None, ANY_TOOLCHAIN)
        for tier in self._asked():
            for entry in self._candidates(tier.patient() if is_last_resort and _is_frozen() else tier, query):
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
                hit = Hit(self.publish(build()), "compiled")
        assert hit
        return hit

    def find_all(self, request: str, kind: str, is_optional: bool = False) -> list[Hit]:
        """The entries of one request in every tier. One that is chosen from them should be passed to `use`.

        A frozen process waits out a short outage for them, unless it can do without.
        """
        found = {entry.key: Hit(entry, "memory") for entry in self._memory.get(request)}
        for each in self._asked():
            tier = each.patient() if not (found or is_optional) and _is_frozen() else each
            for key in self.keys(tier, request, kind):
                if key not in found and (entry := self._look_up(tier, key)):
                    found[key] = Hit(entry, tier.name)
        return list(found.values())

    def use(self, hit: Hit) -> None:
        """Count a hit, and fill the other tiers with it."""
        counters.add(f"{hit.origin}_hits")
        if hit.origin != "memory":
            depth = [tier.name for tier in self.tiers].index(hit.origin)
            self._keep(hit.entry, self.tiers[:depth])
            self._pass_on(hit, self.tiers[depth + 1 :])

    def publish(self, entry: Entry) -> Entry:
        """Store what this process has built, and return it as stored."""
        entry = self.sign(entry)
        self._keep(entry, () if self._cannot_sign else self.tiers)
        return entry

    def sign(self, entry: Entry) -> Entry:
        """Sign what this process has built, or what its user has named. Never sign what a look-up has found."""
        return self.keyring.sign(entry) if self.keyring else entry

    def has_signed(self, entry: Entry) -> bool:
        """Whether an entry bears this process's signature. Ed25519 gives the same one each time."""
        return bool(self.keyring and self.keyring.signs and self.keyring.sign(entry) == entry)

    @contextlib.contextmanager
    def single_flight(
        self, key: Key, task: str, timeout: float, arrived: Callable[[], bool]
    ) -> Iterator[Callable[[], None]]:
        """Be the one thread of all ranks that works on `key`, unless its entry has `arrived` or the wait runs out.

        Yields a function to call after each step of long work. Each call restarts the other ranks' `timeout`.
        """
        # Ranks that would not trust each other's result gain nothing by taking turns.
        takes_turns = not self.keyring or self.keyring.trusts_itself
        lockable = [tier for tier in self.tiers if tier.writable and takes_turns]

        def has_arrived(asks_remote: bool) -> bool:
            if not asks_remote:
                self._polling.add(get_ident())
            try:
                return arrived()
            finally:
                self._polling.discard(get_ident())

        with (
            self._building.setdefault(key, allocate_lock()),
            single_flight.acquire(lockable, key, task, timeout, has_arrived) as report_progress,
        ):
            yield report_progress

    def read(self, tier: Tier, key: Key, use: bool = True) -> Entry | None:
        try:
            data = tier.get(key, use)
        except UntrustedError as distrust:
            self._pass_over(tier, key, distrust)
            return None
        except Exception as error:
            self._note_outage(tier, READ, error)
            return None
        self.outages.pop(tier.where, None)
        return None if data is None else self.open(tier, key, data)

    def open(self, tier: Tier, key: Key, data: bytes) -> Entry | None:
        """Check what a tier holds for a key. A damaged or untrusted entry is counted, and passed over."""
        try:
            return self._open(data, key)
        except UntrustedError as distrust:
            self._pass_over(tier, key, distrust)
        except DamagedError as damage:
            self._count_once("damaged", tier, key)
            message = f"passed over the damaged entry {key.request[:12]} at {tier.where}: {damage}."
            log.warn_once(("damage", tier.where), message)
        return None

    def walk(self) -> Iterator[Hit]:
        """Each sound entry on disk, once. None counts as used."""
        seen: set[Key] = set()
        for tier in self.tiers:
            for key in self.keys(tier):
                if key not in seen and (entry := self.read(tier, key, use=False)):
                    seen.add(key)
                    yield Hit(entry, tier.name)

    def persist(self, entry: Entry, origin: str) -> str | None:
        """See that each tier that others share really has an entry, and say what went wrong if one cannot."""
        if origin == "prebuilt":
            return None
        if origin == "compiled" and self._cannot_sign:
            return "cannot store kernels that JITCACHE_TRUSTED_KEYS would refuse. Set JITCACHE_SIGNING_KEY."
        writable = [tier for tier in self.tiers if tier.writable and tier.name != "local"]
        for tier in writable:
            if tier.name == origin:
                continue
            self._flush(tier, entry.key)
            stored = self.read(tier, entry.key)
            is_wanting = not stored or (stored != entry and self.has_signed(entry))
            if is_wanting and (reason := self.write(tier, entry) or self._flush(tier, entry.key)):
                return f"cannot store kernels in the cache at {tier.where}: {reason}."
        return None if writable else "there is no directory to store kernels in. Set JITCACHE_DIR."

    def write(self, tier: Tier, entry: Entry) -> str | None:
        """Store an entry in one tier, and return the reason if that failed."""
        try:
            data = entry.pack()
            if len(data) > MAX_BYTES:
                raise ValueError(f"the entry is over the limit of {byte_size(MAX_BYTES)}")
            tier.put(entry.key, data, entry.readers)
        except Exception as error:
            return _note_write_error(tier, error)
        return None

    def keys(self, tier: Tier, request: str | None = None, kind: str = KERNEL) -> list[Key]:
        try:
            keys = tier.keys(request, kind)
        except Exception as error:
            self._note_outage(tier, "list", error)
            return []
        if request and tier.name == REMOTE:
            self.outages.pop(tier.where, None)
        return keys

    @property
    def _cannot_sign(self) -> bool:
        """Whether it checks signatures but has no key. Its entries would serve no peer, and could replace good ones."""
        return bool(self.keyring and not self.keyring.signs)

    def _asked(self) -> Sequence[Tier]:
        return [tier for tier in self.tiers if tier.name != REMOTE] if get_ident() in self._polling else self.tiers

    def _look_up(self, tier: Tier, key: Key) -> Entry | None:
        """Read an entry for use. A process that signs, and trusts no key, builds again what it has not signed."""
        entry = self.read(tier, key)
        is_builder = self.keyring and self.keyring.signs and not self.keyring.checks and not _is_frozen()
        if entry and is_builder and not self.has_signed(entry):
            self._pass_over(tier, key, UntrustedError("it is not signed by JITCACHE_SIGNING_KEY"))
            return None
        return entry

    def _pass_on(self, hit: Hit, farther: Sequence[Tier]) -> None:
        """Keep the farther tiers from evicting a hit, and give it to those that lack it.

        A frozen process only reads. What is prebuilt comes with each node, and needs no other copy.
        """
        entry, holders = hit.entry, [tier for tier in farther if tier.touch(hit.entry.key)]
        if not farther or _is_frozen() or hit.origin == "prebuilt" or not all(tier.writable for tier in holders):
            return

        def is_signed_too(data: bytes) -> bool:
            with contextlib.suppress(DamagedError):
                return self.has_signed(unpack(data, entry.key))
            return False

        is_as_good = is_signed_too if self.has_signed(entry) else None
        for tier in farther:
            if tier.writable and (is_as_good or tier not in holders):
                try:
                    tier.offer(Offer(entry.key, entry.pack(), entry.readers, is_as_good))
                except Exception as error:
                    _note_write_error(tier, error)

    def _note_outage(self, tier: Tier, verb: str, error: Exception) -> None:
        self.outages[tier.where] = warn_of_fault(tier.where, verb, error)
        counters.add("read_errors")

    def _count_once(self, counter: str, tier: Tier, key: Key) -> None:
        if (counter, tier.where, key) not in self._counted:
            self._counted.add((counter, tier.where, key))
            counters.add(counter)

    def _pass_over(self, tier: Tier, key: Key, distrust: UntrustedError) -> None:
        self._count_once("untrusted", tier, key)
        self.untrusted[key.request] = f"The entry in {tier.where} was passed over: {distrust}."
        message = f"passed over the entry {key.request[:12]} at {tier.where}: {distrust}."
        log.warn_once("untrusted", f"{message} `jitcache verify` lists all such.")

    def _flush(self, tier: Tier, key: Key) -> str | None:
        try:
            tier.flush(key)
        except Exception as error:
            return warn_of_fault(tier.where, WRITE, error)
        return None

    def _open(self, data: bytes, key: Key) -> Entry:
        entry = unpack(data, key)
        if self.keyring:
            self.keyring.check(entry, data)
        self._validate(entry)
        return entry

    def _candidates(self, tier: Tier, query: Query) -> Iterator[Entry]:
        for request in query.requests:
            if query.toolchain and (entry := self._look_up(tier, Key(request, query.toolchain, query.kind))):
                yield entry
            # Whoever built a read-only tier rarely had this machine's toolchain.
            if query.toolchain is None or not tier.writable:
                for key in self.keys(tier, request, query.kind):
                    if (entry := self._look_up(tier, key)) and query.usable(entry):
                        yield entry

    def _keep(self, entry: Entry, tiers: Sequence[Tier]) -> None:
        self._memory.put(entry)
        for tier in tiers:
            if tier.writable:
                self.write(tier, entry)


def _is_frozen() -> bool:
    return settings.current().on_miss == "error"


def _note_write_error(tier: Tier, error: Exception) -> str:
    counters.add("write_errors")
    return warn_of_fault(tier.where, WRITE, error)
