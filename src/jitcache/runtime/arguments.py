"""Check a launch's arguments against the kernel's signature, and turn them into bytes."""

import ctypes
import functools
import itertools
import math
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from jitcache import dtypes
from jitcache.compiler.signature import Parameter, Signature
from jitcache.errors import ArgumentError
from jitcache.runtime.arrays import Array, Pointer
from jitcache.wording import plural

if TYPE_CHECKING:
    from jitcache.runtime.devices import Device

_FLOAT_CODES = {"float16": "<e", "bfloat16": "<f", "float32": "<f", "float64": "<d"}
_FIELD_CODES = {"pointer": "Q", "float16": "e", "bfloat16": "H", "float32": "f", "float64": "d"}
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_SLOT = 16  # each argument starts at a multiple of this, which suits any type
_TENSOR_MAP_BYTES = 128
_HALVES = {whole: half for half, whole in dtypes.COMPLEX.items()}
_NUMBERS = (*dtypes.ITEMSIZE, *_HALVES)
_RAW = (bytes, bytearray, memoryview, ctypes.Structure, ctypes.Union, ctypes.Array)


class Mismatch(Exception):
    """Completes the sentence "argument 1 (float* out) ..."."""


class Packer:
    """Lays one kernel's arguments out in a buffer."""

    def __init__(self, kernel: str, signature: Signature) -> None:
        self._kernel, self._signature = kernel, signature
        slots = [-(-parameter.size // _SLOT) * _SLOT for parameter in signature]
        *self.offsets, self.size = itertools.accumulate(slots, initial=0)
        codes = (f"{_code(each)}{slot - each.size}x" for each, slot in zip(signature, slots, strict=True))
        self.layout = struct.Struct("<" + "".join(codes))
        self._converters = [_converter(parameter) for parameter in signature]
        self.written = [index for index, each in enumerate(signature) if each.pointer and not each.const]

    def convert(self, values: Sequence[object], device: "Device") -> list[Any]:
        """Check described values against the signature, and return the fields for `layout`."""
        if len(values) != len(self._signature):
            takes = plural(len(self._signature), "argument")
            raise ArgumentError(f"{self._kernel}{self._signature} takes {takes}, but got {len(values)}.")
        fields: list[Any] = []
        try:
            for index, convert in enumerate(self._converters):
                fields.append(convert(values[index], device))
        except Mismatch as mismatch:
            self._refuse(len(fields), mismatch)
        return fields

    def convert_relative(self, values: Sequence[Any]) -> tuple[list[Any], list[tuple[int, int]]]:
        """As `convert`, for a plan. A pointer is None or an operand, whose `offset` becomes its field.

        Also returns the index of each such field, with that position.
        """
        fields: list[Any] = []
        references = []
        try:
            for index, parameter in enumerate(self._signature):
                value = values[index]
                if parameter.pointer and value is not None:
                    references.append((index, value.position))
                    fields.append(value.offset % 2**64)
                else:
                    fields.append(self._converters[index](value, None))
        except Mismatch as mismatch:
            self._refuse(len(fields), mismatch)
        return fields, references

    def _refuse(self, index: int, mismatch: Mismatch) -> NoReturn:
        raise ArgumentError(f"{self._kernel}: argument {index + 1} ({self._signature[index]}) {mismatch}.") from None


def to_bytes(parameter: Parameter, value: object, device: "Device") -> bytes:
    """Check and convert one described value. Raises Mismatch."""
    return struct.pack("<" + _code(parameter), _converter(parameter)(value, device))


def kind_of(parameter: Parameter) -> str:
    """How its argument is converted: as a "pointer", an "integer", "bytes", or the float dtype of this name."""
    if parameter.pointer:
        return "pointer"
    if parameter.kind in _FLOAT_CODES:
        return parameter.kind
    return "bytes" if parameter.kind == "struct" or parameter.kind.startswith("float8") else "integer"


def _code(parameter: Parameter) -> str:
    """The format character for what its converter returns."""
    if (kind := kind_of(parameter)) != "integer":
        return _FIELD_CODES.get(kind, f"{parameter.size}s")
    code = _INTEGER_CODES[parameter.size]
    return code if integer_range(parameter).start else code.upper()


def _converter(parameter: Parameter) -> Callable[[Any, Any], object]:
    kind = kind_of(parameter)
    if kind == "pointer":
        return functools.partial(_address, parameter, accepted_dtypes(parameter))
    if kind == "integer":
        return functools.partial(_integer, parameter, integer_range(parameter))
    return functools.partial(_struct if kind == "bytes" else _float, parameter)


def check_placement(array: Array, device: "Device") -> None:
    if array.invalid_reason:
        raise Mismatch(array.invalid_reason)
    if array.device == device.ordinal or not array.size:
        return
    if array.device is None:
        raise Mismatch(f"is in host memory, and the kernel runs on {device}. {device.host.platform.host_memory_advice}")
    raise Mismatch(f"is on cuda:{array.device}, but an earlier argument is on cuda:{device.ordinal}")


def check_alignment(array: Array, alignment: int) -> None:
    if array.address % alignment and array.size:
        raise Mismatch(f"must be aligned to {alignment} bytes, but starts at {array.address:#x}")


def accepted_dtypes(parameter: Parameter) -> tuple[str, ...] | None:
    """The dtypes of numbers that a pointer takes. None means any, as for `void*`."""
    if parameter.kind == "struct":
        return tuple(dtype for dtype in _NUMBERS if _may_fill(dtype, parameter.element, parameter.alignment))
    if parameter.kind == "char":
        return ("int8", "uint8")
    return (parameter.kind,) if parameter.kind in dtypes.ITEMSIZE else None


def _may_fill(dtype: str, element: str, alignment: int) -> bool:
    """Whether an array of `dtype` may be read as structs that hold `element` and have that alignment."""
    given, held = _HALVES.get(dtype, dtype), _HALVES.get(element, element)
    if given in (held, "int8", "uint8"):
        return True
    if not element:  # a struct is aligned as its widest field is, unless it is packed or only declared
        return alignment == 1 or dtypes.ITEMSIZE[given] <= alignment
    size, held_size = dtypes.ITEMSIZE[given], dtypes.ITEMSIZE[held]
    # A type such as float4 is the usual way to load narrower elements, and one such as uint4 to load any bits.
    is_wide_load = alignment > held_size and element not in _HALVES
    if "int" in held and size == held_size:
        return is_wide_load or "int" in given
    return is_wide_load and size < held_size and (dtype not in _HALVES or "int" in held)


def check_dtype(dtype: str, parameter: Parameter, accepted: tuple[str, ...] | None, advice: str = "") -> None:
    if accepted is None or dtype in accepted:
        return
    if parameter.kind != "struct":
        raise Mismatch(f"needs an array of {' or '.join(accepted)}, but got one of {dtype}{advice}")
    if dtype in _NUMBERS:  # records have the layout that their maker gave them
        holds = parameter.element or f"fields of at most {parameter.alignment} bytes"
        raise Mismatch(f"is made of {holds}, and would misread an array of {dtype}{advice}")


def _address(parameter: Parameter, accepted: tuple[str, ...] | None, value: Any, device: "Device") -> int:
    if value is None:
        return 0
    is_checked = type(value) is not Pointer
    array = value if is_checked else value.target
    if type(array) is not Array:
        if not is_checked:
            return int(array)
        hint = ". Wrap a raw address in jitcache.pointer()" if isinstance(value, int) else ""
        raise Mismatch(f"needs an array or None, but got {_named(value)}{hint}")
    check_placement(array, device)
    if is_checked or value.check_dtype:
        check_dtype(array.dtype, parameter, accepted, ". To pass its bits, use jitcache.pointer(x, check_dtype=False)")
    if is_checked and not array.is_contiguous:
        raise Mismatch(
            f"is not contiguous (shape {array.shape}, strides {array.strides}). "
            "If the kernel expects that layout, wrap it in jitcache.pointer()"
        )
    if array.readonly and not parameter.const:
        raise Mismatch("is a read-only array, and the kernel may write to it. Declare the parameter const")
    check_alignment(array, parameter.alignment)
    return array.address


def _wrong_type(wanted: str, value: object) -> Mismatch:
    problem = "is passed by value" if isinstance(value, Array | Pointer) else f"needs {wanted}"
    return Mismatch(f"{problem}, but got {_named(value)}")


def integer_range(parameter: Parameter) -> range:
    bits = 8 * parameter.size
    if parameter.kind == "bool":
        return range(2)
    return range(1 << bits) if parameter.kind.startswith("uint") else range(-1 << bits - 1, 1 << bits - 1)


def _integer(parameter: Parameter, fitting: range, value: Any, device: object) -> int:
    try:
        is_bool = type(value) is not int and dtypes.name_of(type(value)) == "bool"  # NumPy's has no __index__
        number = operator.index(bool(value) if is_bool else value)
    except TypeError:
        raise _wrong_type("a bool" if parameter.kind == "bool" else "an integer", value) from None
    if number not in fitting:
        raise Mismatch(f"holds {fitting[0]} to {fitting[-1]}, and {_named(number)} does not fit")
    return number


def _float(parameter: Parameter, value: Any, device: object) -> float:
    """The number itself, once it is known to fit; for bfloat16, which `struct` lacks, its bits."""
    if type(value) is not float and (not hasattr(value, "__float__") or isinstance(value, complex | str | bytes)):
        raise _wrong_type("a number", value)
    try:
        data = struct.pack(_FLOAT_CODES[parameter.kind], number := float(value))
        if parameter.kind != "bfloat16":
            return number
        bits = int.from_bytes(data, "little")
        rounded = 0x7FFF if math.isnan(number) else bits + 0x7FFF + (bits >> 16 & 1) >> 16
        if math.isfinite(number) and rounded & 0x7FFF == 0x7F80:
            raise OverflowError
        return rounded
    except OverflowError:
        raise Mismatch(f"cannot hold {_named(value)}: it would become infinite") from None
    except (TypeError, ValueError):
        raise _wrong_type("a number", value) from None


def struct_bytes(value: Any) -> bytes | None:
    """The bytes of a described value that can stand for any struct of its size."""
    if type(value) is Array and value.library.is_host_only and value.size == 1:
        value = value.owner  # an array of one record is how CuPy's users pass a struct
    numpy = sys.modules.get("numpy")
    is_record = numpy and isinstance(value, (numpy.void, numpy.ndarray)) and value.dtype.kind == "V"
    if is_record:
        return None if value.dtype.hasobject else bytes(value.tobytes())
    if isinstance(value, _RAW):
        return bytes(value)
    address_of = tensor_map_locator(type(value))
    return ctypes.string_at(address_of(value), _TENSOR_MAP_BYTES) if address_of else None


def tensor_map_locator(kind: type) -> Callable[[Any], int] | None:
    """For cuda.bindings' or cuda.core's tensor maps, which are no buffers, a function from one to its address."""
    if not kind.__module__.startswith("cuda."):
        return None
    if kind.__name__ in ("CUtensorMap", "CUtensorMap_st"):
        return kind.getPtr  # type: ignore[attr-defined, no-any-return]
    return _address_in_cuda_core if kind.__name__ == "TensorMapDescriptor" else None


def _address_in_cuda_core(descriptor: object) -> int:
    """Lay it out as a launch's argument, as cuda.core's own launcher does. It has no accessor."""
    package = type(descriptor).__module__.rpartition(".")[0]
    holder = sys.modules[f"{package}._kernel_arg_handler"].ParamHolder([descriptor])
    return int(ctypes.c_void_p.from_address(holder.ptr).value or 0)


def _struct(parameter: Parameter, value: Any, device: object) -> bytes:
    if type(value) is bytes and len(value) == parameter.size:  # as every plan passes
        return value
    complex_type = dtypes.COMPLEX.get(parameter.element, parameter.element)
    is_its_complex = complex_type in _HALVES and type(value).__name__ == complex_type
    if (data := bytes(value.tobytes()) if is_its_complex else struct_bytes(value)) is None:
        raise _wrong_type("a ctypes structure, a NumPy record, a CUtensorMap or bytes", value)
    if len(data) != parameter.size:
        raise Mismatch(f"has {parameter.size} bytes, but got a {type(value).__name__} of {len(data)}")
    return data


def _named(value: object) -> str:
    if isinstance(value, Array | Pointer):
        return f"an array of {value.dtype}" if isinstance(value, Array) else "a pointer"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return f"the {type(value).__name__} {value!r}" if isinstance(value, int | float) else f"a {type(value).__name__}"
