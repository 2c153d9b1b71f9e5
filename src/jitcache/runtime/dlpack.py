"""Give an array that speaks only DLPack the face of one with `__cuda_array_interface__`."""

import ctypes
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_LEGACY_STREAM = 1
_READ_ONLY = 1
_TYPE_CODES = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_NAMES = {4: "bfloat16", 10: "float8_e4m3fn", 12: "float8_e5m2"}  # of the types that an interface has no code for


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(Structure):
    _fields_ = (("version", c_uint32 * 2), ("manager", c_void_p * 2), ("flags", c_uint64), ("tensor", _Tensor))


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_open = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Exported:
    """The capsule is never consumed, so its producer frees it when this object dies."""

    def __init__(self, array: Any) -> None:
        # The producer makes the array ready on this stream, and the launch is then ordered with that.
        stream = _LEGACY_STREAM if array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES else None
        try:
            self._capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # the standard's way to meet a producer from before version 1
            self._capsule = array.__dlpack__(stream=stream)
        name = _name_of(self._capsule)
        address = _open(self._capsule, name)
        versioned = _Versioned.from_address(address) if name == b"dltensor_versioned" else None
        tensor = versioned.tensor if versioned else _Tensor.from_address(address)
        itemsize = tensor.bits * tensor.lanes // 8
        self.dtype = _NAMES.get(tensor.code)
        self.__cuda_array_interface__ = {
            "data": ((tensor.data or 0) + tensor.byte_offset, bool(versioned and versioned.flags & _READ_ONLY)),
            "shape": tensor.shape[: tensor.ndim],
            "strides": [itemsize * each for each in tensor.strides[: tensor.ndim]] if tensor.strides else None,
            "typestr": f"<{_TYPE_CODES.get(tensor.code, 'V') if tensor.lanes == 1 else 'V'}{itemsize}",
            "stream": stream,
        }
