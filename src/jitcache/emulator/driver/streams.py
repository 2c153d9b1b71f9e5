"""The driver's functions for streams, events and graphs."""

from dataclasses import dataclass

from jitcache.driver_api import Error, EventFlag
from jitcache.emulator.driver.state import Context, DriverState, Graph, Out, Stream, require
from jitcache.emulator.faults import Fault

MILLISECONDS_PER_INSTRUCTION = 1e-6


@dataclass
class Event:
    context: int
    timed: bool
    clock: int | None = None  # the device's, when it was last recorded
    capture: Graph | None = None  # of the stream that it was recorded on


class StreamCalls(DriverState):
    def cuStreamCreate(self, stream: Out, flags: int) -> None:
        stream[0] = self._new(Stream(self._context()))

    def cuStreamSynchronize(self, stream: int) -> None:
        self._forbid_during_capture([self._stream(stream)])

    def cuEventCreate(self, event: Out, flags: int) -> None:
        event[0] = self._new(Event(self._context(), timed=not flags & EventFlag.DISABLE_TIMING))

    def cuEventRecord(self, handle: int, stream: int) -> None:
        event = self._get(handle, Event)
        event.capture = self._stream(stream).capture
        event.clock = self._clocks[self._get(event.context, Context).device]

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        self._stream(stream)
        self._get(event, Event)

    def cuEventSynchronize(self, event: int) -> None:
        require(not self._get(event, Event).capture, Error.CAPTURED_EVENT)

    def cuEventElapsedTime(self, milliseconds: Out, start: int, end: int) -> None:
        first, last = self._get(start, Event), self._get(end, Event)
        if first.clock is None or last.clock is None:
            raise Fault(Error.INVALID_HANDLE, "")
        require(first.timed and last.timed and first.context == last.context, Error.INVALID_HANDLE)
        require(not first.capture and not last.capture, Error.CAPTURED_EVENT)
        milliseconds[0] = (last.clock - first.clock) * MILLISECONDS_PER_INSTRUCTION

    def cuEventDestroy_v2(self, event: int) -> None:
        self._get(event, Event)
        del self._objects[event]

    def cuStreamIsCapturing(self, stream: int, status: Out) -> None:
        capture = self._stream(stream).capture
        status[0] = 0 if not capture else 2 if capture.spoiled else 1

    def cuStreamBeginCapture_v2(self, handle: int | None, mode: int) -> None:
        require((handle or 0) > 2, Error.STREAM_CAPTURE_UNSUPPORTED)
        stream = self._stream(handle)
        require(not stream.capture, Error.ILLEGAL_STATE)
        stream.capture = Graph()

    def cuStreamEndCapture(self, handle: int, graph: Out) -> None:
        stream = self._stream(handle)
        capture, stream.capture = stream.capture, None
        require(capture, Error.ILLEGAL_STATE)
        require(capture and not capture.spoiled, Error.STREAM_CAPTURE_INVALIDATED)
        graph[0] = self._new(capture)

    def cuGraphInstantiateWithFlags(self, executable: Out, graph: int, flags: int) -> None:
        executable[0] = self._new(self._get(graph, Graph))

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        for launch in self._get(executable, Graph).launches:
            launch()
