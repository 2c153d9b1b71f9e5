"""One description for torch tensors, CuPy and NumPy arrays, `__cuda_array_interface__` and DLPack."""

import functools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitcache import dtypes
from jitcache.errors import ArgumentError

if TYPE_CHECKING:
    from jitcache.runtime.devices import Host

_TYPE_CODES = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_PLAIN_TYPES = frozenset([int, float, bool, type(None)])


class Array(NamedTuple):
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    size: int  # in elements
    is_contiguous: bool
    device: int | None  # None: not on a device
    library: str  # "torch", "cupy", "numpy" or "other"
    owner: Any
    readonly: bool = False
    stream: int | None = None  # where its producer may still be writing it
    invalid_reason: str | None = None  # why its bytes are not what it says it holds

    @classmethod
    def invalid(cls, owner: object, library: str, dtype: str, reason: str) -> "Array":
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


def library_of(value: object) -> str | None:
    """The name of an array's library, or None for any other value. No library is imported to find out."""
    for library, kind in (("torch", "Tensor"), ("cupy", "ndarray"), ("numpy", "ndarray")):
        if isinstance(value, getattr(sys.modules.get(library), kind, ())):
            return library
    return "other" if hasattr(value, "__cuda_array_interface__") or hasattr(value, "__dlpack__") else None


def describe_all(values: Sequence[object], host: "Host") -> list[Any]:
    """The same values, with each array replaced by its `Array`, also inside a `Pointer`."""
    return [value if type(value) in _PLAIN_TYPES else _described(value, host) for value in values]


def arrays_in(values: Sequence[object]) -> list[Array]:
    """The arrays among described values."""
    found = []
    for value in values:
        target = value.target if type(value) is Pointer else value
        if type(target) is Array:
            found.append(target)
    return found


def mark_written(values: Iterable[object]) -> None:
    """Bump the version of each torch tensor, so that autograd refuses to use a value that it had saved."""
    if torch := sys.modules.get("torch"):
        for value in values:  # torch 2.4 takes one at a time, and does not pass over those that have no version
            tensor = value.target if type(value) is Pointer else value
            if isinstance(tensor, torch.Tensor) and not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def _described(value: Any, host: "Host") -> object:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        array = _from_torch(value, torch)
    elif type(value) is Pointer:
        return Pointer(_described(value.target, host), value.check_dtype)
    else:
        library = library_of(value)
        if library is None or (library == "numpy" and value.dtype.names and not value.shape):  # a struct by value
            return value
        has_interface = library != "other" or hasattr(value, "__cuda_array_interface__")
        array = _from_interface(value, library) if has_interface else _from_dlpack(value)
    return array if array.invalid_reason else host.platform.locate(array, host.driver)


@functools.cache
def _torch_dtype(dtype: Any) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def _from_torch(tensor: Any, torch: Any) -> Array:
    dtype, itemsize = _torch_dtype(tensor.dtype)
    if reason := _why_not_plain(tensor, torch, "complex" in dtype):
        return Array.invalid(tensor, "torch", dtype, reason)
    shape, strides, size, is_contiguous = tuple(tensor.shape), tensor.stride(), tensor.numel(), tensor.is_contiguous()
    try:
        address, available = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except (RuntimeError, NotImplementedError):
        address = available = 0
    if size:
        # A storage can be resized under its views, which is how FSDP frees a parameter.
        extent = size if is_contiguous else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        needed = (tensor.storage_offset() + extent) * itemsize
        if not (address and available):
            return Array.invalid(tensor, "torch", dtype, "has no storage, as under vmap or after its storage was freed")
        if needed > available:
            reason = f"needs {needed} bytes of its storage, which was shrunk to {available}"
            return Array.invalid(tensor, "torch", dtype, reason)
    device = tensor.get_device() if tensor.is_cuda else None
    fields = (address, dtype, itemsize, shape, strides, size, is_contiguous, device, "torch", tensor, False, None, None)
    return tuple.__new__(Array, fields)  # twice as fast as Array()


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


def _from_dlpack(value: object) -> Array:
    from jitcache.runtime import dlpack

    try:
        return _from_interface(dlpack.Exported(value), "other")
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        return Array.invalid(value, "other", "", f"cannot be exported through DLPack ({error})")


def _from_interface(value: Any, library: str) -> Array:
    if library == "cupy":  # its interface is slow to build, and names only the current stream
        dtype = value.dtype
        interface = {"data": (value.data.ptr, False), "shape": value.shape, "strides": value.strides}
        interface["typestr"] = dtype.str
    else:
        interface = value.__array_interface__ if library == "numpy" else value.__cuda_array_interface__
    try:
        (address, readonly), shape, typestr = (
            interface["data"],
            tuple(interface["shape"]),
            interface["typestr"],
        )
        itemsize = value.itemsize if library != "other" else int(typestr[2:])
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
    device = value.device.id if library == "cupy" else None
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
