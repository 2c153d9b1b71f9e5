"""How attention shares out a sequence's keys: among the warps of a block, and among blocks, whose results are merged.

The host knows only an upper bound on the keys, which under a CUDA graph is far too high. So the plan fixes how many
warps and splits there are, and the kernel divides each sequence's real keys among them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcache.ops.framework.plan import Gpu
from jitcache.ops.framework.rows import ceil_div

MOST_SPLITS = 256

# Costs, in turns of a kernel's main loop.
_OUTSIDE_LOOP, _MERGE, _MERGE_PER_SPLIT = 1.5, 3.0, 0.15
_SATURATING_WARPS = 8  # with more on an SM, each runs that much more slowly
_LEAST_WAVE_USE, _RAGGED_WAVE_PENALTY = 0.8, 1.25
_TOLERANCE = 1.05  # within this of the best, fewer splits and warps win: they waste less if the bound was too high

_MOST_WAVES = 5  # that splitting may cause. By then, the last wave costs at most a fifth
_LEAST_TURNS_IN_WAVES = 4  # with several waves the GPU is full already, so a short sequence leaves some splits unused

# Decode on tensor cores was timed on an H100. There, short splits, whose results are more traffic, paid until each
# scheduler had a warp. Long ones paid until the SMs were full.
_SHORT_BLOCKS, _SHORT_KEYS = 512, 32
_LONG_BLOCKS, _LONG_KEYS = 1024, 256
_MOST_TIMED_SPLITS = 64
_MOST_UNSPLIT_KEYS = 256  # so few were not worth the launch that merges


class Block(NamedTuple):
    """A size of block with which a variant can be launched."""

    warps: int
    step: int  # the keys that it takes in one turn
    resident: int  # how many the whole GPU holds at once


class Division(NamedTuple):
    splits: int
    block: Block

    def waves(self, unsplit_blocks: int) -> int:
        return ceil_div(unsplit_blocks * self.splits, self.block.resident)

    def least_turns(self, unsplit_blocks: int) -> int:
        """The fewest turns for which the kernel should use a split."""
        return _LEAST_TURNS_IN_WAVES if self.waves(unsplit_blocks) > 1 else 1


def divide(gpu: Gpu, choices: Sequence[Block], unsplit_blocks: int, keys: int, least: int, most: int) -> Division:
    """The block, and the splits from `least` to `most`, with which sequences of so many keys should finish soonest."""
    costs = {
        (each := Division(splits, block)): _cost(gpu, each, unsplit_blocks, keys)
        for block in choices
        for splits in {
            max(_trimmed(min(splits, most), ceil_div(keys, block.step)), least)
            for splits in _worth_trying(gpu, block, unsplit_blocks)
        }
    }
    good_enough = min(costs.values()) * _TOLERANCE
    return min(each for each, cost in costs.items() if cost <= good_enough)


def timed_splits(gpu: Gpu, unsplit_blocks: int, keys: int) -> int:
    """The splits that were best for decode on an H100's tensor cores, in proportion to this GPU's SMs."""
    if keys <= _MOST_UNSPLIT_KEYS:
        return 1
    short, long = (
        min(ceil_div(gpu.scaled(blocks), unsplit_blocks), ceil_div(keys, each))
        for blocks, each in ((_SHORT_BLOCKS, _SHORT_KEYS), (_LONG_BLOCKS, _LONG_KEYS))
    )
    return min(max(short, long), _MOST_TIMED_SPLITS)


def _worth_trying(gpu: Gpu, block: Block, unsplit_blocks: int) -> Iterator[int]:
    """The splits that leave some SMs idle, that give each SM a whole number of blocks, and that fill whole waves."""
    sms, resident = gpu.multiprocessors, block.resident
    yield from (1 << power for power in range(max(sms // unsplit_blocks, 1).bit_length()))
    for blocks in (*range(sms, resident, sms), *range(resident, _MOST_WAVES * resident + 1, resident)):
        yield max(blocks // unsplit_blocks, 1)


def _trimmed(splits: int, turns: int) -> int:
    """Those of the splits that would have keys."""
    return ceil_div(turns, ceil_div(turns, splits))


def _cost(gpu: Gpu, division: Division, unsplit_blocks: int, keys: int) -> float:
    (splits, block), waves = division, division.waves(unsplit_blocks)
    blocks = unsplit_blocks * splits
    crowding = ceil_div(blocks, gpu.multiprocessors) * block.warps / _SATURATING_WARPS
    turns = max(ceil_div(keys, splits * block.step), division.least_turns(unsplit_blocks) * (splits > 1))
    cost = max(waves, crowding) * (turns + _OUTSIDE_LOOP) + (splits > 1) * (_MERGE + _MERGE_PER_SPLIT * splits)
    is_ragged = waves > 1 and blocks < _LEAST_WAVE_USE * waves * block.resident
    return cost * _RAGGED_WAVE_PENALTY if is_ragged else cost
