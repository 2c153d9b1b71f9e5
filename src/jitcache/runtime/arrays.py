"""One description for all arrays, and an adapter for each library: torch, CuPy, NumPy, and any other.

No library is imported here. One whose array has arrived is in `sys.modules` already.
"""

import contextlib
import ctypes
import functools
import math
import operator
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import dtypes
from jitcache.errors import ArgumentError

if TYPE_CHECKING:
    from jitcache.runtime.devices import Host

LEGACY_STREAM = 1  # how an array interface writes the default stream, which the driver also knows as 0

_TYPE_CODES = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
PLAIN_TYPES = frozenset([int, float, bool, type(None)])
CONTAINERS = frozenset([dict, tuple, list])  # what a struct or a C array is, once described
_DEEPEST = 64  # containers within containers

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_DLPACK_HEADER = "24xQ"  # the flags of a DLManagedTensorVersioned, which its DLTensor follows
_DLPACK_TENSOR = "P8xiBBHPPQ"  # a DLTensor's data, ndim, code, bits, lanes, shape, strides and byte_offset
_DLPACK_READ_ONLY = 1
_DLPACK_NAMES = {4: "bfloat16", 10: "float8_e4m3fn", 12: "float8_e5m2"}  # those that an array interface has no code for
_DLPACK_CODES = {name: code for code, name in _DLPACK_NAMES.items()}
_DLPACK_CODES |= {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_DLPACK_TYPE_CODES = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # as an array interface writes them


class Array(NamedTuple):
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    size: int  # in elements
    is_contiguous: bool
    device: int | None  # None: not on a device
    library: "Library"
    owner: Any
    readonly: bool = False
    stream: int | None = None  # where its producer may still be writing it
    invalid_reason: str | None = None  # why its bytes are not what it says it holds

    @classmethod
    def invalid(cls, owner: object, library: "Library", dtype: str, reason: str) -> "Array":
        return cls(0, dtype, 1, (), (), 1, True, None, library, owner, invalid_reason=reason)

    @property
    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if self.is_contiguous:
            return range(self.address, self.address + self.size * self.itemsize)
        reaches = [(size - 1) * stride * self.itemsize for size, stride in zip(self.shape, self.strides, strict=True)]
        start = self.address + sum(min(reach, 0) for reach in reaches)
        return range(start, start + sum(map(abs, reaches)) + self.itemsize)


class Pointer(NamedTuple):
    target: Any
    check_dtype: bool = True


def pointer(array_or_address: object, *, check_dtype: bool = True) -> Pointer:
    """Mark a launch argument to be passed whatever its strides.

    Args:
        array_or_address: an array, such as a strided view or a channels-last tensor, or a device address as an integer.
        check_dtype: False lets the kernel read the array's bits as another type.
    """
    if type(array_or_address) is int and 0 <= array_or_address < 1 << 64:
        return tuple.__new__(Pointer, (array_or_address, False))  # twice as fast as Pointer(), on the path of a launch
    if isinstance(array_or_address, Pointer):
        return Pointer(array_or_address.target, array_or_address.check_dtype and bool(check_dtype))
    if library_of(array_or_address):
        return Pointer(array_or_address, bool(check_dtype))
    try:
        address = operator.index(array_or_address)  # type: ignore[arg-type]
    except TypeError:
        address = -1
    if not 0 <= address < 1 << 64:
        raise ArgumentError(f"pointer() takes an array or a 64-bit address, not {array_or_address!r}.")
    return Pointer(address)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def describe_all(values: Sequence[object], host: "Host") -> list[Any]:
    """The same values, with each array replaced by its `Array`, also inside a `Pointer` or a container."""
    return [value if type(value) in PLAIN_TYPES else _described(value, host) for value in values]


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    """Yield described values, with each container replaced by what it holds."""
    for value in values:
        if type(value) in CONTAINERS:
            yield from leaves(value.values() if type(value) is dict else value)
        else:
            yield value


def arrays_in(values: Iterable[object]) -> list[Array]:
    """The arrays among described values."""
    found = []
    for value in values:
        target = value.target if type(value) is Pointer else value
        if type(target) is Array:
            found.append(target)
        elif type(value) in CONTAINERS:
            found += arrays_in(leaves([value]))
    return found


def mark_written(values: Iterable[object]) -> None:
    """Tell the library of each array among described values that it has been written."""
    for array in arrays_in(values):
        array.library.mark_written(array.owner)


def library_of(value: object) -> "Library | None":
    """The adapter for an array, or None for any other value."""
    for library in LIBRARIES:
        if library.owns(value):
            return library
    return None


def _described(value: Any, host: "Host", outer: tuple[int, ...] = ()) -> object:
    if (library := _library_by_type.get(type(value))) is None:
        if type(value) is Pointer:
            return Pointer(_described(value.target, host), value.check_dtype)
        if (library := library_of(value)) is None:
            return value if type(value) is Array else _described_items(value, host, outer)
        if library is not OTHER:  # whose arrays are known by their attributes
            _library_by_type[type(value)] = library
    if (array := library.describe(value)) is None:
        return value
    return array if array.invalid_reason else host.platform.locate(array, host.driver)


def _described_items(value: Any, host: "Host", outer: tuple[int, ...]) -> object:
    """Make any mapping or named tuple a dict, and any other tuple or list a plain one. Return the rest as it is.

    `outer` has the ids of the containers that hold `value`.
    """
    if not isinstance(value, (Mapping, tuple, list)):
        return value
    if id(value) in outer or len(outer) == _DEEPEST:
        return object()  # which no field takes
    given = value.values() if isinstance(value, Mapping) else value
    items = [each if type(each) in PLAIN_TYPES else _described(each, host, (*outer, id(value))) for each in given]
    if (names := value if isinstance(value, Mapping) else getattr(value, "_fields", None)) is not None:
        return dict(zip(names, items, strict=True))
    return tuple(items) if isinstance(value, tuple) else items


class Library:
    """The adapter of an array library. This base serves any array with `__cuda_array_interface__` or DLPack."""

    tells_device = False  # otherwise the driver is asked who holds an array's address
    is_host_only = False  # its arrays are copied from the host, whatever the platform makes of them
    orders_named_streams = False  # whoever names a stream also orders it with the current one
    can_resize = False  # an array's memory can be replaced while the array lives
    has_graph_pools = True  # memory that is freed during a capture stays the graph's

    def owns(self, value: object) -> bool:
        return hasattr(value, "__cuda_array_interface__") or hasattr(value, "__dlpack__")

    def describe(self, value: Any) -> Array | None:
        """Describe one of its arrays, or return None for one that is passed by value."""
        if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
            return _from_interface(value, self, interface)
        try:
            exported = _Exported(value)
        except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            return Array.invalid(value, self, "", f"cannot be exported through DLPack ({error})")
        return _from_interface(exported, self, exported.interface)

    def current_stream(self, ordinal: int) -> int | None:
        """The handle of its current stream on that device, or None if it has none or is not in use."""
        return None

    def stream_of(self, array: Array, ordinal: int) -> int | None:
        """The stream that may have work on the array."""
        return array.stream

    def empty(self, like: Any, shape: Sequence[int] | None, dtype: str | None) -> Any:
        """An uninitialised dense array on the device of `like`, or None if it cannot make one."""
        return None

    def needs_placing(self, like: Any) -> bool:
        """Whether the platform must hear of a new array like this one."""
        return True

    def mark_written(self, value: Any) -> None:
        """Note that a kernel has written the array."""

    def register(self, extension: Any, array: Array) -> bool:
        """Teach the C launcher to read such arrays, and return whether it can."""
        return False


class _Torch(Library):
    tells_device = orders_named_streams = can_resize = True

    def __init__(self) -> None:
        self._readable_in_c: dict[type, bool] = {}

    def owns(self, value: object) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(value, torch.Tensor)

    def describe(self, tensor: Any) -> Array:
        dtype, itemsize = _torch_dtype(tensor.dtype)
        if reason := _why_not_plain(tensor, sys.modules["torch"], "complex" in dtype):
            return Array.invalid(tensor, self, dtype, reason)
        shape, strides, size, is_dense = tuple(tensor.shape), tensor.stride(), tensor.numel(), tensor.is_contiguous()
        try:
            address, available = tensor.data_ptr(), tensor.untyped_storage().nbytes()
        except (RuntimeError, NotImplementedError):
            address = available = 0
        if size:
            # A storage can be resized under its views, which is how FSDP frees a parameter.
            extent = size if is_dense else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            needed = (tensor.storage_offset() + extent) * itemsize
            if not (address and available):
                reason = "has no storage, as under vmap or after its storage was freed"
            elif needed > available:
                reason = f"needs {needed} bytes of its storage, which was shrunk to {available}"
            if reason:
                return Array.invalid(tensor, self, dtype, reason)
        device = tensor.get_device() if tensor.is_cuda else None
        fields = (address, dtype, itemsize, shape, strides, size, is_dense, device, self, tensor, False, None, None)
        return tuple.__new__(Array, fields)  # twice as fast as Array()

    def current_stream(self, ordinal: int) -> int | None:
        torch = sys.modules.get("torch")
        return int(torch._C._cuda_getCurrentRawStream(ordinal)) if torch and torch.cuda.is_initialized() else None

    def stream_of(self, array: Array, ordinal: int) -> int | None:
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal)) if array.owner.is_cuda else None

    def empty(self, like: Any, shape: Sequence[int] | None, dtype: str | None) -> Any:
        torch: Any = sys.modules.get("torch")  # torch.compile traces this method and the next
        if shape is None and dtype is None and like.is_contiguous():
            return torch.empty_like(like)  # much the cheaper of the two
        return like.new_empty(like.shape if shape is None else shape, dtype=dtype and getattr(torch, dtype))

    def needs_placing(self, like: Any) -> bool:
        torch: Any = sys.modules.get("torch")
        return not (like.is_cuda or torch.compiler.is_dynamo_compiling() or like.is_meta or hasattr(like, "fake_mode"))

    def mark_written(self, tensor: Any) -> None:
        """Bump its version, so that autograd refuses to use a value that it had saved."""
        if not tensor.is_inference():  # torch 2.4 does not pass over those, which have no version
            sys.modules["torch"].autograd.graph.increment_version(tensor)

    def register(self, extension: Any, array: Array) -> bool:
        torch, tensor, kind = sys.modules["torch"], array.owner, type(array.owner)
        if kind not in self._readable_in_c:
            self._readable_in_c[kind] = False
            storage = tensor.untyped_storage
            methods = (tensor.is_neg, tensor.is_conj, tensor.storage_offset, storage, storage().nbytes)
            functions = (torch.is_grad_enabled, torch._C._increment_version, torch.empty_like)
            with contextlib.suppress(AttributeError, ValueError):  # before torch 2.10 there is no such capsule
                extension.register_torch(kind, kind.__dlpack_c_exchange_api__, methods, functions)
                self._readable_in_c[kind] = True
        return self._readable_in_c[kind]


