"""An artifact loaded in one context: the limits that it sets a launch, and the launch itself."""

import ctypes
import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from jitcache import driver_api
from jitcache.artifacts.artifact import Artifact, metadata_of, structs_of
from jitcache.compiler.symbols import Effects, effects_of
from jitcache.driver_api import PORTABLE_CLUSTER_BLOCKS, DeviceAttribute, FunctionAttribute
from jitcache.errors import LaunchError, UnsupportedDeviceError
from jitcache.runtime import streams
from jitcache.runtime.config import Dim3, LaunchConfig
from jitcache.runtime.driver import DriverError
from jitcache.runtime.launch_errors import launch_error
from jitcache.runtime.packer import Packer

if TYPE_CHECKING:
    from jitcache.runtime.context import Context

_MAX_CLUSTER_BLOCKS = 16
_FIRST_SM_WITH_PDL = 90
_REQUIRED_CLUSTER = (
    FunctionAttribute.REQUIRED_CLUSTER_WIDTH,
    FunctionAttribute.REQUIRED_CLUSTER_HEIGHT,
    FunctionAttribute.REQUIRED_CLUSTER_DEPTH,
)


class GridLimits(NamedTuple):
    """What a grid must keep to, for one choice of modes, block size and shared memory."""

    multiple: Dim3
    max_blocks: int


class _Buffer:
    """Room for one launch's arguments, and the array of pointers into it that the driver takes."""

    def __init__(self, packer: Packer) -> None:
        self.data = ctypes.create_string_buffer(packer.size)
        start = ctypes.addressof(self.data)
        self.pointers = (ctypes.c_void_p * len(packer.offsets))(*(start + offset for offset in packer.offsets))


class Function:
    """A loaded kernel. It is never unloaded: a graph may hold it, and a finalizer could run during a capture."""

    def __init__(self, artifact: Artifact, context: "Context", stream: int) -> None:
        metadata = metadata_of(artifact)
        self.artifact, self.context, self.device = artifact, context, context.device
        self.name = metadata.entry
        self.signature = artifact.signature
        self.packer = Packer(self.name, self.signature, structs_of(artifact))
        self.approved: dict[tuple[object, ...], bytes] = {}  # the launches with modes that C may repeat
        self._spare_buffers: list[_Buffer] = []  # a launch borrows one, so that threads share none
        static = metadata.resources.get("shared_bytes", 0)
        if static > driver_api.DEFAULT_SHARED_BYTES and not artifact.target.suffix:
            raise self.refusal(
                f"it declares {static:,} bytes of static shared memory, and the limit is "
                f"{driver_api.DEFAULT_SHARED_BYTES:,}. Use `extern __shared__` and shared_bytes for more",
                verb="load",
            )
        driver, module = self.device.driver, context.load_module(artifact, stream)
        try:
            self.handle = driver.query("cuModuleGetFunction", module, metadata.symbol.encode())
            self.max_threads = self.attribute(FunctionAttribute.MAX_THREADS_PER_BLOCK)
            self.max_shared_bytes = self.device.shared_limit - self.attribute(FunctionAttribute.SHARED_SIZE_BYTES)
            if self.device.shared_limit > driver_api.DEFAULT_SHARED_BYTES:
                opt_in = FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.call("cuFuncSetAttribute", self.handle, opt_in, self.max_shared_bytes)
        except DriverError as error:
            raise launch_error(error, "load", artifact, self.device) from None

    @cached_property
    def effects(self) -> Effects:
        return effects_of(self.artifact.ptx, metadata_of(self.artifact).symbol)

    @cached_property
    def mode_rules(self) -> "ModeRules":
        return ModeRules(self)

    def launch(self, config: LaunchConfig, queue: streams.Queue, fields: Sequence[object]) -> None:
        """Launch, with any events and synchronisation. `config` has passed `check`, and the context is current."""
        driver, stream = self.device.driver, queue.stream
        sync = self.device.host.settings.sync and not streams.is_capturing(driver, stream)
        if sync:  # so that a fault in earlier work is not blamed on this kernel
            self._synchronize(stream, ran=False)
        if queue.producers:
            with streams.ordered(queue, driver):
                self._enqueue(config, stream, fields)
        else:
            self._enqueue(config, stream, fields)
        if sync:
            self._synchronize(stream, ran=True)

    def _enqueue(self, config: LaunchConfig, stream: int, fields: Sequence[object]) -> None:
        """Hand the launch to the driver. `fields` come from this function's packer."""
        try:
            buffer = self._spare_buffers.pop()
        except IndexError:
            buffer = _Buffer(self.packer)
        self.packer.layout.pack_into(buffer.data, 0, *fields)
        launch = self.device.driver.functions["cuLaunchKernelEx"]
        code = launch(config.for_driver(stream), self.handle, buffer.pointers, None)
        self._spare_buffers.append(buffer)
        if code:
            self.raise_launch_error(code)

    def check(self, config: LaunchConfig) -> None:
        """Refuse a configuration that passes a limit. The driver would only say "invalid argument"."""
        (x, y, z), (grid_x, grid_y, grid_z) = config.block, config.grid
        if (threads := x * y * z) > self.max_threads:
            why = ""
            if self.max_threads < driver_api.MAX_THREADS:
                registers = self.attribute(FunctionAttribute.NUM_REGS)
                why = f", set by its __launch_bounds__ or by its {registers} registers a thread"
            raise self.refusal(f"the block has {threads:,} threads, and the limit is {self.max_threads}{why}")
        most_x, most_y, most_z = driver_api.MAX_GRID
        if grid_x > most_x or grid_y > most_y or grid_z > most_z or z > driver_api.MAX_BLOCK[2]:
            names = [f"{what}.{axis}" for what in ("grid", "block") for axis in "xyz"]
            axes = zip(names, config.grid + config.block, driver_api.MAX_GRID + driver_api.MAX_BLOCK, strict=True)
            name, size, limit = next((name, size, limit) for name, size, limit in axes if size > limit)
            raise self.refusal(f"{name} is {size}, and the limit is {limit}")
        if config.shared_bytes > self.max_shared_bytes:
            limit = self.device.shared_limit
            need = config.shared_bytes + limit - self.max_shared_bytes
            raise self.refusal(
                f"it needs {need} bytes of shared memory ({config.shared_bytes} dynamic), "
                f"and this GPU's limit is {limit} for a block",
            )

    def raise_launch_error(self, code: int) -> None:
        """Raise the error for a launch that the driver has refused, here or in C."""
        raise launch_error(self.device.driver.failure("cuLaunchKernelEx", code), "launch", self.artifact, self.device)

    def _synchronize(self, stream: int, ran: bool) -> None:
        try:
            self.device.driver.call("cuStreamSynchronize", stream)
        except DriverError as error:
            raise launch_error(error, "launch", self.artifact, self.device, ran) from None

    def attribute(self, attribute: FunctionAttribute) -> int:
        return self.device.driver.query("cuFuncGetAttribute", attribute, self.handle)

    def occupancy(self, config: LaunchConfig) -> int:
        """The blocks that one SM can hold at once. The context must be current."""
        threads, name = math.prod(config.block), "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        if threads > self.max_threads or config.shared_bytes > self.max_shared_bytes:
            return 0
        return self.device.driver.query(name, self.handle, threads, config.shared_bytes)

    def refusal(self, why: str, verb: str = "launch") -> LaunchError:
        error = LaunchError(f"cannot {verb} {self.name} on {self.device}: {why}.")
        error._does_not_fit = True
        return error


