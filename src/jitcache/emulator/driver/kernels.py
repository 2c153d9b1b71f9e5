"""The driver's functions for modules, and for their kernels and variables."""

import ctypes
import struct

from jitcache import driver_api
from jitcache.compiler import cubin, elf, gpus
from jitcache.compiler.target import Target
from jitcache.driver_api import Error, FunctionAttribute
from jitcache.emulator import ptx
from jitcache.emulator.driver.state import DriverState, Out, require
from jitcache.emulator.faults import Fault, UnsupportedError
from jitcache.emulator.module import Kernel, Module


class KernelCalls(DriverState):
    def cuModuleLoadData(self, module: Out, image: int) -> None:
        sm, version = self._sm(self._device()), self.machine.driver_version
        if version < driver_api.FIRST_TO_LOAD_DURING_CAPTURE:
            self._forbid_during_capture()
        if ctypes.string_at(image, 4) == elf.MAGIC[:4]:
            binary = read_elf(image)
            require(cubin.target_of(binary).runs_on(sm), Error.NO_BINARY_FOR_GPU)
            if binary not in self.machine.ptx_by_cubin:
                raise UnsupportedError("a cubin without the PTX that it was built from")
            code = ptx.parse(self.machine.ptx_by_cubin[binary])
            require(code.version < (9, 0) or version >= (13, 0), Error.INVALID_IMAGE)
            loaded = Module(code, binary)
        else:
            code = ptx.parse(ctypes.string_at(image).decode(errors="replace"))
            require(code.version <= driver_api.newest_ptx(version), Error.UNSUPPORTED_PTX_VERSION)
            require(Target.parse(code.target).ptx_runs_on(sm), Error.NO_BINARY_FOR_GPU)
            loaded = Module(code, None)
        module[0] = self._new(loaded)

    def cuModuleGetFunction(self, function: Out, handle: int, symbol: bytes) -> None:
        module, name = self._get(handle, Module), symbol.decode()
        info = cubin.kernel_info(module.cubin, name) if module.cubin else module.info_from_ptx(name)
        if info is None:
            raise Fault(Error.NOT_FOUND, "")
        function[0] = self._new(Kernel(name, module, info, self._context(), self._sm(self._device())))

    def cuModuleGetGlobal_v2(self, address: Out, size: Out, handle: int, symbol: bytes) -> None:
        extents = self._get(handle, Module).extents
        extent = next((extents[each] for each in extents if each.name == symbol.decode()), None)
        if extent is None:
            raise Fault(Error.NOT_FOUND, "")
        self.machine.placements.add(extent, self._device())  # with its address known, anyone may reach it
        if not extent.writable:
            self._constants.add(extent.start)
        if address:
            address[0] = extent.start
        if size:
            size[0] = extent.end - extent.start

    def cuFuncGetAttribute(self, value: Out, attribute: int, function: int) -> None:
        kernel = self._get(function, Kernel)
        width, height, depth = kernel.code.required_cluster or (0, 0, 0)
        value[0] = {
            FunctionAttribute.MAX_THREADS_PER_BLOCK: kernel.max_threads,
            FunctionAttribute.SHARED_SIZE_BYTES: kernel.info.shared_bytes,
            FunctionAttribute.NUM_REGS: kernel.info.registers,
            FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES: kernel.max_dynamic_bytes,
            FunctionAttribute.LOCAL_SIZE_BYTES: kernel.info.local_bytes,
            FunctionAttribute.CLUSTER_SIZE_MUST_BE_SET: kernel.code.needs_cluster,
            FunctionAttribute.REQUIRED_CLUSTER_WIDTH: width,
            FunctionAttribute.REQUIRED_CLUSTER_HEIGHT: height,
            FunctionAttribute.REQUIRED_CLUSTER_DEPTH: depth,
            FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED: kernel.allows_large_clusters,
        }[FunctionAttribute(attribute)]

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        kernel = self._get(function, Kernel)
        if attribute == FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
            kernel.allows_large_clusters = bool(value)
            return
        require(attribute == FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, Error.INVALID_VALUE)
        require(0 <= value <= gpus.shared_memory_limit(kernel.sm) - kernel.info.shared_bytes, Error.INVALID_VALUE)
        kernel.opted_in_bytes = value

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, blocks: Out, function: int, threads: int, shared: int
    ) -> None:
        kernel = self._get(function, Kernel)
        require(threads > 0, Error.INVALID_VALUE)
        blocks[0] = kernel.occupancy(threads, shared)


def read_elf(address: int) -> bytes:
    """The driver gets no size: a cubin ends with its section headers or its program headers."""
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack(
        "<32xQQ6xHHHH2x", ctypes.string_at(address, 64)
    )
    return ctypes.string_at(
        address, max(programs + program_size * program_count, sections + section_size * section_count)
    )