class _CuPy(Library):
    tells_device, has_graph_pools = True, False

    def __init__(self) -> None:
        self._types_in_c: set[type] = set()
        self._dtypes_in_c: dict[object, int] = {}  # C reads this very dict

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def describe(self, value: Any) -> Array:
        # Its own interface is slow to build, and names only the current stream.
        layout = {"shape": value.shape, "strides": value.strides, "typestr": value.dtype.str}
        return _from_interface(
            value, self, {"data": (value.data.ptr, False), **layout}, value.itemsize, value.device.id
        )

    def current_stream(self, ordinal: int) -> int | None:
        cupy = sys.modules.get("cupy")
        return int(cupy.cuda.get_current_stream(ordinal).ptr) if cupy else None

    def stream_of(self, array: Array, ordinal: int) -> int | None:
        return self.current_stream(ordinal)

    def empty(self, like: Any, shape: Sequence[int] | None, dtype: str | None) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(like.shape if shape is None else shape, dtype or like.dtype)

    def register(self, extension: Any, array: Array) -> bool:
        if array.dtype in dtypes.ITEMSIZE or array.dtype in dtypes.COMPLEX.values():
            self._dtypes_in_c[array.owner.dtype] = dlpack_type(array.dtype)
        if (kind := type(array.owner)) not in self._types_in_c:
            extension.register_cupy(kind, self._dtypes_in_c, sys.modules["cupy"].cuda.get_current_stream)
            self._types_in_c.add(kind)
        return True


