"""For an install without the C extension: repeat the commonest kind of launch without describing its tensors.

As C does, it declines whatever it does not fully recognise, and the Python launcher then words the error.
"""

import struct
import sys
from collections.abc import Sequence
from typing import Any

from jitcache.driver_api import MAX_GRID
from jitcache.errors import JitCacheError
from jitcache.runtime import arguments
from jitcache.runtime.arrays import Array
from jitcache.runtime.config import LaunchConfig
from jitcache.runtime.function import Function

_SCALAR_TYPES = {"integer": (int, bool), "float32": (float, int, bool), "float64": (float, int, bool)}


class Shortcut:
    """One kernel on one device, with contiguous torch tensors and Python's own numbers, on the current stream."""

    def __init__(self, function: Function, tensor_types: set[type]) -> None:
        self._function = function
        self._generation = function.device.host.generation
        self._torch = torch = sys.modules["torch"]
        self._tensor_types = tensor_types
        platform = function.device.host.platform
        self._place = platform.place
        self._torch_device = -1 if platform.uses_host_memory else function.device.ordinal
        self._binds_plain_launches = function.mode_rules.bind_plain_launches
        self._pointers, self._scalars = [], []
        for position, parameter in enumerate(function.signature):
            if parameter.pointer:
                accepted = arguments.accepted_dtypes(parameter)
                dtypes = accepted and {getattr(torch, name) for name in accepted}
                suspect = {getattr(torch, name) for name in function.packer.suspect_dtypes.get(position, ())}
                self._pointers.append((position, dtypes, suspect, parameter.alignment))
            else:  # the buffer's layout checks ranges, but for a bool's
                types = (bool,) if parameter.kind == "bool" else _SCALAR_TYPES.get(arguments.kind_of(parameter), ())
                self._scalars.append((position, types))

    @classmethod
    def of(cls, function: Function, arrays: Sequence[Array]) -> "Shortcut | None":
        """Make a shortcut from a launch that has just passed every check, if one would serve it."""
        if not arrays or any(array.library != "torch" for array in arrays) or function.device.host.settings.sync:
            return None
        return cls(function, {sys.modules["torch"].Tensor, *(type(array.owner) for array in arrays)})

    def launch(self, configuration: Any, given: Sequence[Any]) -> bool:
        """Launch if everything is recognised and right, and return whether it was."""
        function, device = self._function, self._function.device
        if device.host.generation != self._generation:
            return False
        try:
            config, fields = self._checked(configuration), self._convert(given)
            if config is None or fields is None or self._binds_plain_launches:
                return False
            stream = self._stream(given)
        except (JitCacheError, RuntimeError, TypeError):
            return False
        with device.entered() as context:
            if stream is None or context is not function.context:
                return False
            try:
                function.enqueue(config, stream, fields)
            except (struct.error, OverflowError):  # a number does not fit
                return False
        return True

    def _checked(self, configuration: Any) -> LaunchConfig | None:
        if type(configuration) is tuple and len(configuration) == 2:
            grid, block = configuration
            if type(grid) is type(block) is int and 0 < grid <= MAX_GRID[0] and 0 < block <= self._function.max_threads:
                return tuple.__new__(LaunchConfig, ((grid, 1, 1), (block, 1, 1), None, 0, None))
        config = LaunchConfig.from_brackets(configuration)
        if config.stream is not None or config.modes or 0 in config.grid:
            return None
        self._function.check(config)
        return config

    def _convert(self, given: Sequence[Any]) -> list[object] | None:
        if len(given) != len(self._function.signature):
            return None
        for position, types in self._scalars:
            if type(given[position]) not in types:
                return None
        fields, has_tensor = list(given), False
        ordinal = self._torch_device
        for position, dtypes, suspect, alignment in self._pointers:
            tensor = given[position]
            if tensor is None:
                fields[position] = 0
                continue
            if type(tensor) not in self._tensor_types or tensor.get_device() != ordinal or not tensor.is_contiguous():
                return None
            dtype, address = tensor.dtype, tensor.data_ptr()
            if (dtype not in dtypes if dtypes else dtype.is_complex or dtype in suspect) or not address:
                return None
            end = tensor.storage_offset() * dtype.itemsize + tensor.nbytes
            if address % alignment or tensor.is_neg() or tensor.is_nested or end > tensor.untyped_storage().nbytes():
                return None
            fields[position], has_tensor = address, True
        return fields if has_tensor else None

    def _stream(self, given: Sequence[object]) -> int | None:
        if not self._place:
            return int(self._torch._C._cuda_getCurrentRawStream(self._torch_device))
        found = self._place(self._function, given)
        return found[1] if found and found[0] == self._function.device.ordinal else None
