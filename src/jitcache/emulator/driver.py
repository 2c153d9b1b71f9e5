"""The emulated driver: the functions of `driver_api`, with the real one's rules and error codes."""

import ctypes
import itertools
import math
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jitcache import driver_api
from jitcache.compiler import cubin, elf, gpus
from jitcache.compiler.target import Target
from jitcache.driver_api import DeviceAttribute, Error, FunctionAttribute, PointerAttribute
from jitcache.emulator import host, ptx
from jitcache.emulator.faults import Fault, UnsupportedError
from jitcache.emulator.geometry import Geometry
from jitcache.emulator.machine import Machine
from jitcache.emulator.module import Kernel, Module
from jitcache.emulator.profile import Profile
from jitcache.tracing import outside_graphs

Out = Any  # a ctypes pointer, to write a result through
T = TypeVar("T")


@dataclass
class _Context:
    device: int


@dataclass
class _Graph:
    launches: list[Callable[[], None]] = field(default_factory=list)
    arrays: list[object] = field(default_factory=list)  # kept alive, as a framework's graph pool would
    spoiled: bool = False


@dataclass
class _Stream:
    context: int
    capture: _Graph | None = None


def _require(condition: object, code: Error) -> None:
    if not condition:
        raise Fault(code, "")


class EmulatedDriver:
    """Work is done before each call returns, so a fault is reported by its own launch, and is not sticky."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(0x1000, 0x10)
        self._primary = [self._new(_Context(device)) for device in range(len(machine.sms))]
        self._initialised = False
        self._running = threading.Lock()
        self._text = b""  # keeps the last string that was handed out alive

    def function(self, name: str) -> Any:
        """A real C function pointer, so that callers cannot tell it from libcuda's."""
        method, thread = getattr(self, name), self.machine.thread

        @outside_graphs  # the C launcher comes straight here from compiled code
        def call(*arguments: object) -> int:
            try:
                _require(
                    self._initialised or name.startswith(("cuInit", "cuDriver", "cuGetE")),
                    Error.NOT_INITIALIZED,
                )
                method(*arguments)
            except Fault as fault:
                thread.fault = str(fault) or None
                return fault.code
            except BaseException as error:  # such as Ctrl-C, which cannot pass through C
                thread.interruption = error
                return Error.LAUNCH_FAILED
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *driver_api.PROTOTYPES[name])(call)

    def _new(self, thing: object) -> int:
        self._objects[handle := next(self._handles)] = thing
        return handle

    def _get(self, handle: int | None, kind: type[T]) -> T:
        found = self._objects.get(handle or 0)
        if not isinstance(found, kind):
            raise Fault(Error.INVALID_CONTEXT if kind is _Context else Error.INVALID_HANDLE, "")
        return found

    def _context(self) -> int:
        _require(self.machine.thread.contexts, Error.INVALID_CONTEXT)
        return self.machine.thread.contexts[-1]

    def _device(self) -> int:
        return self._get(self._context(), _Context).device

    def _sm(self, device: int) -> int:
        _require(0 <= device < len(self.machine.sms), Error.INVALID_DEVICE)
        return self.machine.sms[device]

    def _stream(self, handle: int | None) -> _Stream:
        """Handles 0, 1 and 2 are the default streams."""
        return _Stream(self._context()) if (handle or 0) <= 2 else self._get(handle, _Stream)

    def _forbid_during_capture(self, streams: list[object] | None = None) -> None:
        for stream in list(self._objects.values()) if streams is None else streams:
            if isinstance(stream, _Stream) and stream.capture:
                stream.capture.spoiled = True
                raise Fault(Error.STREAM_CAPTURE_UNSUPPORTED, "")

    # The driver and its devices

    def cuInit(self, flags: int) -> None:
        self._initialised = True

    def cuDriverGetVersion(self, version: Out) -> None:
        major, minor = self.machine.driver_version
        version[0] = 1000 * major + 10 * minor

    def cuGetErrorName(self, code: int, name: Out) -> None:
        name[0] = self._text = f"CUDA_ERROR_{Error(code).name}".encode()

    def cuGetErrorString(self, code: int, text: Out) -> None:
        text[0] = self._text = Error(code).name.lower().replace("_", " ").encode()

    def cuDeviceGetCount(self, count: Out) -> None:
        count[0] = len(self.machine.sms)

    def cuDeviceGet(self, device: Out, ordinal: int) -> None:
        self._sm(ordinal)
        device[0] = ordinal

    def cuDeviceGetName(self, name: Out, size: int, device: int) -> None:
        text = b"emulated GPU"[: size - 1] + b"\0"
        ctypes.memmove(name, text, len(text))

    def cuDeviceGetAttribute(self, value: Out, attribute: int, device: int) -> None:
        sm = self._sm(device)
        value[0] = {
            DeviceAttribute.COMPUTE_CAPABILITY_MAJOR: sm // 10,
            DeviceAttribute.COMPUTE_CAPABILITY_MINOR: sm % 10,
            DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: gpus.shared_memory_limit(sm),
        }[DeviceAttribute(attribute)]

    # Contexts

    def cuDevicePrimaryCtxRetain(self, context: Out, device: int) -> None:
        self._sm(device)
        context[0] = self._primary[device]

    def cuCtxGetCurrent(self, context: Out) -> None:
        context[0] = self._context() if self.machine.thread.contexts else None

    def cuCtxGetDevice(self, device: Out) -> None:
        device[0] = self._device()

    def cuCtxGetId(self, context: int, identity: Out) -> None:
        self._get(context, _Context)
        identity[0] = context

    def cuCtxPushCurrent_v2(self, context: int) -> None:
        self._get(context, _Context)
        self.machine.thread.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context: Out) -> None:
        popped = self._context()
        self.machine.thread.contexts.pop()
        if context:
            context[0] = popped

    def cuCtxSynchronize(self) -> None:
        self._context()
        self._forbid_during_capture()

    # Modules and kernels

    def cuModuleLoadData(self, module: Out, image: int) -> None:
        sm, version = self._sm(self._device()), self.machine.driver_version
        if version < driver_api.FIRST_TO_LOAD_DURING_CAPTURE:
            self._forbid_during_capture()
        if ctypes.string_at(image, 4) == elf.MAGIC[:4]:
            binary = _read_elf(image)
            _require(cubin.target_of(binary).runs_on(sm), Error.NO_BINARY_FOR_GPU)
            if binary not in self.machine.ptx_by_cubin:
                raise UnsupportedError("a cubin without the PTX that it was built from")
            code = ptx.parse(self.machine.ptx_by_cubin[binary])
            _require(code.version < (9, 0) or version >= (13, 0), Error.INVALID_IMAGE)
            loaded = Module(code, binary)
        else:
            code = ptx.parse(ctypes.string_at(image).decode(errors="replace"))
            _require(code.version <= driver_api.newest_ptx(version), Error.UNSUPPORTED_PTX_VERSION)
            _require(Target.parse(code.target).ptx_runs_on(sm), Error.NO_BINARY_FOR_GPU)
            loaded = Module(code, None)
        module[0] = self._new(loaded)

    def cuModuleGetFunction(self, function: Out, handle: int, symbol: bytes) -> None:
        module, name = self._get(handle, Module), symbol.decode()
        info = cubin.kernel_info(module.cubin, name) if module.cubin else module.info_from_ptx(name)
        if info is None:
            raise Fault(Error.NOT_FOUND, "")
        function[0] = self._new(Kernel(name, module, info, self._context()))

    def cuFuncGetAttribute(self, value: Out, attribute: int, function: int) -> None:
        kernel = self._get(function, Kernel)
        value[0] = {
            FunctionAttribute.MAX_THREADS_PER_BLOCK: kernel.max_threads,
            FunctionAttribute.SHARED_SIZE_BYTES: kernel.info.shared_bytes,
            FunctionAttribute.NUM_REGS: kernel.info.registers,
            FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES: kernel.max_dynamic_bytes,
        }[FunctionAttribute(attribute)]

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        kernel = self._get(function, Kernel)
        limit = gpus.shared_memory_limit(self._sm(self._get(kernel.context, _Context).device))
        _require(attribute == FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, Error.INVALID_VALUE)
        _require(0 <= value <= limit - kernel.info.shared_bytes, Error.INVALID_VALUE)
        kernel.opted_in_bytes = value

    def cuLaunchKernelEx(self, pointer: Any, function: int, parameters: Any, extra: Any) -> None:
        config = pointer[0]
        if config.numAttrs:
            raise UnsupportedError("launch attributes")
        sizes = [getattr(config, f"{what}Dim{axis}") for what in ("grid", "block") for axis in "XYZ"]
        self.cuLaunchKernel(function, *sizes, config.sharedMemBytes, config.hStream, parameters, extra)

    def cuLaunchKernel(self, function: int, *configuration: Any) -> None:
        *sizes, shared_bytes, handle, parameters, _ = configuration
        extents = self.machine.thread.extents
        kernel, stream, device = self._get(function, Kernel), self._stream(handle), self._device()
        geometry = Geometry(tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes)
        _require(kernel.context == self._context() == stream.context, Error.INVALID_HANDLE)
        _check_geometry(kernel, geometry)
        arguments = [ctypes.string_at(parameters[i], size) for i, (_, size) in enumerate(kernel.info.parameters)]

        def run() -> None:
            profile, profiles = None, self.machine.profiles
            if profiles is not None:
                profile = Profile(kernel.name, self._sm(device), handle or 0, geometry.grid, geometry.block)
                profiles.append(profile)
            with self._running:
                kernel.run(
                    geometry,
                    arguments,
                    [*(extent for extent, _ in extents), *self.machine.placements.on(device)],
                    self.machine.seed,
                    profile,
                )

        if stream.capture:
            _require(not stream.capture.spoiled, Error.STREAM_CAPTURE_INVALIDATED)
            stream.capture.launches.append(run)
            stream.capture.arrays += self.machine.thread.registered_arrays()
        else:
            run()

    # Memory

    def cuPointerGetAttribute(self, data: int, attribute: int, address: int) -> None:
        device = self.machine.device_of(address) if host.is_readable(address) else None
        _require(attribute == PointerAttribute.DEVICE_ORDINAL and device is not None, Error.INVALID_VALUE)
        ctypes.c_int.from_address(data).value = device or 0

    def cuMemAlloc_v2(self, address: Out, size: int) -> None:
        _require(size, Error.INVALID_VALUE)
        self._forbid_during_capture()
        extent = host.allocate(size, "an allocation")
        self.machine.placements.add(extent, self._device())
        address[0] = extent.start

    def cuMemFree_v2(self, address: int) -> None:
        _require(self.machine.placements.remove(address), Error.INVALID_VALUE)

    def cuMemcpyHtoD_v2(self, destination: int, source: int, size: int) -> None:
        self._check_copy(destination, size)
        ctypes.memmove(destination, source, size)

    def cuMemcpyDtoH_v2(self, destination: int, source: int, size: int) -> None:
        self._check_copy(source, size)
        ctypes.memmove(destination, source, size)

    def _check_copy(self, address: int, size: int) -> None:
        extents = self.machine.placements.on(self._device())
        _require(any(each.start <= address <= each.end - size for each in extents), Error.INVALID_VALUE)

    # Streams, events and graphs

    def cuStreamCreate(self, stream: Out, flags: int) -> None:
        stream[0] = self._new(_Stream(self._context()))

    def cuStreamSynchronize(self, stream: int) -> None:
        self._forbid_during_capture([self._stream(stream)])

    def cuEventCreate(self, event: Out, flags: int) -> None:
        event[0] = self._new(threading.Event())

    def cuEventRecord(self, event: int, stream: int) -> None:
        self._stream(stream)
        self._get(event, threading.Event).set()

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        self._stream(stream)
        self._get(event, threading.Event)

    def cuEventDestroy_v2(self, event: int) -> None:
        self._get(event, threading.Event)
        del self._objects[event]

    def cuStreamIsCapturing(self, stream: int, status: Out) -> None:
        capture = self._stream(stream).capture
        status[0] = 0 if not capture else 2 if capture.spoiled else 1

    def cuStreamBeginCapture_v2(self, handle: int | None, mode: int) -> None:
        _require((handle or 0) > 2, Error.STREAM_CAPTURE_UNSUPPORTED)
        stream = self._stream(handle)
        _require(not stream.capture, Error.ILLEGAL_STATE)
        stream.capture = _Graph()

    def cuStreamEndCapture(self, handle: int, graph: Out) -> None:
        stream = self._stream(handle)
        capture, stream.capture = stream.capture, None
        _require(capture, Error.ILLEGAL_STATE)
        _require(capture and not capture.spoiled, Error.STREAM_CAPTURE_INVALIDATED)
        graph[0] = self._new(capture)

    def cuGraphInstantiateWithFlags(self, executable: Out, graph: int, flags: int) -> None:
        executable[0] = self._new(self._get(graph, _Graph))

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        for launch in self._get(executable, _Graph).launches:
            launch()


def _check_geometry(kernel: Kernel, geometry: Geometry) -> None:
    limits = zip((*geometry.grid, *geometry.block), (*driver_api.MAX_GRID, *driver_api.MAX_BLOCK), strict=True)
    _require(all(1 <= size <= limit for size, limit in limits), Error.INVALID_VALUE)
    _require(math.prod(geometry.block) <= (kernel.info.max_threads or driver_api.MAX_THREADS), Error.INVALID_VALUE)
    _require(kernel.module.code.kernels[kernel.name].required_block in (None, geometry.block), Error.INVALID_VALUE)
    _require(geometry.shared_bytes <= kernel.max_dynamic_bytes, Error.INVALID_VALUE)
    _require(geometry.threads <= kernel.max_threads, Error.LAUNCH_OUT_OF_RESOURCES)


def _read_elf(address: int) -> bytes:
    """The driver gets no size: a cubin ends with its section headers or its program headers."""
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack(
        "<32xQQ6xHHHH2x", ctypes.string_at(address, 64)
    )
    return ctypes.string_at(
        address, max(programs + program_size * program_count, sections + section_size * section_count)
    )