class ModeRules:
    """Checks cooperative, cluster and programmatic dependent launches against the GPU and one loaded kernel."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._has_clusters = bool(function.device.attribute(DeviceAttribute.CLUSTER_LAUNCH))
        x, y, z = map(function.attribute, _REQUIRED_CLUSTER) if self._has_clusters else (0, 0, 0)
        self._cluster = (x, y, z) if x else None  # from __cluster_dims__
        self._needs_cluster = self._has_clusters and bool(
            function.attribute(FunctionAttribute.CLUSTER_SIZE_MUST_BE_SET)
        )
        self._syncs_grid = function.effects.syncs_grid
        self.bind_plain_launches = bool(self._cluster or self._needs_cluster or self._syncs_grid)

    def complete(self, config: LaunchConfig) -> LaunchConfig:
        """Make the launch cooperative if the kernel synchronises its grid, since it would trap otherwise."""
        return config._replace(cooperative=True) if self._syncs_grid else config

    def check(self, config: LaunchConfig) -> GridLimits:
        function = self._function
        if config.pdl and function.device.sm < _FIRST_SM_WITH_PDL:
            raise self._unsupported("pdl=True", "sm_90 or later", "pdl=jitcache.device().sm >= 90")
        multiple = self._checked_cluster(config)
        if any(size % step for size, step in zip(config.grid, multiple, strict=True)):
            raise function.refusal(f"the grid {config.grid} is not a multiple of the cluster {multiple}")
        return GridLimits(multiple, self._checked_resident_blocks(config) if config.cooperative else 2**63 - 1)

    def _checked_cluster(self, config: LaunchConfig) -> Dim3:
        function, cluster = self._function, config.cluster or self._cluster
        if config.cluster and not self._has_clusters:
            raise self._unsupported("cluster=", "sm_90 or later", "cluster=None")
        if self._cluster and cluster != self._cluster:
            raise function.refusal(f"cluster is {cluster}, but its __cluster_dims__ are {self._cluster}")
        if not cluster:
            if self._needs_cluster:
                raise function.refusal("its __cluster_dims__() leaves the size to the launch. Pass cluster=")
            return 1, 1, 1
        if (blocks := math.prod(cluster)) > _MAX_CLUSTER_BLOCKS:
            limits = f"{PORTABLE_CLUSTER_BLOCKS}, or {_MAX_CLUSTER_BLOCKS} on some GPUs"
            raise function.refusal(f"the cluster {cluster} has {blocks} blocks, and the limit is {limits}")
        if blocks > PORTABLE_CLUSTER_BLOCKS:
            opt_in = FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            function.device.driver.call("cuFuncSetAttribute", function.handle, opt_in, 1)
        return cluster

    def _checked_resident_blocks(self, config: LaunchConfig) -> int:
        function, device = self._function, self._function.device
        if not device.attribute(DeviceAttribute.COOPERATIVE_LAUNCH):
            raise self._unsupported(
                "a cooperative launch", "sm_60 or later, and a driver that allows it", "two launches"
            )
        each = function.occupancy(config)
        if (blocks := math.prod(config.grid)) > each * device.multiprocessors:
            why = "it synchronises its grid, which" if self._syncs_grid else "a cooperative grid"
            raise function.refusal(
                f"{why} must be resident all at once. It has {blocks:,} blocks, and "
                f"{each * device.multiprocessors:,} fit ({each} on each of {device.multiprocessors} SMs).\n"
                "  Launch kernel.occupancy(block, shared_bytes) * jitcache.device().multiprocessors blocks, and loop"
            )
        return each * device.multiprocessors

    def _unsupported(self, keyword: str, needs: str, instead: str) -> UnsupportedDeviceError:
        function = self._function
        return UnsupportedDeviceError(
            f"cannot launch {function.name} on {function.device}: {keyword} needs {needs}. Use {instead} here."
        )
