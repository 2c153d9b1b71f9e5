"""Register with the C launcher, in src/fastpath/, what the Python launcher has checked once."""

import contextlib
import ctypes
import functools
import itertools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jitcache import dtypes, tracing
from jitcache.compiler.layout import Layout, element_dtype
from jitcache.compiler.signature import Parameter
from jitcache.runtime import arguments, arrays, streams
from jitcache.runtime.arrays import Array, Pointer
from jitcache.runtime.config import Launch, LaunchConfig
from jitcache.runtime.function import Function, GridLimits
from jitcache.runtime.packer import first_overlap

if TYPE_CHECKING:
    from jitcache.runtime.devices import Host

try:
    from jitcache import _fastpath

    available = getattr(_fastpath, "VERSION", None) == 2  # an editable install can hold a build from before a pull
except ImportError:  # it was installed without a C compiler
    available = False

# These four follow `Driver`, `Kind`, `Form` and `ValueType` in fastpath.h.
_DRIVER_FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuPointerGetAttribute",
    "cuLaunchKernelEx",
)
_KINDS = ("pointer", "integer", "float16", "bfloat16", "float32", "float64", "bytes")
_FORMS = ("leaf", "struct", "array", "vector", "dim3", "wrapper", "accessor", "complex64", "complex128")
_NUMPY_SCALARS = {"i": 4, "u": 4, "f": 8, "b": 16}
_STRUCT = 32


# The structs of these names in fastpath.h.
_LOADED, _PARAMETER, _APPROVAL = struct.Struct("PPiiii64s"), struct.Struct("iiiiQqqPiiii"), struct.Struct("PqIIII")


class PlanCache:
    """An operator's plans, each under the fingerprint of the arguments that it was made for."""

    def __init__(self, written: Sequence[int]) -> None:
        """`written` holds the positions of the arguments that the operator writes."""
        self._plans = _fastpath.Plans(sum(1 << position for position in written)) if available else None
        # These launch a known plan, and say whether there was one. plans.c describes them.
        self.replay = self._plans.replay if self._plans else lambda *given: False
        self.replay_into_new = self._plans.replay_into_new if self._plans else lambda *given: (False, None)

    def add_and_replay(
        self,
        launches: Sequence[Launch],
        functions: Sequence[Function],
        allocate: Callable[[object], tuple[object, ...]] | None,
        given: Sequence[object],
        values: Sequence[Any],
    ) -> bool:
        """File a plan under the `given` arguments, and return whether C has launched it.

        `values` describe those arguments, and then this call's workspaces. For a later call, C gets new ones by
        passing the first argument to `allocate`.
        """
        if not (self._plans and available and _register_types(values) and all(map(_can_launch, functions))):
            return False
        plan = tuple(map(_encoded, launches, functions)), allocate
        return self._plans.add_and_replay(plan, tuple([each.owner for each in values[len(given) :]]), *given)


def register_kernel(kernel: Any, function: Function, values: Sequence[object]) -> None:
    if _register_types(values) and _can_launch(function):
        is_bound = function.mode_rules.bind_plain_launches
        kernel.register_function(function.device.ordinal, _record(function), function, is_bound)


def approve(function: Function, given_modes: tuple[object, ...], config: LaunchConfig, limits: GridLimits) -> None:
    """Let C repeat a launch with these modes, block size and shared memory, on any grid within the limits."""
    packed = config.for_driver(0)
    record = _APPROVAL.pack(packed.attrs or 0, limits.max_blocks, packed.numAttrs, *limits.multiple)
    with contextlib.suppress(TypeError):  # a cluster that is given as a list cannot be looked up
        function.approved[given_modes, math.prod(config.block), config.shared_bytes] = record


def end_session() -> None:
    if available:
        _fastpath.end_session()


def _can_launch(function: Function) -> bool:
    """Whether C can launch this function. If so, C's session is started, unless it is running."""
    host = function.device.host
    if host.settings.sync or function.context is not function.device.primary:
        return False
    if len(function.signature) > _fastpath.MAX_ARGUMENTS or function.packer.size > _fastpath.MAX_BYTES:
        return False
    if not _fastpath.has_session():
        _start_session(host)
    return True


def _start_session(host: "Host") -> None:
    functions = [host.driver.functions[name] for name in _DRIVER_FUNCTIONS]
    addresses = tuple(ctypes.cast(each, ctypes.c_void_p).value for each in functions)
    platform = host.platform
    callbacks = platform.place, platform.default_stream, streams.handle_of
    _fastpath.start_session(addresses, len(host.devices), functions, *callbacks, Pointer, LaunchConfig)


