"""The launch, step by step: describe the arguments, find the device and the stream, check, and go."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import counters
from jitcache.errors import ArgumentError
from jitcache.runtime import arguments, arrays, devices, streams
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.devices import Context, Device, Host
from jitcache.runtime.function import Function, Shape

if TYPE_CHECKING:
    from jitcache.emulator.machine import Machine

Loader = Callable[[Context, int], Function]


class Launched(NamedTuple):
    function: Function
    shape: Shape
    values: Sequence[object]
    packed: Sequence[bytes]


def shape_of(grid: object, block: object, shared_bytes: object) -> Shape:
    shape = Shape(_sizes("grid", grid), _sizes("block", block), _count("shared_bytes", shared_bytes))
    if 0 in shape.block and 0 not in shape.grid:
        raise ArgumentError(f"block is {block!r}, but it needs at least one thread.")
    return shape


def _sizes(name: str, given: object) -> tuple[int, ...]:
    sizes = given if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"{name} must have one to three sizes, not {given!r}.")
    return (*(_count(name, size) for size in sizes), 1, 1)[:3]


def _count(name: str, given: Any) -> int:
    try:
        count = -1 if isinstance(given, bool) else operator.index(given)
    except TypeError:
        count = -1
    if count < 0:
        hint = " Divide with //." if isinstance(given, float) else ""
        raise ArgumentError(f"{name} takes integers that are not negative, not {given!r}.{hint}")
    return count


def describe_all(values: Sequence[object], host: Host) -> list[object]:
    """The same values, with each array replaced by its description."""

    def described(value: object) -> object:
        if isinstance(value, Pointer):
            return Pointer(described(value.target))
        return arrays.describe(value, host) or value

    return [described(value) for value in values]


def arrays_in(values: Sequence[object]) -> list[Array]:
    bare = (value.target if isinstance(value, Pointer) else value for value in values)
    return [value for value in bare if isinstance(value, Array)]


def device_of(values: Sequence[object], host: Host) -> Device:
    """That of the first array, or else of the first raw address, or else the current one."""
    ordinals = [array.device for array in arrays_in(values) if array.device is not None]
    addresses = [each.target for each in values if isinstance(each, Pointer) and isinstance(each.target, int)]
    if not ordinals and addresses:
        return host.device(arrays.device_holding(addresses[0], host))
    return host.device(ordinals[0] if ordinals else None)


def launch(load: Loader, shape: Shape, values: Sequence[object], device: Device, queue: streams.Queue) -> Launched:
    """`values` have been through `describe_all`."""
    host, handle = devices.host(), queue.stream
    with device.entered() as context:
        function = load(context, handle)
        packed = arguments.pack(function.name, function.signature, values, device)
        if 0 not in shape.grid:  # as on a rank that has no tokens this step
            if host.machine:
                lend(values, function, host.machine)
            with streams.ordered(queue, device.driver):
                function.launch(shape, handle, packed, host.settings.sync)
            counters.add("python_launches")
    return Launched(function, shape, values, packed)


def lend(values: Sequence[object], function: Function | None, machine: "Machine") -> None:
    """Tell the emulator which bytes the next kernels may touch."""
    from jitcache.emulator.global_memory import Extent

    labels = [f" ({parameter})" for parameter in function.signature] if function else [""] * len(values)
    machine.thread.lend(
        Extent(array.span.start, array.span.stop, f"argument {position}{label}", not array.readonly, array.owner)
        for position, (label, value) in enumerate(zip(labels, values, strict=True), 1)
        for array in arrays_in([value])
    )
