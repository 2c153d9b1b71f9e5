"""The rig's driver: the emulator's, with what torch, CuPy and Triton need beyond jitcache."""

import ctypes
import os
import time
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from jitcache.cache import location
from jitcache.driver_api import DeviceAttribute, Error, EventFlag, FunctionAttribute, PointerAttribute
from jitcache.emulator.driver import EmulatedDriver, streams
from jitcache.emulator.driver.kernels import read_elf
from jitcache.emulator.driver.state import require
from jitcache.emulator.faults import Fault
from jitcache.emulator.machine import Machine
from jitcache.runtime.platform import Platform
from rig import gpus
from rig.exports import OutHandle, OutInt, OutSize

_STREAM_CAPTURE_ISOLATION = 905
_DEVICE_POINTER = 3  # CU_POINTER_ATTRIBUTE_*
_OTHER_DEVICE_ATTRIBUTES = {1: 1024, 8: 48 << 10, 10: 32, 12: 65536}  # threads, shared, warp, registers


@dataclass
class Event(streams.Event):
    time: float = 0.0  # for the runtime's timers, since the emulator's clock does not see torch's kernels


class Driver(EmulatedDriver):
    def __init__(self) -> None:
        super().__init__(Machine(gpus.sms()))
        self.machine.strict = True
        self.machine.driver_version = gpus.driver_version()
        self._initialised = True
        # The emulator runs PTX, and a real driver is given only the cubin. Nothing else in jitcache is patched.
        Platform.on_load = lambda _, artifact: self.machine.ptx_by_cubin.update({artifact.cubin: artifact.ptx})

    def enqueue(self, stream: int | None, work: Callable[[], object]) -> None:
        """Do it now, or at each replay if the stream is capturing."""
        if capture := self._stream(stream).capture:
            capture.launches.append(work)
        else:
            work()

    def ignore(self) -> None:
        pass

    cuModuleUnload = cuFuncSetCacheConfig = cuCtxSetLimit = cuLogsRegisterCallback = ignore

    def cuGetExportTable(self) -> None:
        """A real runtime that is linked statically, as into CuPy's CUB, starts here. It has to do without."""
        raise Fault(Error.NOT_SUPPORTED, "")

    def cuGetProcAddress_v2(
        self, name: c_char_p, function: OutHandle, version: c_int, flags: c_uint64, status: OutInt
    ) -> None:
        library, name = ctypes.CDLL("libcuda.so.1"), name.decode()
        symbol = f"{name}_v2" if hasattr(self, f"{name}_v2") else name
        function[0] = ctypes.cast(getattr(library, symbol, None), c_void_p)
        if status:
            status[0] = 0

    # Devices and contexts

    def cuDeviceGetName(self, name, size, device) -> None:
        ctypes.memmove(name, gpus.NAME.encode(), len(gpus.NAME) + 1)

    def cuDeviceGetAttribute(self, value, attribute, device) -> None:
        if attribute in list(DeviceAttribute):
            super().cuDeviceGetAttribute(value, attribute, device)
        else:
            value[0] = _OTHER_DEVICE_ATTRIBUTES.get(attribute, 0)

    def cuDevicePrimaryCtxGetState(self, device: c_int, flags: OutInt, active: OutInt) -> None:
        flags[0], active[0] = 0, 1

    def cuCtxSetCurrent(self, context: c_void_p) -> None:
        self.machine.thread.contexts[-1:] = [context] if context else []

    def cuCtxGetLimit(self, value: OutSize, limit: c_int) -> None:
        value[0] = 1 << 30

    def cuPointerGetAttribute(self, data, attribute, address) -> None:
        if attribute == _DEVICE_POINTER:
            super().cuPointerGetAttribute(data, PointerAttribute.DEVICE_ORDINAL, address)
            c_uint64.from_address(data).value = address
        else:
            super().cuPointerGetAttribute(data, attribute, address)

    # Kernels

    def cuModuleLoadData(self, module, image) -> None:
        if ctypes.string_at(image, 4) == b"\x7fELF" and (cubin := read_elf(image)) not in self.machine.ptx_by_cubin:
            self.machine.ptx_by_cubin[cubin] = _ptx_from_triton(cubin)
        super().cuModuleLoadData(module, image)

    def cuModuleLoad(self, module: OutHandle, path: c_char_p) -> None:
        image = ctypes.create_string_buffer(Path(os.fsdecode(path)).read_bytes())
        self.cuModuleLoadData(module, ctypes.addressof(image))

    def cuFuncGetAttribute(self, value, attribute, function) -> None:
        value[0] = 0
        if attribute in list(FunctionAttribute):
            super().cuFuncGetAttribute(value, attribute, function)

    # Events. All work is done before its call returns, so they matter only to captures and to timing.

    def cuEventCreate(self, event, flags) -> None:
        context = (self.machine.thread.contexts or self._primary[:1])[-1]  # the runtime may not have bound one yet
        event[0] = self._new(Event(context, timed=not flags & EventFlag.DISABLE_TIMING))

    def cuEventRecord(self, handle, stream) -> None:
        super().cuEventRecord(handle, stream)
        self._get(handle, Event).time = time.perf_counter()

    def cuStreamWaitEvent(self, handle, event, flags) -> None:
        stream, capture = self._stream(handle), self._get(event, Event).capture
        require(stream.capture in (None, capture) and (not capture or (handle or 0) > 2), _STREAM_CAPTURE_ISOLATION)
        stream.capture = capture

    def cuEventDestroy_v2(self, event) -> None:
        del self._objects[event]

    def cuStreamEndCapture(self, handle, graph) -> None:
        """The streams that joined the capture leave it too."""
        capture = self._stream(handle).capture
        for other, stream in list(self._objects.items()):
            if other != handle and getattr(stream, "capture", None) is capture:
                stream.capture = None
        super().cuStreamEndCapture(handle, graph)


def _ptx_from_triton(cubin: bytes) -> str:
    """Triton keeps the two side by side, in its own cache or where jitcache's cache manager unpacks them."""
    folder = location.private_temporary("jitcache-triton") if os.getenv("TRITON_CACHE_MANAGER") else None
    for path in Path(folder or os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin"):
        if path.read_bytes().startswith(cubin):
            return path.with_suffix(".ptx").read_text()
    raise Fault(Error.NOT_SUPPORTED, "a cubin was loaded that neither jitcache nor Triton had compiled")
