"""How attention shares out a sequence's keys: among the warps of a block, and among blocks, whose results are merged.

The host knows only an upper bound on the keys, which under a CUDA graph is far too high. So the plan fixes how many
warps and splits there are, and the kernel divides each sequence's real keys among them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcache.ops.framework.plan import Gpu
from jitcache.ops.framework.rows import ceil_div

MOST_SPLITS = 256
MOST_WAVES = 7  # that splitting may cause, which is enough to even out any fewer

# Costs, in units of about 500 instructions of one warp.
_OUTSIDE_LOOP, _UNUSED_SPLIT, _MERGE, _MERGE_PER_SPLIT = 1.5, 0.6, 3.0, 0.15
_SATURATING_WARPS = 10  # with more on an SM, each runs that much more slowly
_LEAST_WAVE_USE, _RAGGED_PENALTY = 0.8, 1.3
_SHORT_SEQUENCE = 256  # keys

_LEAST_TURNS_IN_WAVES = 4  # with several waves the GPU is full already, so a short sequence leaves some splits unused

# Decode on tensor cores was timed on an H100. There, short splits, whose results are more traffic, paid until each
# scheduler had a warp. Long ones paid until the SMs were full.
_SHORT_BLOCKS, _SHORT_KEYS = 512, 32
_LONG_BLOCKS, _LONG_KEYS = 1024, 256
_MOST_TIMED_SPLITS = 64
_MOST_UNSPLIT_KEYS, _MOST_UNSPLIT_TURNS = 256, 8  # so few were not worth the launch that merges


class Block(NamedTuple):
    """A size of block with which a variant can be launched."""

    warps: int
    step: int  # the keys that it takes in one turn
    resident: int  # how many the whole GPU holds at once
    turn_cost: float = 1.0


class Batch(NamedTuple):
    sequences: int
    blocks: int  # before any splitting
    keys: int  # in each sequence, at most


class Division(NamedTuple):
    splits: int
    block: Block

    def waves(self, batch: Batch) -> int:
        return ceil_div(batch.blocks * self.splits, self.block.resident)

    def is_ragged(self, batch: Batch) -> bool:
        """Whether there are several waves, and the last leaves too many of their slots empty."""
        slots = self.waves(batch) * self.block.resident
        return self.block.resident < batch.blocks * self.splits < _LEAST_WAVE_USE * slots

    def least_turns(self, batch: Batch) -> int:
        """The fewest turns for which the kernel should use a split."""
        return _LEAST_TURNS_IN_WAVES if self.waves(batch) > 1 else 1


def divide(gpu: Gpu, choices: Sequence[Block], batch: Batch, most: int) -> Division:
    """The block, and the splits up to `most`, that should serve the batch best, whatever its real lengths."""
    divisions = {
        Division(_trimmed(min(splits, most), ceil_div(batch.keys, block.step)), block)
        for block in choices
        for splits in _worth_trying(gpu, block, batch.blocks)
    }
    return min(divisions, key=lambda each: (_overall_cost(gpu, each, batch), each))


def timed_splits(gpu: Gpu, block: Block, batch: Batch) -> int:
    """The splits that were best for decode on an H100's tensor cores, in proportion to this GPU's SMs."""
    if batch.keys <= min(_MOST_UNSPLIT_KEYS, _MOST_UNSPLIT_TURNS * block.step):
        return 1
    short, long = (
        min(ceil_div(gpu.scaled(blocks), batch.blocks), ceil_div(batch.keys, keys))
        for blocks, keys in ((_SHORT_BLOCKS, _SHORT_KEYS), (_LONG_BLOCKS, _LONG_KEYS))
    )
    return _trimmed(min(max(short, long), _MOST_TIMED_SPLITS), ceil_div(batch.keys, block.step))


def _worth_trying(gpu: Gpu, block: Block, unsplit_blocks: int) -> Iterator[int]:
    """The splits that leave some SMs idle, that give each SM a whole number of blocks, and that fill whole waves."""
    sms, resident = gpu.multiprocessors, block.resident
    yield from (1 << power for power in range(max(sms // unsplit_blocks, 1).bit_length()))
    for blocks in (*range(sms, resident, sms), *range(resident, MOST_WAVES * resident + 1, resident)):
        yield max(blocks // unsplit_blocks, 1)


def _trimmed(splits: int, turns: int) -> int:
    """Those of the splits that would have keys."""
    return ceil_div(turns, ceil_div(turns, splits))


def _overall_cost(gpu: Gpu, division: Division, batch: Batch) -> float:
    """A geometric mean of the costs if all sequences are long, which counts twice, if none is, and if just one is."""
    (splits, block), least_turns, sms = division, division.least_turns(batch), gpu.multiprocessors

    def cost(unsplit_blocks: int, keys: int) -> float:
        all_turns = ceil_div(keys, block.step)
        turns = min(max(ceil_div(all_turns, splits), least_turns), all_turns)
        used = unsplit_blocks * ceil_div(all_turns, turns)
        rounds = max(ceil_div(used, block.resident), ceil_div(used, sms) * block.warps / _SATURATING_WARPS)
        unused_rounds = (unsplit_blocks * splits - used) / sms * block.warps / _SATURATING_WARPS
        return rounds * (turns * block.turn_cost + _OUTSIDE_LOOP) + unused_rounds * _UNUSED_SPLIT

    merge = _MERGE + _MERGE_PER_SPLIT * splits if splits > 1 else 0
    all_long = cost(batch.blocks, batch.keys) + merge
    all_short = cost(batch.blocks, min(batch.keys, _SHORT_SEQUENCE)) + merge
    one_long = all_short + cost(ceil_div(batch.blocks, batch.sequences), batch.keys)
    return math.sqrt(all_long * math.sqrt(all_short * one_long)) * (_RAGGED_PENALTY if division.is_ragged(batch) else 1)
