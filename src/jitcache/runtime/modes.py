"""Check cooperative, cluster and programmatic dependent launches against the GPU and the kernel."""

import math
from typing import TYPE_CHECKING, NamedTuple

from jitcache.driver_api import PORTABLE_CLUSTER_BLOCKS, DeviceAttribute, FunctionAttribute
from jitcache.errors import UnsupportedDeviceError
from jitcache.runtime.config import Dim3, LaunchConfig

if TYPE_CHECKING:
    from jitcache.runtime.function import Function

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


class ModeRules:
    """What one loaded kernel demands of its launches."""

    def __init__(self, function: "Function") -> None:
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
