"""The driver's functions that launch a kernel, and what they refuse."""

import ctypes
import math
from typing import Any

from jitcache import driver_api
from jitcache.driver_api import CUlaunchAttribute, Error, LaunchAttribute
from jitcache.emulator import limits
from jitcache.emulator.driver.state import DriverState, require
from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.geometry import Geometry
from jitcache.emulator.module import Kernel
from jitcache.emulator.profile import Profile


class LaunchCalls(DriverState):
    def cuLaunchKernel(self, function: int, *configuration: Any) -> None:
        *sizes, shared_bytes, handle, parameters, _ = configuration
        geometry = Geometry(tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes)
        self._launch(self._get(function, Kernel), geometry, handle, parameters)

    def cuLaunchKernelEx(self, pointer: Any, function: int, parameters: Any, extra: Any) -> None:
        config, kernel = pointer[0], self._get(function, Kernel)
        grid, block = (tuple(getattr(config, f"{what}Dim{axis}") for axis in "XYZ") for what in ("grid", "block"))
        geometry = Geometry(grid, block, config.sharedMemBytes)
        require(config.attrs or not config.numAttrs, Error.INVALID_VALUE)
        for attribute in (CUlaunchAttribute * config.numAttrs).from_address(config.attrs or 0):
            if attribute.id == LaunchAttribute.COOPERATIVE:
                geometry = geometry._replace(cooperative=bool(attribute.value[0]))
            elif attribute.id == LaunchAttribute.CLUSTER_DIMENSION:
                geometry = geometry._replace(cluster=tuple(attribute.value[:3]))
            elif attribute.id == LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION:
                # It allows an overlap with the kernel before, and the emulator never takes that up.
                require(not attribute.value[0] or kernel.sm >= limits.FIRST_PDL_SM, Error.NOT_SUPPORTED)
            else:
                raise UnsupportedError(f"the launch attribute {attribute.id}")
        self._launch(kernel, geometry, config.hStream, parameters)

    def _launch(self, kernel: Kernel, geometry: Geometry, handle: int | None, parameters: Any) -> None:
        extents, stream, device = self.machine.thread.extents, self._stream(handle), self._device()
        require(kernel.context == self._context() == stream.context, Error.INVALID_HANDLE)
        geometry = geometry._replace(cluster=geometry.cluster or kernel.code.required_cluster)
        _check_geometry(kernel, geometry)
        _check_cluster(kernel, geometry)
        if geometry.cooperative:
            _check_cooperative(kernel, geometry)
        arguments = [ctypes.string_at(parameters[i], size) for i, (_, size) in enumerate(kernel.info.parameters)]

        def run() -> None:
            profile, profiles = None, self.machine.profiles
            if profiles is not None:
                profile = Profile(kernel.name, kernel.sm, handle or 0, geometry.grid, geometry.block)
                profiles.append(profile)
            with self._running:
                reachable = [*(extent for extent, _ in extents), *self.machine.placements.on(device)]
                self._clocks[device] += kernel.run(geometry, arguments, reachable, self.machine.seed, profile)

        self._enqueue(stream, run)


def _check_geometry(kernel: Kernel, geometry: Geometry) -> None:
    bounds = zip((*geometry.grid, *geometry.block), (*driver_api.MAX_GRID, *driver_api.MAX_BLOCK), strict=True)
    require(all(1 <= size <= limit for size, limit in bounds), Error.INVALID_VALUE)
    require(math.prod(geometry.block) <= (kernel.info.max_threads or driver_api.MAX_THREADS), Error.INVALID_VALUE)
    require(kernel.code.required_block in (None, geometry.block), Error.INVALID_VALUE)
    require(geometry.shared_bytes <= kernel.max_dynamic_bytes, Error.INVALID_VALUE)
    require(geometry.threads <= kernel.max_threads, Error.LAUNCH_OUT_OF_RESOURCES)


def _check_cluster(kernel: Kernel, geometry: Geometry) -> None:
    cluster, code, refused = geometry.cluster, kernel.code, Error.INVALID_CLUSTER_SIZE
    if cluster is None:
        require(not code.needs_cluster, refused)
        return
    most = limits.cluster_blocks(kernel.sm, kernel.allows_large_clusters)
    require(1 <= math.prod(cluster) <= min(most, code.max_cluster_blocks or most), refused)
    require(code.required_cluster in (None, cluster), refused)
    require(all(blocks % size == 0 for blocks, size in zip(geometry.grid, cluster, strict=True)), refused)


def _check_cooperative(kernel: Kernel, geometry: Geometry) -> None:
    require(kernel.sm >= limits.FIRST_COOPERATIVE_SM, Error.NOT_SUPPORTED)
    resident = limits.MULTIPROCESSORS * kernel.occupancy(geometry.threads, geometry.shared_bytes)
    require(math.prod(geometry.grid) <= resident, Error.COOPERATIVE_LAUNCH_TOO_LARGE)
