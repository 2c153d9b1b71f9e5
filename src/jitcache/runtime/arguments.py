"""Check one argument against its parameter's type, and turn it into bytes."""

import ctypes
import functools
import math
import numbers
import operator
import struct
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitcache import dtypes
from jitcache.compiler.signature import Parameter
from jitcache.runtime.arrays import CONTAINERS, Array, Pointer

if TYPE_CHECKING:
    from jitcache.runtime.devices import Device

_FLOAT_CODES = {"float16": "<e", "bfloat16": "<f", "float32": "<f", "float64": "<d"}
_FIELD_CODES = {"pointer": "Q", "float16": "e", "bfloat16": "H", "float32": "f", "float64": "d"}
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_TENSOR_MAP_BYTES = 128
_HALVES = {whole: half for half, whole in dtypes.COMPLEX.items()}
_NUMBERS = (*dtypes.ITEMSIZE, *_HALVES)
_RAW = (bytes, bytearray, memoryview, ctypes.Structure, ctypes.Union, ctypes.Array)
FIELDS_UNKNOWN = (
    "takes only a ctypes structure, a NumPy record or bytes, since the compiler did not describe its fields"
)


class Mismatch(Exception):
    """Completes the sentence "argument 1 (float* out) ..."."""

    field = ""  # the one at fault, with its type, if the argument is a struct

    def about(self, subject: str) -> str:
        sentence = f"the field {self.field} of {subject} {self}" if self.field else f"{subject} {self}"
        return sentence if sentence.endswith("?") else f"{sentence}."


def to_bytes(parameter: Parameter, value: object, device: "Device") -> bytes:
    """Check and convert one described value. Raises Mismatch."""
    return struct.pack("<" + code(parameter), converter(parameter)(value, device))


def kind_of(parameter: Parameter) -> str:
    """How its argument is converted: as a "pointer", an "integer", "bytes", or the float dtype of this name."""
    if parameter.pointer:
        return "pointer"
    if parameter.kind in _FLOAT_CODES:
        return parameter.kind
    return "bytes" if parameter.kind == "struct" or parameter.kind.startswith("float8") else "integer"


def code(parameter: Parameter) -> str:
    """The format character for what its converter returns."""
    if (kind := kind_of(parameter)) != "integer":
        return _FIELD_CODES.get(kind, f"{parameter.size}s")
    code = _INTEGER_CODES[parameter.size]
    return code if integer_range(parameter).start else code.upper()


def converter(parameter: Parameter) -> Callable[[Any, Any], object]:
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


def wrong_type(wanted: str, value: object) -> Mismatch:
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
        raise wrong_type("a bool" if parameter.kind == "bool" else "an integer", value) from None
    if number not in fitting:
        raise Mismatch(f"holds {fitting[0]} to {fitting[-1]}, and {_named(number)} does not fit")
    return number


def bit_field(parameter: Parameter, width: int, value: object) -> int:
    """Check an integer against a bit-field of this width, and return its bits."""
    fitting = range(-1 << width - 1, 1 << width - 1) if integer_range(parameter).start else range(1 << width)
    return _integer(parameter, range(2) if parameter.kind == "bool" else fitting, value, None) % (1 << width)


def _float(parameter: Parameter, value: Any, device: object) -> float:
    """The number itself, once it is known to fit; for bfloat16, which `struct` lacks, its bits."""
    if type(value) is not float and (not hasattr(value, "__float__") or isinstance(value, complex | str | bytes)):
        raise wrong_type("a number", value)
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
        raise wrong_type("a number", value) from None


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


def is_whole_struct(parameter: Parameter, value: object) -> bool:
    """Whether a described value stands for this struct without naming its fields."""
    return _is_its_complex(parameter, value) or struct_bytes(value) is not None


def _is_its_complex(parameter: Parameter, value: object) -> bool:
    """A complex type takes any number. A vector such as float2 takes only NumPy's complex number of its precision."""
    if parameter.element in _HALVES:
        return isinstance(value, numbers.Complex)
    return type(value).__name__ == dtypes.COMPLEX.get(parameter.element)


def _struct(parameter: Parameter, value: Any, device: Any) -> bytes:
    if type(value) is bytes and len(value) == parameter.size:  # as every plan passes
        return value
    if _is_its_complex(parameter, value):
        half = parameter._replace(kind=_HALVES.get(parameter.element, parameter.element))
        data: bytes | None = to_bytes(half, value.real, device) + to_bytes(half, value.imag, device)
    else:
        data = struct_bytes(value)
    if data is None and parameter.kind == "struct" and type(value) in CONTAINERS:
        raise Mismatch(FIELDS_UNKNOWN)
    if data is None:
        wanted = "a dict, a ctypes structure, a NumPy record, a CUtensorMap or bytes"
        raise wrong_type("a complex number" if parameter.element in _HALVES else wanted, value)
    if len(data) != parameter.size:
        raise Mismatch(f"has {parameter.size} bytes, but got a {type(value).__name__} of {len(data)}")
    return data


def _named(value: object) -> str:
    if isinstance(value, Array | Pointer):
        return f"an array of {value.dtype}" if isinstance(value, Array) else "a pointer"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return f"the {type(value).__name__} {value!r}" if isinstance(value, int | float) else f"a {type(value).__name__}"
