"""The variants and grids of the kernels that are built on kernels_src/include/gemm.cuh."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jitcache.compiler.gpus import DP2A, F16_MMA, FP8_MMA, HOPPER, MMA, Feature
from jitcache.driver_api import MAX_GRID
from jitcache.ops.framework.operator import Axis
from jitcache.ops.framework.plan import Gpu, Operand
from jitcache.ops.framework.rows import VECTOR_BYTES, WARP, ceil_div
from jitcache.ops.framework.variants import TOKEN_BOUNDS, Trait, Variant
from jitcache.templates.block import Value
from jitcache.templates.builtin import constant

FP8 = "float8_e4m3fn"
SCALE_BLOCK = constant("include/gemm_operand.cuh", "kPromotionK")  # of FP8's block scales, both ways

_BLOCK_K_BYTES = constant("include/gemm_loader.cuh", "kBlockKBytes")
_MIXED_K = constant("include/gemm_mixed.cuh", "kMixedK")
_SLICE, _DP2A_K, PRESCALED_K = (
    constant("include/gemm_scaling.cuh", name) for name in ("kSlice", "kDp2aK", "kPrescaledK")
)
_GEMV_COLUMNS = constant("include/gemv.cuh", "kGemvColumns")
_BAND = 8  # row tiles that run side by side, and so share their weights in L2

# The warps that fill an H100, for `Gpu.scaled`. Of the small tiles with cp.async, an SM holds over twice as many.
_GEMV_WARPS, _SPLIT_WARPS, _LIGHT_SPLIT_WARPS = 2048, 1056, 2560
_BUSY_WARPS = 12  # on one SM before sm_80, for its schedulers always to find one that is ready
_MOST_SPLITS, _MOST_SPLIT_WAVES = 32, 4  # a larger grid loses little in its last wave, and has large partial sums

GROUP_MULTIPLES = Axis((128, 64, 32, 16), usual=(128, 64, 32))  # the values of `group_multiple`
_INTEGER_BITS = {"int32": 4, "uint8": 8}  # by the dtype of the repacked array
_VECTOR_GROUP = 2 * VECTOR_BYTES  # a vector of nibbles


def group_multiple(group_size: int) -> int:
    """The setting of that name for groups of this size, or of -1 for one group."""
    return math.gcd(max(group_size, 0), 128)


def group_reciprocal(group_size: int, groups: int) -> int:
    """As in `KRange`."""
    return ceil_div(1 << 32, group_size) * (groups > 1)


class Weights(NamedTuple):
    """How a matrix is stored. The fields are also settings of the operators."""

    fp8: bool = False
    bits: int = 16  # 4 or 8 for integers; ignored with `fp8`
    group_multiple: int = 128  # of integers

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
        """The template parameters of `Weight`. Groups of whole vectors take the same code, but for dp2a."""
        group = min(self.group_multiple, _VECTOR_GROUP) if self.is_integer else _VECTOR_GROUP
        return {"Fp8": self.fp8, "Bits": 8 if self.fp8 else self.bits, "Group": group}


def token_traits(tokens: float) -> dict[Trait, bool]:
    """Each bound on the tokens that share a matrix, and whether so many keep to it."""
    return {trait: tokens <= most for most, trait in TOKEN_BOUNDS.items()}


def row_traits(weights: Operand) -> dict[Trait, bool]:
    """Whether a warp of a GEMV would be done with a row of these weights in two turns."""
    return {Trait.SHORT_ROWS: weights.shape[-1] * weights.itemsize <= 2 * WARP * VECTOR_BYTES}


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int  # with cp.async; two blocks of the smaller tiles fit in 100 KiB
    when: tuple[Trait, ...]


def _tile(block_m: int, block_n: int, warps: int, stages: int = 1) -> Tile:
    """A tile for aligned calls with no more tokens than its rows, or for any number if no trait has that bound."""
    bound = [TOKEN_BOUNDS[block_m]] if block_m in TOKEN_BOUNDS else []
    return Tile(block_m, block_n, warps, stages, (Trait.ALIGNED, *bound))


# From sm_80, as timed on Hopper. The mixed tiles are for quantised weights and 16-bit inputs.
SMALL, MEDIUM = _tile(16, 64, 4, 4), _tile(64, 64, 4, 2)
LARGE = Tile(128, 128, 8, 2, (Trait.ALIGNED, Trait.MANY_TOKENS))
_DEEP = SMALL._replace(stages=9)  # two blocks fill an H100's shared memory; one would not fit in an L4's
_MIXED = _tile(8, 64, 4, 3), _tile(16, 64, 4, 3), _tile(32, 128, 4, 3), _tile(64, 128, 4, 2)
_MIXED_BYTES = *_MIXED[:-1], _MIXED[-1]._replace(warps=8)  # with four warps, 8-bit integers would spill
_MIXED_DEEP = _tile(16, 128, 8, 4), _tile(32, 256, 8, 4)

# Before sm_80, by counts of their machine code. Arithmetic sets the pace there, so a tile should have little padding.
_F16_MMA_TILES = SMALL, _tile(32, 128, 4), _tile(48, 128, 4), LARGE, _tile(64, 128, 4)
_DP2A_TILES = {  # by the weights' bits. With four warps, more rows than these would spill.
    bits: [_tile(rows, 256, 4 if rows <= most else 8) for rows in (8, 16, 24, 32, 40, 48, 64)]
    for bits, most in ((4, 32), (8, 24))
}
_PRESCALED = LARGE._replace(block_m=64, warps=4)
_FLOAT_TILES = *(_tile(rows, 128, 4) for rows in (16, 24, 32, 40, 48)), LARGE, _tile(64, 128, 4)
_UNALIGNED = Tile(32, 64, 4, 1, ())

_GEMV_1, _GEMV_2 = _tile(1, 8, 4), _tile(2, 8, 4)
_GEMV_4 = Tile(4, 8, 4, 1, (Trait.ALIGNED, Trait.UP_TO_12_TOKENS))
_GEMV_NARROW = _tile(1, 4, 1)  # a simulator finds it faster on some GPUs and slower on others, so only tuning picks it


class Gemm(NamedTuple):
    """One template at one pair of types."""

    template: str
    params: dict[str, Value]
    input_dtype: str
    weights: Weights

    def candidates(
        self, deep_pipeline: bool = False, native_fp8: bool = False, prescaled: bool = False
    ) -> list[Variant]:
        """The flags add variants. For those of the last two, the plan must first launch a kernel on the input."""
        tiles, is_mixed = (SMALL, LARGE, MEDIUM), self.weights.fp8 or self.weights.is_integer
        mixed = _MIXED_BYTES if self.weights.is_integer and self.weights.bits == 8 else _MIXED
        found = [*self._gemvs(_GEMV_1), self._variant("GEMV of 4 columns and one warp", _GEMV_NARROW)]
        if deep_pipeline:
            deep = _MIXED_DEEP if is_mixed else [_DEEP]
            found += [self._variant("Hopper's deep pipeline", tile, HOPPER) for tile in deep]
        if native_fp8:
            found += [self._variant("FP8 tensor cores", tile, FP8_MMA) for tile in tiles]
        found += [self._variant("16-bit tensor cores", tile, MMA) for tile in (mixed if is_mixed else tiles)]
        found.append(self._variant("GEMV", _GEMV_2))
        if self.input_dtype == "float16":
            found += [self._variant("tensor cores without cp.async", tile, F16_MMA) for tile in _F16_MMA_TILES]
        if self.weights.is_integer:
            if prescaled and self.weights.group_multiple == PRESCALED_K:
                found.append(self._variant("dp2a after scaling the input", _PRESCALED, DP2A))
            found += [self._variant("dp2a", tile, DP2A) for tile in _DP2A_TILES[self.weights.bits]]
        found += self._gemvs(_GEMV_4)
        found += [self._variant("CUDA cores", tile) for tile in _FLOAT_TILES]
        return [*found, self._variant("single elements", _UNALIGNED)]

    def _gemvs(self, tile: Tile) -> list[Variant]:
        """The GEMV with this tile, after its form for the short rows that integers often have."""
        wide = tile._replace(block_n=4 * tile.block_n, when=(*tile.when, Trait.SHORT_ROWS))
        short = [self._variant(f"GEMV of {wide.block_n} columns", wide)] if self.weights.is_integer else []
        return [*short, self._variant("GEMV", tile)]

    def _variant(self, label: str, tile: Tile, engine: Feature | None = None) -> Variant:
        stages = 1 if engine in (None, DP2A, F16_MMA) else tile.stages
        params = self.params | self.weights.params
        params |= {
            "BlockM": tile.block_m,
            "BlockN": tile.block_n,
            "Warps": tile.warps,
            "Stages": stages,
            "TensorCores": engine not in (None, DP2A),
            "Vectorized": Trait.ALIGNED in tile.when,
            "Dp2a": engine is DP2A,
        }
        input_bits = 16
        if engine is FP8_MMA:
            params["Native"], input_bits = True, 8
        if engine is DP2A:
            step = PRESCALED_K if tile is _PRESCALED else _DP2A_K
            params["Group"] = group = min(self.weights.group_multiple, step)
            shared_bytes = tile.block_m * _scaled_step_bytes(step, group) + tile.block_n * (step + VECTOR_BYTES)
        elif stages > 1 and input_bits != params["Bits"]:  # gemm_mixed.cuh
            shared_bytes = stages * tile.block_m * _MIXED_K * input_bits // 8
        elif is_gemv(params):
            shared_bytes = 0
        else:  # TileLoader::kSharedBytes, for both operands
            shared_bytes = stages * (tile.block_m + tile.block_n) * (_BLOCK_K_BYTES + VECTOR_BYTES)
        label = f"{label}, {tile.block_m} token{'s' * (tile.block_m > 1)}"
        return Variant(label, self.template, params, tile.when, (engine,) if engine else (), shared_bytes)


def is_gemv(params: Mapping[str, Value]) -> bool:
    return int(params["BlockM"]) <= _GEMV_4.block_m


def is_prescaled(params: Mapping[str, Value]) -> bool:
    """Whether the variant reads what kernels_src/scale_inputs.cu writes."""
    return params["Group"] == PRESCALED_K


def prescaled_row(k: int) -> tuple[int, int]:
    """The warps of scale_inputs.cu for each row of the input, and the bytes that they write it to."""
    warps = ceil_div(k, WARP * _SLICE)
    return warps, warps * WARP * _SLICE // PRESCALED_K * 2 * _scaled_step_bytes(PRESCALED_K, PRESCALED_K)


def _scaled_step_bytes(step: int, group: int) -> int:
    """The size of a `ScaledStep`."""
    return ceil_div(2 * step + 8 * (step // group) + 4, 2 * VECTOR_BYTES) * 2 * VECTOR_BYTES


def k_per_turn(params: Mapping[str, Value], warps: int) -> int:
    """How much of K a block of so many warps covers in one turn of its main loop."""
    bits, input_bits = int(params["Bits"]), 8 if params.get("Native") else 16
    if is_gemv(params):
        chunk = min(8 * VECTOR_BYTES // bits, int(params["Group"]))
        return warps * _lanes_along_k(params) * chunk
    if params["Dp2a"]:
        return PRESCALED_K if is_prescaled(params) else _DP2A_K
    if int(params["Stages"]) > 1 and bits != input_bits:
        return _MIXED_K
    return 8 * _BLOCK_K_BYTES // (input_bits if params["TensorCores"] else 32)


def _lanes_along_k(params: Mapping[str, Value]) -> int:
    return WARP // ceil_div(int(params["BlockN"]), _GEMV_COLUMNS)


def tile_of(variant: Variant) -> tuple[int, int]:
    return int(variant.params["BlockM"]), int(variant.params["BlockN"])


def grid(variant: Variant, row_tiles: int, columns: int) -> tuple[tuple[int, int, int], int]:
    """The grid for `TileIndex`, and its band. The last band may have some row tiles too many."""
    bands = min(ceil_div(row_tiles, _BAND), MAX_GRID[2])
    band = ceil_div(row_tiles, bands)
    return (band * ceil_div(columns, tile_of(variant)[1]), 1, bands), band


def splits(gpu: Gpu, variant: Variant, blocks: int, k: int, most: int) -> int:
    """Into how many parts K is worth splitting, for a grid of so many blocks."""
    if is_gemv(variant.params) or most <= 1:
        return 1
    warps, block_m = int(variant.params["Warps"]), tile_of(variant)[0]
    resident = gpu.resident_blocks(variant, warps * WARP)
    if int(variant.params["Stages"]) > 1:  # as many as fill the GPU once
        wanted = gpu.scaled(_LIGHT_SPLIT_WARPS if block_m <= SMALL.block_m else _SPLIT_WARPS) // warps
        return min(wanted, resident) // blocks
    if blocks >= _MOST_SPLIT_WAVES * resident:
        return 1
    # A block's start and its partial sums cost as much as this much of K. Tensor cores get through more meanwhile.
    has_tensor_cores = bool(variant.params["TensorCores"])
    fixed = SCALE_BLOCK + (SCALE_BLOCK + 2 * block_m) * has_tensor_cores
    busy = min(resident // gpu.multiprocessors, ceil_div(_BUSY_WARPS, warps))  # a wave of fewer blocks takes as long

    def on_the_busiest_sm(parts: int) -> int:
        waves = 1 if has_tensor_cores else ceil_div(blocks * parts, resident)  # one block can keep those cores busy
        return max(ceil_div(blocks * parts, gpu.multiprocessors), busy * waves) * (k_per_split(k, parts) + fixed)

    return min(range(1, min(most, _MOST_SPLITS) + 1), key=on_the_busiest_sm)


def k_per_split(k: int, parts: int) -> int:
    """The length of each part but the last, in whole blocks of FP8's scales."""
    return ceil_div(k, parts * SCALE_BLOCK) * SCALE_BLOCK


def threads(gpu: Gpu, variant: Variant, blocks: tuple[int, int, int], row_bytes: int) -> int:
    """A GEMV's threads each take 16 bytes of a row of weights at a time, and as few as possible should idle.

    Each warp pays for its addresses and its final sums, so there are no more than it takes to fill the GPU.
    """
    most = int(variant.params["Warps"])
    if not is_gemv(variant.params):
        return most * WARP
    loads = ceil_div(row_bytes, _lanes_along_k(variant.params) * VECTOR_BYTES)
    wanted = min(most, ceil_div(gpu.scaled(_GEMV_WARPS), math.prod(blocks)))
    warps = ceil_div(loads, ceil_div(loads, wanted))
    if MMA not in gpu.caps.features:  # instructions are scarcer there, so to share out a row evenly is worth a warp
        near = [each for each in (warps, warps + 1, warps - 1) if 1 <= each <= most]
        warps = min(near, key=lambda each: -loads % each)
    return warps * WARP
