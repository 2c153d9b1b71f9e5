"""The Python launcher. It checks a launch in full, words every error, and registers the launch with C."""

import contextlib
import ctypes
import os
from _thread import get_ident
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jitcache import counters
from jitcache.artifacts.artifact import metadata_of, structs_of
from jitcache.driver_api import FunctionAttribute
from jitcache.errors import ArgumentError
from jitcache.runtime import arrays, devices, fastpath, streams
from jitcache.runtime.arrays import Array
from jitcache.runtime.config import Launch, LaunchConfig
from jitcache.runtime.context import variables_used
from jitcache.runtime.devices import Device
from jitcache.runtime.function import Function
from jitcache.runtime.kernel import Kernel
from jitcache.runtime.launch_errors import refuse_tracer


class LaunchEvent(NamedTuple):
    """A launch, or an operator's launches, that has passed its checks and is about to be made."""

    kernels: tuple[Kernel, ...]  # none if the grid is empty
    stream: int
    written: list[Array]


Hook = Callable[[LaunchEvent], None]

hooks: dict[int, Hook] = {}  # by thread. While there is any, every launch goes through Python.
os.register_at_fork(after_in_child=hooks.clear)


def current_hook() -> Hook | None:
    return hooks.get(get_ident()) if hooks else None


@contextlib.contextmanager
def hooked(hook: Hook | None) -> Iterator[None]:
    """Call `hook`, or with None nothing, before each of this thread's launches. An enclosing hook does not see them."""
    outer = current_hook()
    _set_hook(hook)
    try:
        yield
    finally:
        _set_hook(outer)


def _set_hook(hook: Hook | None) -> None:
    if hook is None:
        hooks.pop(get_ident(), None)
    else:
        hooks[get_ident()] = hook
        fastpath.end_session()


def launch(kernel: Kernel, configuration: Any, arguments: Sequence[object]) -> None:
    """Carry out `kernel[configuration](*arguments)`."""
    config, host = LaunchConfig.from_brackets(configuration), devices.host()
    refuse_tracer("a kernel's launch")
    hook = current_hook()
    if hook is None:
        kernel.record(host.settings.record)
    values = arrays.describe_all(arguments, host)
    found, device = arrays.arrays_in(values), host.named(config.device, values)
    if config.device is not None and (others := {each.device for each in found if each.size} - {None, device.ordinal}):
        raise ArgumentError(f"the launch names cuda:{device.ordinal}, but has an array on cuda:{others.pop()}.")
    queue = streams.queue_for(found, device, config.stream)
    limits = None
    with device.entered() as context:
        function = kernel.load(context, queue.stream)
        context.variable_users.add_kernel(kernel.source, function)
        if function.packer.lacks_layouts(values):
            function.packer.structs = structs_of(kernel.fetch_layouts(context))
        fields, written = function.packer.convert(values, device)
        if 0 not in config.grid:
            function.check(config)
            if type(configuration) is LaunchConfig or function.mode_rules.bind_plain_launches:
                config = function.mode_rules.complete(config)
                limits = function.mode_rules.check(config)
            if hook:
                hook(LaunchEvent((kernel,), queue.stream, written + _written_variables(kernel, function)))
            host.platform.on_launch(function, values)
            function.launch(config, queue, fields)
            arrays.mark_written(written)
            counters.add("python_launches")
        elif hook:  # as on a rank that has no tokens this step
            hook(LaunchEvent((), queue.stream, []))
    if hook:
        kernel.record(host.settings.record)  # only now, since a candidate that does not compile would spoil a manifest
    if fastpath.available and not hooks:
        if limits:
            fastpath.approve(function, configuration[4:], config, limits)
        fastpath.register_kernel(kernel, function, values)


def _written_variables(kernel: Kernel, function: Function) -> list[Array]:
    written = []
    device, module = function.device, function.context.load_module(function.artifact, 0)
    for variable in variables_used(kernel.source, function):
        if variable.is_written:
            size = ctypes.c_size_t()
            address = device.driver.query("cuModuleGetGlobal_v2", size, module, variable.symbol.encode())
            written.append(
                Array(address, "uint8", 1, (size.value,), (1,), size.value, True, device.ordinal, arrays.OTHER, None)
            )
    return written


def attributes(kernel: Kernel, device: object) -> tuple[object, ...]:
    """The fields of `Attributes`."""
    with _loaded(kernel, device) as function:
        asked = FunctionAttribute.NUM_REGS, FunctionAttribute.SHARED_SIZE_BYTES, FunctionAttribute.LOCAL_SIZE_BYTES
        symbol = metadata_of(function.artifact).symbol
        return *map(function.attribute, asked), function.max_threads, symbol, function.handle


def occupancy(kernel: Kernel, block: object, shared_bytes: object, device: object) -> int:
    config = LaunchConfig.of(1, block, None, shared_bytes)
    with _loaded(kernel, device) as function:
        return function.occupancy(config)


@contextlib.contextmanager
def _loaded(kernel: Kernel, given: object) -> Iterator[Function]:
    host = devices.host()
    device = host.named(given)
    with device.entered() as context:
        function = kernel.load(context, host.platform.default_stream(device.ordinal))
        kernel.record(host.settings.record)
        yield function


def planned_occupancy(device: Device, stream: int, launch: Launch) -> int:
    """How many blocks of a plan's launch one SM holds at once."""
    with device.entered() as context:
        return launch.kernel.load(context, stream).occupancy(launch.config)


def load_plan(launches: Sequence[Launch], device: Device, stream: int) -> list[Function]:
    """Load the kernel of each launch, and check its configuration."""
    functions = []
    with device.entered() as context:
        for kernel, config, _ in launches:
            functions.append(function := kernel.load(context, stream))
            function.check(config)
    counters.add("python_launches", len(functions))
    return functions


def launch_plan(launches: Sequence[Launch], values: Sequence[Any], device: Device, queue: streams.Queue) -> None:
    """Launch a plan that has passed `load_plan`, on an operator's described arguments."""
    device.host.platform.on_launch(None, values)
    with device.entered() as context:
        for kernel, config, arguments in launches:
            function = kernel.load(context, queue.stream)
            fields, references = function.packer.convert_relative(arguments)
            for index, position in references:
                fields[index] = (fields[index] + values[position].address) % 2**64
            function.launch(config, queue, fields)
