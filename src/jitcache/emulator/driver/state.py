"""What the driver's functions share: its handles, contexts, streams and captures."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jitcache.driver_api import Error
from jitcache.emulator.faults import Fault
from jitcache.emulator.machine import Machine

Out = Any  # a ctypes pointer, to write a result through
T = TypeVar("T")


@dataclass
class Context:
    device: int


@dataclass
class Graph:
    launches: list[Callable[[], object]] = field(default_factory=list)
    arrays: list[object] = field(default_factory=list)  # kept alive, as a framework's graph pool would
    spoiled: bool = False


@dataclass
class Stream:
    context: int
    capture: Graph | None = None


def require(condition: object, code: Error) -> None:
    if not condition:
        raise Fault(code, "")


class DriverState:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(1 << 24, 0x10)  # like addresses, as the driver's are
        self._primary = [self._new(Context(device)) for device in range(len(machine.sms))]
        self._initialised = False
        self._running = threading.Lock()
        self._clocks = [0] * len(machine.sms)  # the warp instructions that each device has executed
        self._constants: set[int] = set()  # the addresses of variables that only a copy may write
        self._text = b""  # keeps the last string that was handed out alive

    def _new(self, thing: object) -> int:
        self._objects[handle := next(self._handles)] = thing
        return handle

    def _get(self, handle: int | None, kind: type[T]) -> T:
        found = self._objects.get(handle or 0)
        if not isinstance(found, kind):
            raise Fault(Error.INVALID_CONTEXT if kind is Context else Error.INVALID_HANDLE, "")
        return found

    def _context(self) -> int:
        require(self.machine.thread.contexts, Error.INVALID_CONTEXT)
        return self.machine.thread.contexts[-1]

    def _device(self) -> int:
        return self._get(self._context(), Context).device

    def _sm(self, device: int) -> int:
        require(0 <= device < len(self.machine.sms), Error.INVALID_DEVICE)
        return self.machine.sms[device]

    def _stream(self, handle: int | None) -> Stream:
        """Handles 0, 1 and 2 are the default streams."""
        return Stream(self._context()) if (handle or 0) <= 2 else self._get(handle, Stream)

    def _forbid_during_capture(self, streams: list[object] | None = None) -> None:
        for stream in list(self._objects.values()) if streams is None else streams:
            if isinstance(stream, Stream) and stream.capture:
                stream.capture.spoiled = True
                raise Fault(Error.STREAM_CAPTURE_UNSUPPORTED, "")

    def _enqueue(self, stream: Stream, work: Callable[[], object]) -> None:
        """Do it now, or at each replay if the stream is capturing."""
        if stream.capture:
            require(not stream.capture.spoiled, Error.STREAM_CAPTURE_INVALIDATED)
            stream.capture.launches.append(work)
            stream.capture.arrays += self.machine.thread.registered_arrays()
        else:
            work()
