"""The state of one mbarrier. PTX leaves its bits opaque, so it is kept beside shared memory and not in it."""

from dataclasses import dataclass, field

from jitcache.driver_api import Error
from jitcache.emulator.access import Access
from jitcache.emulator.faults import Fault
from jitcache.emulator.values import Values

MAX_COUNT = 2**20 - 1


@dataclass
class Tracked:
    """The copies that a phase stands for. They land when a thread sees that it is complete, and no sooner."""

    copies: list[tuple[Values, int]] = field(default_factory=list)  # as `AsyncCopies.land_started` takes them
    bulk: list[Access] = field(default_factory=list)


class Mbarrier:
    def __init__(self, count: int) -> None:
        self.expected = self.pending = count
        self.transactions = 0  # bytes; below zero when a copy finishes before it is announced
        self.phase = 0
        self.tracked = Tracked()
        self.unseen: list[Tracked] = []  # of the complete phases that no thread has yet waited for

    def arrive(self, count: int, lane: int, drop: bool = False) -> None:
        if not 1 <= count <= self.pending:
            message = f"an arrival of {count} at an mbarrier whose phase awaits {self.pending} more"
            raise Fault(Error.LAUNCH_FAILED, message, lane)
        self.pending -= count
        self.expected -= count * drop
        self._advance()

    def expect(self, size: int) -> None:
        """Await so many more bytes, or fewer if `size` is negative."""
        self.transactions += size
        if size:
            self._advance()

    def _advance(self) -> None:
        if self.pending == self.transactions == 0:
            self.phase, self.pending = self.phase + 1, self.expected
            self.unseen.append(self.tracked)
            self.tracked = Tracked()
