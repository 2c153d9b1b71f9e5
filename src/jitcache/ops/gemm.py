"""The variants and grids of the kernels that are built on kernels_src/include/gemm.cuh."""

import math
from typing import NamedTuple

from jitcache.compiler.gpus import F16_MMA, FP8_MMA, HOPPER, MMA, Feature
from jitcache.driver_api import MAX_GRID
from jitcache.ops.framework.operator import Axis
from jitcache.ops.framework.plan import Gpu
from jitcache.ops.framework.rows import VECTOR_BYTES, WARP, ceil_div
from jitcache.ops.framework.variants import TOKEN_BOUNDS, Trait, Variant
from jitcache.templates.block import Value
from jitcache.templates.builtin import constant

FP8 = "float8_e4m3fn"
SCALE_BLOCK = constant("include/gemm_operand.cuh", "kPromotionK")  # of FP8's block scales, both ways

_BLOCK_K_BYTES = constant("include/gemm_loader.cuh", "kBlockKBytes")
_MIXED_K = constant("include/gemm_mixed.cuh", "kMixedK")
_BAND = 8  # row tiles that run side by side, and so share their weights in L2

# The warps that fill an H100, for `Gpu.scaled`. Of the small tiles with cp.async, an SM holds over twice as many.
_GEMV_WARPS, _SPLIT_WARPS, _LIGHT_SPLIT_WARPS = 2048, 1056, 2560


GROUP_MULTIPLES = Axis((64, 32, 16), usual=(64, 32))  # the values of `group_multiple`
_INTEGER_BITS = {"int32": 4, "uint8": 8}  # by the dtype of the repacked array
_VECTOR_GROUP = 2 * VECTOR_BYTES  # a vector of nibbles


def group_multiple(group_size: int) -> int:
    """The setting of that name for groups of this size, or of -1 for one group."""
    return math.gcd(max(group_size, 0), 64)


def group_reciprocal(group_size: int, groups: int) -> int:
    """As in `KRange`."""
    return ceil_div(1 << 32, group_size) * (groups > 1)


class Weights(NamedTuple):
    """How a matrix is stored. The fields are also settings of the operators."""

    fp8: bool = False
    bits: int = 16  # 4 or 8 for integers; ignored with `fp8`
    group_multiple: int = 64  # of integers

    @classmethod
    def of(cls, dtype: str, group_size: int, groups: int) -> "Weights":
        """The kind of an array of weights, as `quantized_weight` leaves it."""
        if dtype not in _INTEGER_BITS:
            return cls(fp8=True, bits=8) if dtype == FP8 else cls()
        return cls(False, _INTEGER_BITS[dtype], group_multiple(group_size if groups > 1 else -1))

    @property
    def settings(self) -> dict[str, Value]:
        return self._asdict()

    @property
    def is_integer(self) -> bool:
        return not self.fp8 and self.bits < 16

    @property
    def params(self) -> dict[str, Value]:
        """The template parameters of `Weight`. Groups that are whole vectors all take the same code."""
        group = min(self.group_multiple, _VECTOR_GROUP) if self.is_integer else _VECTOR_GROUP
        return {"Fp8": self.fp8, "Bits": 8 if self.fp8 else self.bits, "Group": group}


def token_traits(tokens: float) -> dict[Trait, bool]:
    """Each bound on the tokens that share a matrix, and whether so many keep to it."""
    return {trait: tokens <= most for most, trait in TOKEN_BOUNDS.items()}


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int  # with cp.async; two blocks of the smaller tiles fit in 100 KiB
    when: tuple[Trait, ...]


_ALIGNED = (Trait.ALIGNED,)
_UP_TO_32 = (*_ALIGNED, Trait.UP_TO_32_TOKENS)
_UP_TO_16 = (*_ALIGNED, Trait.UP_TO_16_TOKENS)
_UP_TO_8 = (*_ALIGNED, Trait.UP_TO_8_TOKENS)

SMALL = Tile(16, 64, 4, 4, _UP_TO_16)
MEDIUM = Tile(64, 64, 4, 2, _ALIGNED)
LARGE = Tile(128, 128, 8, 2, (*_ALIGNED, Trait.MANY_TOKENS))
_GEMV_1 = Tile(1, 8, 4, 1, (*_ALIGNED, Trait.ONE_TOKEN))
_GEMV_4 = Tile(4, 4, 4, 1, _UP_TO_8)
_DEEP = SMALL._replace(stages=9)  # two blocks fill an H100's shared memory; one would not fit in an L4's
_MIXED = (  # for quantised weights and 16-bit inputs, as timed on Hopper
    Tile(8, 64, 4, 3, _UP_TO_8),
    Tile(16, 64, 4, 3, _UP_TO_16),
    Tile(32, 128, 4, 3, _UP_TO_32),
    Tile(64, 128, 4, 2, _ALIGNED),
)
_MIXED_DEEP = Tile(16, 128, 8, 4, _UP_TO_16), Tile(32, 256, 8, 4, _UP_TO_32)
_UNALIGNED = Tile(32, 64, 4, 1, ())