def _register_types(values: Sequence[object]) -> bool:
    """Register the types of described values with C, and return whether it can read all the arrays."""
    if numpy := sys.modules.get("numpy"):
        _register_numpy_scalars(numpy)
    if (torch := sys.modules.get("torch")) and not _register_tracers(torch):
        return False
    for value in arrays.leaves(values):
        if type(value) in arrays.PLAIN_TYPES:
            continue
        target = value.target if type(value) is Pointer else value
        if type(target) is Array:
            if not target.library.register(_fastpath, target):
                return False
        elif address_of := arguments.tensor_map_locator(type(value)):
            _fastpath.register_tensor_map(type(value), address_of)
        elif isinstance(value, (ctypes.Structure, ctypes.Union)):
            _fastpath.register_value(type(value), _STRUCT)
    return True


@functools.cache
def _register_numpy_scalars(numpy: Any) -> None:
    for kind in numpy.sctypeDict.values():
        if value_type := _NUMPY_SCALARS.get(numpy.dtype(kind).kind):
            _fastpath.register_value(kind, value_type)


@functools.cache
def _register_tracers(torch: Any) -> bool:
    functions = (torch._C._is_tracing, torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack)
    with contextlib.suppress(ValueError):
        _fastpath.register_tracers(functions, tracing.active_tracer)
        return True
    return False


def _dtype_bit(name: str) -> int:
    """`dtype_bit` in fastpath.h."""
    size = dtypes.itemsize(name) // (2 if name in dtypes.COMPLEX.values() else 1)
    return 1 << 4 * (arrays.dlpack_type(name) >> 8) + size.bit_length() - 1


def _record(function: Function) -> bytes:
    """A `Loaded`."""
    return _record_and_names(function, function.packer.structs is not None)[0]


@functools.cache  # a function is never unloaded, and C does not own the names
def _record_and_names(function: Function, has_layouts: bool) -> tuple[bytes, list[str]]:
    """The parameters come first, and then the fields of each struct."""
    limits = (function.max_threads, function.max_shared_bytes, len(function.signature))
    written = sum({1 << offset // 8 for offset in function.packer.written_offsets()}).to_bytes(64, "little")
    records = [_LOADED.pack(function.handle, function.context.handle, function.device.handle, *limits, written)]
    layouts, names = function.packer.layouts(), []
    for index, layout in enumerate(layouts):
        names.append(sys.intern(layout.name))
        # A layout gives an empty struct no size, but as an argument it has a byte.
        parameter = function.signature[index] if index < len(function.signature) else layout.parameter
        records.append(_parameter_record(parameter, layout, names[-1], len(layouts) - index))
        layouts += layout.fields
    return b"".join(records), names


def _parameter_record(parameter: Parameter, layout: Layout, name: str, to_fields: int) -> bytes:
    form = layout.form
    kind, dtype_bits, least, most = arguments.kind_of(parameter), 2**64 - 1, 0, 0
    if kind == "pointer" and (accepted := arguments.accepted_dtypes(parameter)):
        dtype_bits = sum(map(_dtype_bit, accepted))
    elif kind == "integer":
        fitting = arguments.integer_range(parameter)
        least, most = fitting[0], min(fitting[-1], 2**63 - 1)
    if first_overlap(layout.fields) or any(each.width for each in layout.fields):
        form = "leaf"  # unions and bit-fields are left to Python
    elif form == "accessor":
        dtype_bits = _dtype_bit(element_dtype(layout.fields[0].parameter) or "")
    elif parameter.is_struct and parameter.element in _FORMS and parameter.size == dtypes.itemsize(parameter.element):
        form = parameter.element
    scalar = (_KINDS.index(kind), parameter.size, parameter.alignment, layout.offset, dtype_bits, least, most)
    return _PARAMETER.pack(*scalar, id(name), _FORMS.index(form), to_fields, len(layout.fields), layout.length)


def _encoded(launch: Launch, function: Function) -> tuple[object, ...]:
    """A launch as `replay_launch` in plans.c reads it."""
    fields, references = function.packer.convert_relative(launch.arguments)
    data, pairs = function.packer.layout.pack(*fields), bytes(itertools.chain(*references))
    return _record(function), function, bytes(launch.config.for_driver(0)), data, pairs
