"""A launch's shape, and the special registers that follow from it."""

import math
import re
import time
from typing import NamedTuple, TypeVar

import numpy as np

from jitcache.emulator.faults import UnsupportedError
from jitcache.emulator.ptx import round_up
from jitcache.emulator.values import WARP, Values

Triple = tuple[int, ...]
Linear = TypeVar("Linear", int, Values)


class Geometry(NamedTuple):
    grid: Triple
    block: Triple
    shared_bytes: int
    cluster: Triple | None = None
    cooperative: bool = False

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def lanes_per_block(self) -> int:
        """A block's last warp is padded with lanes that never run."""
        return round_up(self.threads, WARP)

    @property
    def cluster_shape(self) -> Triple:
        """A launch without clusters has clusters of one block."""
        return self.cluster or (1, 1, 1)

    @property
    def cluster_blocks(self) -> int:
        return math.prod(self.cluster_shape)

    @property
    def clusters(self) -> Triple:
        return tuple(blocks // size for blocks, size in zip(self.grid, self.cluster_shape, strict=True))

    def block_order(self, seed: int) -> Values:
        """Every block's linear number. Clusters are shuffled, and each one's blocks stay together, by rank."""
        clusters = np.random.default_rng(seed).permutation(math.prod(self.clusters))[:, None]
        ranks, shape, blocks = np.arange(self.cluster_blocks), self.cluster_shape, np.zeros(1, np.int64)
        for axis in range(3):
            along = _coordinate(clusters, self.clusters, axis) * shape[axis] + _coordinate(ranks, shape, axis)
            blocks = blocks + along * math.prod(self.grid[:axis])
        return blocks.ravel()

    def thread_index(self, linear: int) -> Triple:
        return tuple(_coordinate(linear, self.block, axis) for axis in range(3))

    def block_index(self, linear: int) -> Triple:
        return tuple(_coordinate(linear, self.grid, axis) for axis in range(3))

    def special(self, name: str, threads: Values, blocks: Values) -> Values:
        """A special register's value in lanes with these linear thread and block numbers."""
        value: Values | int
        bit = 1 << threads % WARP
        if match := re.fullmatch(r"%(n?)(tid|ctaid)\.([xyz])", name):
            shape, linear = (self.block, threads) if match[2] == "tid" else (self.grid, blocks)
            axis = "xyz".index(match[3])
            value = shape[axis] if match[1] else _coordinate(linear, shape, axis)
        elif "cluster" in name:
            value = self._cluster_special(name, blocks)
        elif name.startswith("%lanemask_"):
            value = {"eq": bit, "lt": bit - 1, "le": 2 * bit - 1, "ge": -bit, "gt": -2 * bit}[name[-2:]]
        elif name in ("%laneid", "%warpid"):
            value = threads % WARP if name == "%laneid" else threads // WARP
        elif name in ("%clock", "%clock64", "%globaltimer"):
            value = time.monotonic_ns()
        elif name in ("WARP_SZ", "%dynamic_smem_size"):
            value = WARP if name == "WARP_SZ" else self.shared_bytes
        else:
            raise UnsupportedError(f"the special register {name}")
        values = np.atleast_1d(value).astype(np.uint64)
        return values[:1] if (values == values[0]).all() else values

    def _cluster_special(self, name: str, blocks: Values) -> Values | int:
        shape = self.cluster_shape
        table: dict[str, Values | int] = {
            "%is_explicit_cluster": self.cluster is not None,
            "%cluster_nctarank": self.cluster_blocks,
            "%cluster_ctarank": 0,
        }
        for axis, letter in enumerate("xyz"):
            cluster, within = np.divmod(_coordinate(blocks, self.grid, axis), shape[axis])
            table[f"%clusterid.{letter}"], table[f"%nclusterid.{letter}"] = cluster, self.clusters[axis]
            table[f"%cluster_ctaid.{letter}"], table[f"%cluster_nctaid.{letter}"] = within, shape[axis]
            table["%cluster_ctarank"] += within * math.prod(shape[:axis])
        if name not in table:
            raise UnsupportedError(f"the special register {name}")
        return table[name]


def _coordinate(linear: Linear, shape: Triple, axis: int) -> Linear:
    return linear // math.prod(shape[:axis]) % shape[axis]