class Gemm(NamedTuple):
    """One template at one pair of types."""

    template: str
    params: dict[str, Value]
    input_dtype: str
    weights: Weights

    def candidates(self, deep_pipeline: bool = False, native_fp8: bool = False) -> list[Variant]:
        tiles, is_mixed = (SMALL, LARGE, MEDIUM), self.weights.fp8 or self.weights.is_integer
        found = [self._variant("GEMV", _GEMV_1)]
        if deep_pipeline:
            deep = _MIXED_DEEP if is_mixed else [_DEEP]
            found += [self._variant("Hopper's deep pipeline", tile, HOPPER) for tile in deep]
        if native_fp8:
            found += [self._variant("FP8 tensor cores", tile, FP8_MMA) for tile in tiles]
        found += [self._variant("16-bit tensor cores", tile, MMA) for tile in (_MIXED if is_mixed else tiles)]
        if self.input_dtype == "float16":
            found += [self._variant("tensor cores without cp.async", tile, F16_MMA) for tile in tiles]
        found.append(self._variant("GEMV", _GEMV_4))
        found += [self._variant("CUDA cores", tile) for tile in tiles]
        return [*found, self._variant("single elements", _UNALIGNED)]

    def _variant(self, label: str, tile: Tile, engine: Feature | None = None) -> Variant:
        stages = 1 if engine in (None, F16_MMA) else tile.stages
        params = (
            self.params
            | self.weights.params
            | {
                "BlockM": tile.block_m,
                "BlockN": tile.block_n,
                "Warps": tile.warps,
                "Stages": stages,
                "TensorCores": engine is not None,
                "Vectorized": Trait.ALIGNED in tile.when,
            }
        )
        input_bits = 16
        if engine is FP8_MMA:
            params["Native"], input_bits = True, 8
        if stages > 1 and input_bits != params["Bits"]:  # gemm_mixed.cuh
            shared_bytes = stages * tile.block_m * _MIXED_K * input_bits // 8
        elif _is_gemv(params):
            shared_bytes = 0
        else:  # TileLoader::kSharedBytes, for both operands
            shared_bytes = stages * (tile.block_m + tile.block_n) * (_BLOCK_K_BYTES + VECTOR_BYTES)
        label = f"{label}, {tile.block_m} token{'s' * (tile.block_m > 1)}"
        return Variant(label, self.template, params, tile.when, (engine,) if engine else (), shared_bytes)


def _is_gemv(params: dict[str, Value]) -> bool:
    return int(params["BlockM"]) < SMALL.block_m and not params["TensorCores"]


def tile_of(variant: Variant) -> tuple[int, int]:
    return int(variant.params["BlockM"]), int(variant.params["BlockN"])


def grid(variant: Variant, row_tiles: int, columns: int) -> tuple[tuple[int, int, int], int]:
    """The grid for `TileIndex`, and its band. The last band may have some row tiles too many."""
    bands = min(ceil_div(row_tiles, _BAND), MAX_GRID[2])
    band = ceil_div(row_tiles, bands)
    return (band * ceil_div(columns, tile_of(variant)[1]), 1, bands), band


def splits(gpu: Gpu, variant: Variant, blocks: int) -> int:
    """How many times the GPU holds a grid of so many blocks, and so into how many parts K is worth splitting."""
    if _is_gemv(variant.params):
        return 1
    is_light = int(variant.params["Stages"]) > 1 and tile_of(variant)[0] <= SMALL.block_m
    warps = int(variant.params["Warps"])
    wanted = gpu.scaled(_LIGHT_SPLIT_WARPS if is_light else _SPLIT_WARPS) // warps
    return min(wanted, gpu.resident_blocks(variant, warps * WARP)) // blocks


def threads(gpu: Gpu, variant: Variant, blocks: tuple[int, int, int], row_bytes: int) -> int:
    """A GEMV's threads each take 16 bytes of a row of weights at a time, and as few as possible should idle.

    Each warp pays for its addresses and its final sums, so there are no more than it takes to fill the GPU.
    """
    warps = int(variant.params["Warps"])
    if _is_gemv(variant.params):
        loads = ceil_div(row_bytes, WARP * VECTOR_BYTES)
        turns = ceil_div(loads, min(warps, ceil_div(gpu.scaled(_GEMV_WARPS), math.prod(blocks))))
        warps = ceil_div(loads, turns)
    return warps * WARP
