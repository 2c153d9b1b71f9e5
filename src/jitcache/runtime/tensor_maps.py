"""The bytes of a `CUtensorMap` that cuda.bindings or cuda.core has made. Neither offers them as a buffer."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

SIZE = 128


def address_getter(kind: type) -> Callable[[Any], int] | None:
    """For a type of tensor map, a function that gives the host address of one's bytes."""
    if not kind.__module__.startswith("cuda."):
        return None
    if kind.__name__ in ("CUtensorMap", "CUtensorMap_st"):
        return kind.getPtr  # type: ignore[attr-defined, no-any-return]
    return _address_in_cuda_core if kind.__name__ == "TensorMapDescriptor" else None


def read(value: object) -> bytes | None:
    getter = address_getter(type(value))
    return ctypes.string_at(getter(value), SIZE) if getter else None


def _address_in_cuda_core(descriptor: object) -> int:
    """It has no accessor, so it is asked to lay out the arguments of a launch, as its own launcher does."""
    package = type(descriptor).__module__.rpartition(".")[0]
    holder = sys.modules[f"{package}._kernel_arg_handler"].ParamHolder([descriptor])
    return int(ctypes.c_void_p.from_address(holder.ptr).value or 0)