class _NumPy(Library):
    tells_device = is_host_only = True

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))

    def describe(self, value: Any) -> Array | None:
        is_struct = value.dtype.names and not value.shape
        return None if is_struct else _from_interface(value, self, value.__array_interface__, value.itemsize)

    def empty(self, like: Any, shape: Sequence[int] | None, dtype: str | None) -> Any:
        return sys.modules["numpy"].empty(like.shape if shape is None else shape, dtype or like.dtype)


LIBRARIES = TORCH, CUPY, NUMPY, OTHER = _Torch(), _CuPy(), _NumPy(), Library()
_library_by_type: dict[type, Library] = {}


@functools.cache
def _torch_dtype(dtype: Any) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def _why_not_plain(tensor: Any, torch: Any, is_complex: bool) -> str | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is a sparse or nested tensor"
    kind = type(tensor)
    if tensor.is_meta or (kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__):
        return (
            f"is a {'meta tensor' if tensor.is_meta else kind.__name__}, which has no memory of its own. "
            "Under torch.compile, wrap the launch with jitcache.custom_op"
        )
    if is_complex and tensor.is_conj():
        return "is a lazy conjugate view: call .resolve_conj() first"
    return "is a lazy negative view: call .resolve_neg() first" if tensor.is_neg() else None


def _from_interface(
    value: object, library: Library, interface: Mapping[str, Any], itemsize: int = 0, device: int | None = None
) -> Array:
    try:
        (address, readonly), shape, typestr = interface["data"], tuple(interface["shape"]), interface["typestr"]
        itemsize = itemsize or int(typestr[2:])
        byte_strides = interface.get("strides") or [itemsize * stride for stride in dense_strides(shape)]
        strides = tuple(stride // itemsize for _, stride in zip(shape, byte_strides, strict=True))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        return Array.invalid(value, library, "", f"has a malformed array interface ({error!r})")
    reason = None
    if typestr[0] == ">" or interface.get("mask") is not None:
        reason = "is big-endian" if typestr[0] == ">" else "is a masked array"
    elif any(size > 1 and stride % itemsize for size, stride in zip(shape, byte_strides, strict=True)):
        reason = "has strides that are no multiple of its element size"
    elif typestr[1] == "O":
        reason = "holds Python objects"
    dtype = _dtype(value, typestr, itemsize)
    size = math.prod(shape)
    dense = zip(shape, strides, dense_strides(shape), strict=True)
    is_contiguous = size == 0 or all(n == 1 or stride == wanted for n, stride, wanted in dense)
    layout = (itemsize, shape, strides, size, is_contiguous)
    return Array(address or 0, dtype, *layout, device, library, value, readonly, interface.get("stream"), reason)


def _dtype(value: object, typestr: str, itemsize: int) -> str:
    """Name the dtype. An interface has no code for bfloat16 or FP8, so the object's own dtype comes first."""
    named = dtypes.name_of(getattr(value, "dtype", None))
    if named and dtypes.ITEMSIZE[named] == itemsize:
        return named
    if typestr[1] in _TYPE_CODES:
        return f"{_TYPE_CODES[typestr[1]]}{8 * itemsize}"
    return "bool" if typestr[1] == "b" else typestr


@functools.cache
def dlpack_type(name: str) -> int:
    """A dtype as the C launcher knows it: DLPack's code << 8 | bits."""
    code = next(code for prefix, code in _DLPACK_CODES.items() if name.startswith(prefix))
    return code << 8 | 8 * dtypes.itemsize(name)


class _Exported:
    """An array's DLPack capsule, as an array interface. Its producer frees it when this object dies."""

    def __init__(self, array: Any) -> None:
        # The producer makes the array ready on this stream, and the launch is then ordered with that.
        stream = LEGACY_STREAM if array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES else None
        try:
            self._capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # the standard's way to meet a producer from before version 1
            self._capsule = array.__dlpack__(stream=stream)
        api, capsule = ctypes.pythonapi, ctypes.py_object(self._capsule)
        name = ctypes.PYFUNCTYPE(ctypes.c_char_p)(("PyCapsule_GetName", api))(capsule)
        address, flags = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyCapsule_GetPointer", api))(capsule, name), 0
        if name == b"dltensor_versioned":
            (flags,), address = _read(_DLPACK_HEADER, address), address + struct.calcsize(_DLPACK_HEADER)
        data, rank, code, bits, lanes, shape, strides, offset = _read(_DLPACK_TENSOR, address)
        itemsize = bits * lanes // 8
        self.dtype = _DLPACK_NAMES.get(code)
        self.interface = {
            "data": (data + offset, bool(flags & _DLPACK_READ_ONLY)),
            "shape": _read(f"{rank}q", shape),
            "strides": [itemsize * each for each in _read(f"{rank}q", strides)] if strides else None,
            "typestr": f"<{_DLPACK_TYPE_CODES.get(code, 'V') if lanes == 1 else 'V'}{itemsize}",
            "stream": stream,
        }


def _read(layout: str, address: int) -> tuple[int, ...]:
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))
