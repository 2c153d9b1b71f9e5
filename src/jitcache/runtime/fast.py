"""Teach the C fast path, in src/fastpath/, the launches that the Python launcher has made."""

import contextlib
import ctypes
import functools
import itertools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jitcache import dtypes
from jitcache.compiler.signature import Parameter
from jitcache.runtime import arguments, devices, launcher, streams
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.function import Function, slot_size
from jitcache.runtime.launcher import Launched
from jitcache.tracing import outside_graphs

try:
    from jitcache import _fastpath

    available = True
except ImportError:  # it was installed without a C compiler
    available = False

_DRIVER_FUNCTIONS = ("cuCtxGetCurrent", "cuCtxGetDevice", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel")
_POINTER, _INTEGER, _FLOAT, _DOUBLE, _BYTES, _OTHER = range(6)  # `Kind` in kernel.c
_KINDS = {"float32": _FLOAT, "float64": _DOUBLE, "struct": _BYTES}
_DLPACK_CODES = {"int": 0, "uint": 1, "bfloat": 4, "bool": 6, "float8_e4m3fn": 10, "float8_e5m2": 12, "float": 2}

_session: devices.Host | None = None  # also keeps the functions whose addresses C holds alive
_readable: dict[type, bool] = {}  # whether C can read the arrays of a type
_cupy_dtypes: dict[Any, int] = {}


def teach_kernel(kernel: Any, launched: Launched) -> None:
    if _prepare(launched):
        kernel._learn(launched.function.device.ordinal, _loaded(launched.function), launched.function)


def memoised(in_python: Callable[..., Sequence[Launched] | None], written: Sequence[int]) -> Callable[..., object]:
    """`in_python`, with calls like one that it has made before repeated in C. It writes the arguments at `written`."""

    @outside_graphs
    def teach(*given: object) -> object:
        launches = in_python(*given)
        if launches and all(map(_prepare, launches)):
            return tuple(_step(launched, given) for launched in launches)
        return None

    return _fastpath.Memo(teach, sum(1 << position for position in written)).run if available else in_python


def _prepare(launched: Launched) -> bool:
    """Whether C could repeat such a launch. If so, it is told of the driver and of the arrays' types."""
    global _session
    host, function = devices.host(), launched.function
    found = launcher.arrays_in(launched.values)
    if not available or host.settings.sync or not found or not all(map(_is_readable, found)):
        return False
    if function.context is not host.device(function.device.ordinal).primary:
        return False
    if len(function.signature) > _fastpath.MAX_ARGUMENTS or _offsets(function)[-1] > _fastpath.MAX_BYTES:
        return False
    if _session is not host:
        _session = host
        addresses = tuple(ctypes.cast(host.driver.functions[name], ctypes.c_void_p).value for name in _DRIVER_FUNCTIONS)
        emulate = _place_on_emulator if host.machine else None
        _fastpath.start_session(addresses, host.memory_is_the_hosts, emulate, streams.handle_of, Pointer)
    return True


def _is_readable(array: Array) -> bool:
    if array.library == "cupy" and array.dtype in dtypes.ITEMSIZE:
        _cupy_dtypes[array.owner.dtype] = _dtype_code(array.dtype)
    if (kind := type(array.owner)) not in _readable:
        _readable[kind] = _teach_type(kind, array)
    return _readable[kind]


def _teach_type(kind: Any, array: Array) -> bool:
    if array.library == "cupy":
        _fastpath.learn_cupy(kind, _cupy_dtypes, sys.modules["cupy"].cuda.get_current_stream)
        return True
    if array.library == "torch":
        torch, tensor = sys.modules["torch"], array.owner
        methods = (tensor.is_neg, tensor.storage_offset, tensor.untyped_storage, tensor.untyped_storage().nbytes)
        with contextlib.suppress(AttributeError, ValueError):  # before torch 2.10 there is no such capsule
            exchange = kind.__dlpack_c_exchange_api__
            _fastpath.learn_torch(kind, exchange, methods, torch.is_grad_enabled, torch._C._increment_version)
            return True
    return False


def _dtype_code(name: str) -> int:
    code = next(code for prefix, code in _DLPACK_CODES.items() if name.startswith(prefix))
    return code << 8 | 8 * dtypes.ITEMSIZE[name]


def _offsets(function: Function) -> list[int]:
    return list(itertools.accumulate((slot_size(each.size) for each in function.signature), initial=0))


@functools.cache  # a function is never unloaded
def _loaded(function: Function) -> bytes:
    limits = (function.device.handle, function.max_threads, function.max_shared_bytes, len(function.signature))
    header = struct.pack("<2Q4q", function.handle, function.context.handle, *limits)
    return header + b"".join(map(_parameter, function.signature, _offsets(function)))


def _parameter(parameter: Parameter, offset: int) -> bytes:
    codes, least, most = [-1], 0, 0
    if parameter.pointer:
        kind, codes = _POINTER, [_dtype_code(name) for name in arguments.accepted_dtypes(parameter) or ()] or codes
    elif "float" in parameter.kind or parameter.kind == "struct":
        kind = _KINDS.get(parameter.kind, _OTHER)
    else:
        fitting = arguments.integer_range(parameter)
        kind, least, most = _INTEGER, fitting[0], min(fitting[-1], 2**63 - 1)
    return struct.pack("<6i2q", kind, parameter.size, parameter.alignment, offset, codes[0], codes[-1], least, most)


def _step(launched: Launched, given: Sequence[object]) -> tuple[bytes, bytes, Function]:
    """A launch in which each array's address is relative to the operator's argument that it came from."""
    function, shape, values, packed = launched
    sizes = (*shape.grid, *shape.block, shape.shared_bytes)
    header = struct.pack(
        "<2Q7I2i", function.handle, function.context.handle, *sizes, function.device.handle, len(packed)
    )
    data = b""
    for value, own in zip(values, packed, strict=True):
        operand = -1
        for array in launcher.arrays_in([value]):
            operand, own = next(i for i, each in enumerate(given) if each is array.owner), bytes(8)
        header += struct.pack("<2i", len(data), operand)
        data += own.ljust(slot_size(len(own)), b"\0")
    return header, data, function


@outside_graphs
def _place_on_emulator(function: Function | None, given: Sequence[object]) -> tuple[int, int] | None:
    """What C learns from the arrays on hardware. On the emulator they are all just host memory to it."""
    host = devices.host()
    values = launcher.describe_all(given, host)
    found = launcher.arrays_in(values)
    (ordinal, *others) = {array.device for array in found}
    if ordinal is None or others or not host.machine or any(array.flaw for array in found):
        return None
    launcher.lend(values, function, host.machine)
    return ordinal, streams.current(found, host.device(ordinal))


def _forget() -> None:
    global _session
    _session = None
    if available:
        _fastpath.end_session()


devices.on_change(_forget)
