"""Check a launch's arguments against the kernel's signature, and turn each into its bytes."""

import math
import operator
import struct
from collections.abc import Sequence
from typing import Any

from jitcache import dtypes
from jitcache.compiler.signature import Parameter, Signature
from jitcache.errors import ArgumentError
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.devices import Device
from jitcache.wording import plural

_FLOAT_CODES = {"float16": "<e", "bfloat16": "<f", "float32": "<f", "float64": "<d"}


class Mismatch(Exception):
    """Completes the sentence "argument 1 (float* out) ..."."""


def pack(kernel: str, signature: Signature, values: Sequence[object], device: Device) -> list[bytes]:
    if len(values) != len(signature):
        raise ArgumentError(f"{kernel}{signature} takes {plural(len(signature), 'argument')}, but got {len(values)}.")
    packed = []
    for position, (parameter, value) in enumerate(zip(signature, values, strict=True), 1):
        try:
            if parameter.pointer:
                packed.append(_address(parameter, value, device).to_bytes(8, "little"))
            else:
                packed.append(_by_value(parameter, value))
        except Mismatch as mismatch:
            raise ArgumentError(f"{kernel}: argument {position} ({parameter}) {mismatch}.") from None
    return packed


def check_placement(array: Array, device: Device) -> None:
    if array.flaw:
        raise Mismatch(array.flaw)
    if array.size and array.device is None:
        move = "Place it with jitcache.emulator.on_device" if device.driver.machine else "Move it to the GPU"
        raise Mismatch(f"is in host memory, and the kernel runs on {device}. {move}")
    if array.size and array.device != device.ordinal:
        raise Mismatch(f"is on cuda:{array.device}, but an earlier argument is on cuda:{device.ordinal}")


def accepted_dtypes(parameter: Parameter) -> tuple[str, ...] | None:
    """None where any will do: `void*`, and pointers to structs such as `float4`."""
    if parameter.kind == "char":
        return ("int8", "uint8")
    return (parameter.kind,) if parameter.kind in dtypes.ITEMSIZE else None


def _address(parameter: Parameter, value: object, device: Device) -> int:
    if value is None:
        return 0
    target = value.target if isinstance(value, Pointer) else value
    if isinstance(value, Pointer) and isinstance(target, int):
        return target
    if not isinstance(target, Array):
        hint = ". Wrap a raw address in jitcache.pointer()" if isinstance(value, int) else ""
        raise Mismatch(f"needs an array or None, but got {_named(value)}{hint}")
    check_placement(target, device)
    if not isinstance(value, Pointer):
        if (accepted := accepted_dtypes(parameter)) and target.dtype not in accepted:
            raise Mismatch(f"needs an array of {' or '.join(accepted)}, but got one of {target.dtype}")
        if not target.is_contiguous:
            raise Mismatch(
                f"is not contiguous (shape {target.shape}, strides {target.strides}). "
                "If the kernel follows the strides, wrap it in jitcache.pointer()"
            )
    if target.readonly and not parameter.const:
        raise Mismatch("is a read-only array, and the kernel may write to it. Declare the parameter const")
    if target.size and target.address % parameter.alignment:
        raise Mismatch(f"must be aligned to {parameter.alignment} bytes, but starts at {target.address:#x}")
    return target.address


def _by_value(parameter: Parameter, value: Any) -> bytes:
    if isinstance(value, Array | Pointer):
        raise Mismatch(f"is passed by value, but got {_named(value)}")
    if parameter.kind in _FLOAT_CODES:
        return _float(parameter, value)
    if parameter.kind == "struct" or parameter.kind.startswith("float8"):
        return _struct(parameter, value)
    return _integer(parameter, value)


def integer_range(parameter: Parameter) -> range:
    bits = 8 * parameter.size
    if parameter.kind == "bool":
        return range(2)
    return range(1 << bits) if parameter.kind.startswith("uint") else range(-1 << bits - 1, 1 << bits - 1)


def _integer(parameter: Parameter, value: Any) -> bytes:
    try:
        number = operator.index(bool(value) if dtypes.name_of(type(value)) == "bool" else value)
    except TypeError:
        wanted = "a bool" if parameter.kind == "bool" else "an integer"
        raise Mismatch(f"needs {wanted}, but got {_named(value)}") from None
    fitting = integer_range(parameter)
    if number not in fitting:
        raise Mismatch(f"holds {fitting[0]} to {fitting[-1]}, and {_named(number)} does not fit")
    return number.to_bytes(parameter.size, "little", signed=number < 0)


def _float(parameter: Parameter, value: Any) -> bytes:
    if not hasattr(value, "__float__") or isinstance(value, complex | str | bytes):
        raise Mismatch(f"needs a number, but got {_named(value)}")
    try:
        data = struct.pack(_FLOAT_CODES[parameter.kind], number := float(value))
        if parameter.kind != "bfloat16":
            return data
        bits = int.from_bytes(data, "little")
        rounded = 0x7FFF if math.isnan(number) else bits + 0x7FFF + (bits >> 16 & 1) >> 16
        if math.isfinite(number) and rounded & 0x7FFF == 0x7F80:
            raise OverflowError
        return rounded.to_bytes(2, "little")
    except OverflowError:
        raise Mismatch(f"cannot hold {_named(value)}: it would become infinite") from None
    except (TypeError, ValueError):
        raise Mismatch(f"needs a number, but got {_named(value)}") from None


def _struct(parameter: Parameter, value: Any) -> bytes:
    try:
        data = memoryview(value).tobytes()
    except (TypeError, ValueError):
        raise Mismatch(f"needs a ctypes structure, a NumPy record or bytes, but got {_named(value)}") from None
    if len(data) != parameter.size:
        raise Mismatch(f"has {parameter.size} bytes, but got a {type(value).__name__} of {len(data)}")
    return data


def _named(value: object) -> str:
    if isinstance(value, Array | Pointer):
        return f"an array of {value.dtype}" if isinstance(value, Array) else "a pointer"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return f"the {type(value).__name__} {value!r}" if isinstance(value, int | float) else f"a {type(value).__name__}"
