"""The Python launcher. It checks a launch in full, words every error, and registers the launch with C."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import counters
from jitcache.errors import ArgumentError
from jitcache.runtime import arrays, devices, fastpath, streams
from jitcache.runtime.config import LaunchConfig
from jitcache.runtime.devices import Device
from jitcache.runtime.fastpath import Step
from jitcache.runtime.shortcut import Shortcut

if TYPE_CHECKING:
    from jitcache.runtime.kernel import Kernel


class PlannedLaunch(NamedTuple):
    kernel: "Kernel"
    config: LaunchConfig
    arguments: Sequence[object]  # for a pointer, None or an operand's `position` and an `offset` from it


def launch(kernel: "Kernel", configuration: Any, arguments: Sequence[object]) -> None:
    """Carry out `kernel[configuration](*arguments)`."""
    if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
        raise ArgumentError(f"write kernel[grid, block] or [grid, block, stream, shared_bytes], not {configuration!r}.")
    config, host = LaunchConfig.of(*configuration), devices.host()
    kernel.record(host.settings.record)
    values = arrays.describe_all(arguments, host)
    found, device = arrays.arrays_in(values), host.device_for(values)
    queue = streams.queue_for(found, device, config.stream)
    with device.entered() as context:
        function = kernel.load(context, queue.stream)
        fields = function.packer.convert(values, device)
        if 0 not in config.grid:  # as on a rank that has no tokens this step
            function.check(config)
            host.platform.on_launch(function, values)
            function.launch(config, queue, fields)
            counters.add("python_launches")
    if fastpath.available:
        fastpath.register_kernel(kernel, function, values)
    else:
        kernel.shortcut = Shortcut.of(function, found) or kernel.shortcut


def prepare(launches: Sequence[PlannedLaunch], device: Device, stream: int) -> list[Step]:
    """Load a plan's kernels, and check and convert its arguments. The steps serve any arrays that fit the plan."""
    steps = []
    with device.entered() as context:
        for kernel, config, arguments in launches:
            function = kernel.load(context, stream)
            function.check(config)
            steps.append(Step(function, config, *function.packer.convert_relative(arguments)))
    counters.add("python_launches", len(steps))
    return steps


def launch_steps(steps: Sequence[Step], values: Sequence[Any], device: Device, queue: streams.Queue) -> None:
    """Launch a prepared plan on an operator's described arguments."""
    device.host.platform.on_launch(None, values)
    with device.entered():
        for function, config, relative, references in steps:
            fields = list(relative)
            for index, position in references:
                fields[index] = (fields[index] + values[position].address) % 2**64
            function.launch(config, queue, fields)
