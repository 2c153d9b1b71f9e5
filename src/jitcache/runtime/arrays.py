"""One description for torch tensors, CuPy and NumPy arrays, and `__cuda_array_interface__`."""

import ctypes
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitcache import dtypes
from jitcache.driver_api import Error, PointerAttribute
from jitcache.errors import ArgumentError
from jitcache.runtime.devices import Host

_TYPE_CODES = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


class Array(NamedTuple):
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: int | None  # None: not on a device
    library: str  # "torch", "cupy", "numpy" or "other"
    owner: Any
    readonly: bool = False
    stream: int | None = None  # where its producer may still be writing it
    flaw: str | None = None  # why its bytes are not what it says it holds

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        dense = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != dense:
                return self.size == 0
            dense *= size
        return True

    @property
    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if self.size == 0:
            return range(self.address, self.address)
        reaches = [(size - 1) * stride * self.itemsize for size, stride in zip(self.shape, self.strides, strict=True)]
        start = self.address + sum(min(reach, 0) for reach in reaches)
        return range(start, start + sum(map(abs, reaches)) + self.itemsize)


class Pointer(NamedTuple):
    target: Any


def pointer(array_or_address: object) -> Pointer:
    """Pass an array, or a raw device address, with no check of dtype or contiguity."""
    if isinstance(array_or_address, Pointer):
        return array_or_address
    if library_of(array_or_address):
        return Pointer(array_or_address)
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
    """None for what is not an array. No library is imported to find out."""
    for library, kind in (("torch", "Tensor"), ("cupy", "ndarray"), ("numpy", "ndarray")):
        if isinstance(value, getattr(sys.modules.get(library), kind, ())):
            return library
    return "other" if hasattr(value, "__cuda_array_interface__") else None


def describe(value: Any, host: Host) -> Array | None:
    library = library_of(value)
    if library is None or (library == "numpy" and value.dtype.names and not value.shape):  # a struct by value
        return None
    array = _from_torch(value) if library == "torch" else _from_interface(value, library)
    if array.flaw:
        return array
    if host.machine:
        return _on_emulator(array, host)
    if library == "other" or (library == "torch" and host.memory_is_the_hosts):
        return array._replace(device=device_holding(array.address, host) if array.size else None)
    return array


def device_holding(address: int, host: Host) -> int | None:
    ordinal = ctypes.c_int()
    name = "cuPointerGetAttribute"
    code = host.driver.functions[name](ctypes.byref(ordinal), PointerAttribute.DEVICE_ORDINAL, address)
    if code not in (0, Error.INVALID_VALUE):
        raise host.driver.failure(name, code)
    return None if code or ordinal.value < 0 else ordinal.value


def _on_emulator(array: Array, host: Host) -> Array:
    from jitcache.emulator.host import is_readable

    if array.size == 0:
        return array._replace(device=None)
    if not is_readable(array.address):
        return array._replace(flaw="is in a real GPU's memory, but JITCACHE_EMULATE is set")
    return array._replace(device=device_holding(array.address, host))


def _from_torch(tensor: Any) -> Array:
    torch, dtype = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    flaw = None
    if tensor.layout != torch.strided or tensor.is_nested:
        flaw = "is a sparse or nested tensor"
    elif tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        flaw = (
            f"is a {'meta tensor' if tensor.is_meta else type(tensor).__name__}, which has no memory of its own. "
            "Under torch.compile, wrap the launch with jitcache.custom_op"
        )
    elif tensor.is_conj() or tensor.is_neg():
        view = "conj" if tensor.is_conj() else "neg"
        flaw = f"is a lazy {'conjugate' if tensor.is_conj() else 'negative'} view: call .resolve_{view}() first"
    elif tensor.numel():
        flaw = _storage_flaw(tensor)
    if flaw:
        return Array(0, dtype, 1, (), (), None, "torch", tensor, flaw=flaw)
    device = tensor.device.index if tensor.is_cuda else None
    shape = tuple(tensor.shape)
    return Array(tensor.data_ptr(), dtype, tensor.element_size(), shape, tensor.stride(), device, "torch", tensor)


def _storage_flaw(tensor: Any) -> str | None:
    """A storage can be resized under its views, which is how FSDP frees a parameter."""
    try:
        storage = tensor.untyped_storage()
        available = storage.nbytes() if storage.data_ptr() else 0
    except (RuntimeError, NotImplementedError):
        available = 0
    if not available:
        return "has no storage, as under vmap or after its storage was freed"
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    return f"needs {needed} bytes of its storage, which was shrunk to {available}" if needed > available else None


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
        return Array(0, "", 1, (), (), None, library, value, flaw=f"has a malformed array interface ({error!r})")
    flaw = None
    if typestr[0] == ">" or interface.get("mask") is not None:
        flaw = "is big-endian" if typestr[0] == ">" else "is a masked array"
    elif any(size > 1 and stride % itemsize for size, stride in zip(shape, byte_strides, strict=True)):
        flaw = "has strides that are no multiple of its element size"
    elif typestr[1] == "O":
        flaw = "holds Python objects"
    device = value.device.id if library == "cupy" else None
    dtype = _dtype(value, typestr, itemsize)
    return Array(
        address or 0,
        dtype,
        itemsize,
        shape,
        strides,
        device,
        library,
        value,
        readonly,
        interface.get("stream"),
        flaw,
    )


def _dtype(value: object, typestr: str, itemsize: int) -> str:
    """An interface has no code for bfloat16 or FP8, so the object's own dtype is asked first."""
    named = dtypes.name_of(getattr(value, "dtype", None))
    if named and dtypes.ITEMSIZE[named] == itemsize:
        return named
    if typestr[1] in _TYPE_CODES:
        return f"{_TYPE_CODES[typestr[1]]}{8 * itemsize}"
    return "bool" if typestr[1] == "b" else typestr
