"""Keep a copy of the arrays that a trial run overwrites."""

from collections.abc import Iterable, Mapping
from typing import Any

from jitcache.errors import ArgumentError
from jitcache.runtime import arrays
from jitcache.runtime.devices import Device
from jitcache.runtime.streams import queue_for


class Snapshot:
    """Each array is copied by its own library, on that library's current stream."""

    def __init__(self, named: Mapping[str, object], device: Device, stream: int) -> None:
        self._device, self._stream = device, stream
        self._targets = [_writable(name, each) for name, value in named.items() for each in _flattened(value)]
        self._synchronize([stream])
        self._copies = [each.clone() if arrays.library_of(each) == "torch" else each.copy() for each in self._targets]
        self._synchronize([])

    def restore(self, streams: Iterable[int] = ()) -> None:
        """`streams` may have work on the arrays."""
        self._synchronize([self._stream, *streams])
        for target, copy in zip(self._targets, self._copies, strict=True):
            target[...] = copy
        self._synchronize([])

    def _synchronize(self, streams: Iterable[int]) -> None:
        if self._targets:
            device = self._device
            described = arrays.arrays_in(arrays.describe_all(self._targets, device.host))
            with device.entered():
                for stream in {*streams, *(queue_for([each], device).stream for each in described)}:
                    device.driver.call("cuStreamSynchronize", stream)


def _flattened(value: object) -> list[object]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]


def _writable(name: str, array: Any) -> Any:
    library = arrays.library_of(array)
    if library not in ("torch", "cupy", "numpy"):
        raise ArgumentError(
            f"restore names {name}, which must be torch's or CuPy's array, not a {type(array).__name__}."
        )
    return array.data if library == "torch" else array  # autograd must not see these writes
