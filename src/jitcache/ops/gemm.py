"""The variants and grids of the kernels that are built on kernels_src/include/gemm.cuh."""

import math
from typing import NamedTuple

from jitcache.compiler.capabilities import F16_MMA, FP8_MMA, HOPPER, MMA, Feature
from jitcache.ops.framework.rows import VECTOR_BYTES, WARP, ceil_div
from jitcache.ops.framework.variants import Variant
from jitcache.templates.builtin import constant
from jitcache.templates.parameters import Value

FP8 = "float8_e4m3fn"
SCALE_BLOCK = constant("include/gemm.cuh", "kPromotionK")  # of FP8's block scales, both ways

_BLOCK_K_BYTES = constant("include/gemm_loader.cuh", "kBlockKBytes")
_BAND = 8  # row tiles that run side by side, and so share their weights in L2
_CUDA_CORE_BITS = 32
_GEMV_WARPS = 2048  # about as many as the largest GPUs hold at once


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int  # with cp.async; two blocks of the smaller tiles fit in 100 KiB
    when: tuple[str, ...]


SMALL = Tile(16, 64, 4, 4, ("aligned", "few"))
MEDIUM = Tile(64, 64, 4, 2, ("aligned",))
LARGE = Tile(128, 128, 8, 2, ("aligned", "many"))
_GEMV_1 = Tile(1, 8, 4, 1, ("aligned", "one"))
_GEMV_4 = Tile(4, 4, 4, 1, ("aligned", "few", "handful"))
_DEEP = SMALL._replace(stages=9)  # two blocks fill an H100's shared memory; one would not fit in an L4's
_UNALIGNED = Tile(32, 64, 4, 1, ())


class Gemm(NamedTuple):
    """One template at one pair of types. Its variants ask for the traits `aligned`, and, by the number of tokens that
    share a matrix of weights, `one`, `handful`, `few` or `many`."""

    template: str
    params: dict[str, Value]
    input_dtype: str
    weight_bits: int

    def candidates(self, deep_pipeline: bool = False, native_fp8: bool = False) -> list[Variant]:
        tiles = SMALL, LARGE, MEDIUM
        found = [self._variant("GEMV", _GEMV_1)]
        if deep_pipeline:
            found.append(self._variant("Hopper's deep pipeline", _DEEP, HOPPER))
        if native_fp8:
            found += [self._variant("FP8 tensor cores", tile, FP8_MMA) for tile in tiles]
        found += [self._variant("16-bit tensor cores", tile, MMA) for tile in tiles]
        if self.input_dtype == "float16":
            found += [self._variant("tensor cores without cp.async", tile, F16_MMA) for tile in tiles]
        found.append(self._variant("GEMV", _GEMV_4))
        found += [self._variant("CUDA cores", tile) for tile in tiles]
        found[-1] = found[-1]._replace(aliases=("CUDA cores, 32 tokens",))
        return [*found, self._variant("single elements", _UNALIGNED)]

    def _variant(self, label: str, tile: Tile, engine: Feature | None = None) -> Variant:
        stages = 1 if engine in (None, F16_MMA) else tile.stages
        params = self.params | {
            "BlockM": tile.block_m,
            "BlockN": tile.block_n,
            "Warps": tile.warps,
            "Stages": stages,
            "TensorCores": engine is not None,
            "Vectorized": "aligned" in tile.when,
        }
        input_bits, tile_bits = 16, 16 if engine else _CUDA_CORE_BITS
        if engine is FP8_MMA:
            params["Native"], input_bits, tile_bits = True, 8, 8
        operands = (
            () if tile.block_m < SMALL.block_m else ((tile.block_m, input_bits), (tile.block_n, self.weight_bits))
        )
        shared_bytes = sum(_loader_bytes(count, bits, tile_bits, stages) for count, bits in operands)
        label = f"{label}, {tile.block_m} token{'s' * (tile.block_m > 1)}"
        return Variant(label, self.template, params, tile.when, (engine,) if engine else (), shared_bytes)


def _loader_bytes(rows: int, bits: int, tile_bits: int, stages: int) -> int:
    """TileLoader::kSharedBytes."""
    tile = rows * (_BLOCK_K_BYTES + VECTOR_BYTES)
    if stages == 1 or bits == tile_bits:
        return stages * tile
    return 2 * tile + (stages - 1) * rows * _BLOCK_K_BYTES * bits // tile_bits


def tile_of(variant: Variant) -> tuple[int, int]:
    return int(variant.params["BlockM"]), int(variant.params["BlockN"])


def grid(variant: Variant, row_tiles: int, columns: int) -> tuple[int, int, int]:
    """A block's row tile is blockIdx.z * gridDim.x + blockIdx.x. The last band may have some too many."""
    bands = ceil_div(row_tiles, _BAND)
    return ceil_div(row_tiles, bands), ceil_div(columns, tile_of(variant)[1]), bands


def threads(variant: Variant, blocks: tuple[int, int, int], row_bytes: int) -> int:
    """A GEMV's threads each take 16 bytes of a row of weights at a time, and as few as possible should idle.

    Each warp pays for its addresses and its final sums, so there are no more than it takes to fill a GPU.
    """
    warps = int(variant.params["Warps"])
    if tile_of(variant)[0] < SMALL.block_m:
        loads = ceil_div(row_bytes, WARP * VECTOR_BYTES)
        turns = ceil_div(loads, min(warps, ceil_div(_GEMV_WARPS, math.prod(blocks))))
        warps = ceil_div(loads, turns)
    return warps * WARP
