"""The memory tier."""

from _thread import RLock  # `threading` would add a millisecond to a warm start

from jitcache.cache.entry import Entry
from jitcache.cache.key import Key

MAX_BYTES = 128 << 20

_METADATA_BYTES = 2048  # about


class Memory:
    """Past its bound it drops the least recently used requests, but never the latest."""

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
            while self._bytes > MAX_BYTES and len(self._by_request) > 1:
                self._bytes -= sum(map(_size, self._by_request.pop(next(iter(self._by_request))).values()))


def _size(entry: Entry) -> int:
    return _METADATA_BYTES + sum(map(len, entry.blobs))
