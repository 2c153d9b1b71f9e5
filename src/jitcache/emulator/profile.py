"""What a launch moved, counted exactly. It stands in for a profiler."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from jitcache.emulator.access import Access
from jitcache.emulator.values import WARP

_BANKS, _BANK_BYTES = 32, 4


@dataclass
class Profile:
    kernel: str
    sm: int
    stream: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    read: Counter[range] = field(default_factory=Counter)  # bytes, by the extent that holds them
    written: Counter[range] = field(default_factory=Counter)
    widths: Counter[int] = field(default_factory=Counter)  # bytes moved by accesses of each width
    bank_conflicts: int = 0  # extra passes through shared memory
    opcodes: Counter[str] = field(default_factory=Counter)

    def moved(self, address: int) -> int:
        """Bytes read and written in the array that holds `address`."""
        return sum(count for extent, count in (self.read + self.written).items() if address in extent)

    def count_global(self, access: Access, start: int, end: int) -> None:
        """Lanes of one warp that name the same address are served together, and count once."""
        size = access.size * len(np.unique((access.lanes // WARP) << 48 | access.addresses - start))
        self.widths[access.size] += size
        if access.kind != "write":
            self.read[range(start, end)] += size
        if access.kind != "read":
            self.written[range(start, end)] += size

    def count_shared(self, access: Access) -> None:
        """A pass serves 128 bytes' worth of lanes, and one word of each bank."""
        words = max(access.size // _BANK_BYTES, 1)
        passes = access.lanes // (WARP // words)
        distinct = np.unique(passes << 32 | access.addresses // (words * _BANK_BYTES))
        slots = _BANKS // words
        load = np.bincount((distinct >> 32) * slots + distinct % slots, minlength=(passes.max() + 1) * slots)
        self.bank_conflicts += int(np.maximum(load.reshape(-1, slots).max(axis=1) - 1, 0).sum())
