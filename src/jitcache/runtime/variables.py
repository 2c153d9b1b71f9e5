"""Read and write a module's `__device__` and `__constant__` variables."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitcache import dtypes
from jitcache.artifacts.artifact import variable_layout, variables_of
from jitcache.compiler.signature import Parameter, Variable
from jitcache.errors import ArgumentError, LaunchError
from jitcache.runtime import arguments, arrays, devices, streams
from jitcache.runtime.arguments import Mismatch
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.devices import Device
from jitcache.runtime.driver import DriverError
from jitcache.runtime.kernel import Kernel
from jitcache.runtime.launch_errors import launch_error, refuse_tracer
from jitcache.runtime.packer import PackedStruct
from jitcache.templates.template import Source
from jitcache.wording import plural, suggest

# NumPy has neither FP8 nor pointers, so those are read as their bits.
_READ_AS = {"char": "int8", "pointer": "uint64", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def write(source: Source, name: str, value: object, given_device: object, stream: object) -> None:
    refuse_tracer(f"the write of {name}")
    host = devices.host()
    (described,) = values = arrays.describe_all([value], host)
    on_device = [each for each in arrays.arrays_in(values) if each.device is not None and not each.library.is_host_only]
    device = host.named(given_device, values)
    queue = streams.queue_for(on_device, device, stream)
    with _found(source, name, "write", device, queue.stream) as (variable, address):
        if variable.const:
            raise Mismatch("is const, so the compiler may have built its value into the code")
        if type(described) is Array:
            _check(described, variable)
        if type(described) is Array and on_device:
            if described.device != device.ordinal:
                raise Mismatch(f"is to be set on cuda:{device.ordinal}, but the array is on cuda:{described.device}")
            host.platform.on_launch(None, values)
            with streams.ordered(queue, device.driver):
                device.driver.call("cuMemcpyDtoDAsync_v2", address, described.address, variable.size, queue.stream)
        else:
            _refuse_during_capture(device, queue.stream, "Write it before the capture, or from an array on the GPU")
            # The driver has taken its copy of pageable memory by the time that this returns.
            if variable.kind == "struct" and type(described) in arrays.CONTAINERS:
                data = _by_fields(source, name, described, variable, device)
            else:
                data = _host_bytes(described if type(described) in (Array, Pointer) else value, variable, device)
            device.driver.call("cuMemcpyHtoDAsync_v2", address, data, len(data), queue.stream)


def read(source: Source, name: str, given_device: object, stream: object) -> NDArray[Any]:
    device = devices.host().named(given_device)
    handle = streams.queue_for([], device, stream).stream
    with _found(source, name, "read", device, handle) as (variable, address):
        _refuse_during_capture(device, handle, "Read it after the capture")
        data = np.empty(variable.size, np.uint8)
        device.driver.call("cuMemcpyDtoHAsync_v2", data.ctypes.data, address, data.size, handle)
        device.driver.call("cuStreamSynchronize", handle)
    if variable.kind == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(variable.shape)
    if variable.kind == "struct":
        return data.reshape(*variable.shape, variable.itemsize)
    return data.view(_READ_AS.get(variable.kind, variable.kind)).reshape(variable.shape)


@contextmanager
def _found(source: Source, name: str, verb: str, device: Device, stream: int) -> Iterator[tuple[Variable, int]]:
    """Load the module, give the variable with its address, and word whatever then goes wrong."""
    with device.entered() as context:
        artifact = context.fetch(source)
        known = variables_of(artifact)
        if not isinstance(name, str) or name not in known:
            qualified = [each for each in known if each.endswith(f"::{name}")]
            hint = f" Did you mean {qualified[0]!r}?" if qualified else suggest(str(name), known)
            raise ArgumentError(
                f"the module {source.name} has no __device__ or __constant__ variable {name!r}.{hint} "
                f"It has: {', '.join(known) or 'none'}."
            )
        context.variable_users.add_host(source, name, is_written=verb == "write")
        variable, module = known[name], context.load_module(artifact, stream)
        try:
            yield variable, device.driver.query("cuModuleGetGlobal_v2", None, module, variable.symbol.encode())
        except Mismatch as mismatch:
            raise ArgumentError(f"{source.name}: {mismatch.about(f'the variable {name} ({variable.type})')}") from None
        except DriverError as error:
            raise launch_error(error, f"{verb} {name} of", artifact, device) from None


def _refuse_during_capture(device: Device, stream: int, advice: str) -> None:
    if streams.is_capturing(device.driver, stream):
        raise LaunchError(
            f"cannot copy a variable to or from the host while a CUDA graph is being captured on {device}. "
            f"The capture is intact.\n  {advice}."
        )


def _check(array: Array, variable: Variable) -> None:
    if array.invalid_reason:
        raise Mismatch(f"cannot take an array that {array.invalid_reason}")
    if variable.kind == "pointer" and array.dtype not in ("uint64", "int64"):
        raise Mismatch("holds addresses. Wrap an array in jitcache.pointer() to store its address")
    element = _as_parameter(variable)
    arguments.check_dtype(array.dtype, element, arguments.accepted_dtypes(element))
    if (size := array.size * array.itemsize) != variable.size:
        raise Mismatch(f"has {variable.size:,} bytes, but got {plural(array.size, 'element')} of {size:,} bytes in all")
    if variable.kind in dtypes.ITEMSIZE:
        _check_shape(array.shape, variable)
    if not array.is_contiguous and not array.library.is_host_only:
        raise Mismatch(f"needs a contiguous array, but got the shape {array.shape} with the strides {array.strides}")


def _check_shape(shape: tuple[int, ...], variable: Variable) -> None:
    """Flat on either side is fine. Two different matrices of one size are most likely a transposition."""
    given, declared = ([size for size in each if size != 1] for each in (shape, variable.shape))
    if math.prod(given) != math.prod(declared) or (len(given) > 1 and len(declared) > 1 and given != declared):
        raise Mismatch(f"has the shape {variable.shape}, but got {shape}")


def _by_fields(source: Source, name: str, value: object, variable: Variable, device: Device) -> bytes:
    with device.entered() as context:
        layout = variable_layout(context.fetch(source), name)
        if not (layout := layout or variable_layout(Kernel(source).fetch_layouts(context), name)):
            raise Mismatch(arguments.FIELDS_UNKNOWN)
    return bytes(PackedStruct(layout, variable.size, value, device).data)


def _host_bytes(value: Any, variable: Variable, device: Device) -> bytes:
    if type(value) is Array:
        return (
            bytes(value.owner.tobytes())
            if value.library.is_host_only
            else ctypes.string_at(value.address, len(value.span))
        )
    parameter = _as_parameter(variable)
    if arguments.kind_of(parameter) == "bytes" or isinstance(value, bytes):
        return arguments.to_bytes(parameter._replace(kind="struct", pointer=False, size=variable.size), value, device)
    if variable.kind == "pointer":
        items = value if isinstance(value, list) else [value]
        _check_shape((len(items),), variable)
        described = arrays.describe_all(items, device.host)
        return b"".join(arguments.to_bytes(parameter, each, device) for each in described)
    if type(value) is Pointer:
        raise Mismatch("is no pointer")
    numbers = np.array(value, object)
    _check_shape(numbers.shape, variable)
    return b"".join(arguments.to_bytes(parameter, number, device) for number in numbers.flat)


def _as_parameter(variable: Variable) -> Parameter:
    """One element, so that it is converted and checked as a kernel's argument is."""
    is_pointer = variable.kind == "pointer"
    alignment = 1 if is_pointer else variable.itemsize & -variable.itemsize  # the most that its size allows
    kind = "void" if is_pointer else variable.kind
    return Parameter("", kind, is_pointer, True, variable.itemsize, alignment, variable.element)
