"""The emulated machine: its devices, its memory, and what a test can set or watch."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

from jitcache import settings
from jitcache.compiler import gpus
from jitcache.compiler.target import parse_list, spellings
from jitcache.emulator.global_memory import Extent
from jitcache.emulator.host import Placements
from jitcache.emulator.profile import Profile
from jitcache.errors import ArgumentError

_NO_MODEL = "GPU"


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int] = []
        self.stream = 0  # what a framework would call the current stream
        self.extents: list[tuple[Extent, Callable[[], object]]] = []  # of the current launch's arrays, weakly held
        self.fault: str | None = None
        self.interruption: BaseException | None = None

    def register_extents(self, extents: Iterable[Extent]) -> None:
        self.extents = [(extent._replace(owner=None), _weakly(extent.owner)) for extent in extents]

    def registered_arrays(self) -> list[object]:
        return [reference() for _, reference in self.extents]


def _weakly(owner: object) -> Callable[[], object]:
    try:
        return weakref.ref(owner)
    except TypeError:
        return lambda: owner


class Machine:
    def __init__(self, sms: Sequence[int], models: Sequence[str] = ()) -> None:
        self.sms = tuple(sms)
        self.models = tuple(models) or (_NO_MODEL,) * len(sms)
        self.driver_version = (13, 0)
        self.strict = False  # only arrays that were placed count as device memory
        self.seed = 0  # of the order in which blocks run
        self.placements = Placements()
        self.ptx_by_cubin: dict[bytes, str] = {}
        self.thread = _ThisThread()
        self.profiles: list[Profile] | None = None

    def device_of(self, address: int) -> int | None:
        placed = self.placements.device_of(address)
        return 0 if placed is None and not self.strict else placed

    @contextlib.contextmanager
    def profiling(self) -> Iterator[list[Profile]]:
        """Collect a profile of each launch."""
        self.profiles = []
        try:
            yield self.profiles
        finally:
            self.profiles = None


_machines: dict[str, Machine] = {}


def current() -> Machine:
    described = settings.current().emulate
    if not described:
        raise ArgumentError("the emulator is off. Set JITCACHE_EMULATE to a device such as sm_90.")
    if described not in _machines:
        try:
            machine = Machine([target.sm for target in parse_list(described)], _models(described))
        except ArgumentError as error:
            raise ArgumentError(f"JITCACHE_EMULATE must name devices, as in sm_86,sm_120: {error.args[0]}") from None
        _machines.setdefault(described, machine)
    return _machines[described]


def _models(described: str) -> list[str]:
    """Each device's model as it was typed, where the setting names a GPU and not only an SM."""
    return [each if gpus.sm_of(each) else _NO_MODEL for each in map(str, spellings(described))]


def reset() -> None:
    _machines.clear()
