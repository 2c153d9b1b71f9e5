"""The model: what a planned launch costs on a GPU, by its instructions, its bytes and its waves."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from support import loop_counts, sass, spy
from support.loop_counts import Counts

import jitcache
from jitcache.artifacts.artifact import metadata_of
from jitcache.emulator.limits import resident_blocks
from jitcache.runtime import devices
from jitcache.runtime.config import Launch

# The assumptions. They are near what GPGPU-Sim gave, and no GPU has confirmed them.
GAP_US = 3.5  # between two launches, with the second's ramp
BUSY = 0.80  # the share of its issue slots that a busy SM uses
MMA_BUSY = 0.55  # the same for its tensor cores
LONE_CLOCKS = 2.5  # for each instruction of a warp that has a scheduler to itself


class Gpu(NamedTuple):
    name: str
    sm: int
    multiprocessors: int
    gigahertz: float
    dram_gigabytes_per_second: int
    attainable: float  # the share of that bandwidth which a kernel can get; an assumption
    schedulers: int  # on one SM
    mma_flop_per_clock: int = 0  # on one SM, with float32 sums

    def dram_us(self, size: float) -> float:
        """The time for so many bytes at the nominal bandwidth."""
        return size / self.dram_gigabytes_per_second / 1e3

    def us(self, clocks: float) -> float:
        return clocks / self.gigahertz / 1e3


GPUS = (  # the PCIe cards
    P100 := Gpu("P100", 60, 56, 1.33, 732, 0.70, 2),
    P40 := Gpu("P40", 61, 30, 1.53, 347, 0.80, 4),
    V100 := Gpu("V100", 70, 80, 1.38, 898, 0.80, 4, 1024),
    T4 := Gpu("T4", 75, 40, 1.59, 320, 0.80, 4, 1024),
    Gpu("RTX 5090", 120, 170, 2.41, 1792, 0.85, 4, 512),
)


class Planned(NamedTuple):
    """A launch, with what its compiled kernel needs."""

    name: str
    params: dict[str, Any]
    grid: tuple[int, int, int]
    warps: int  # in a block
    resident: int  # blocks on one SM
    local_bytes: int
    cubin: bytes

    @classmethod
    def of(cls, launch: Launch, sm: int) -> "Planned":
        artifact, config = launch.kernel.compile(sm), launch.config
        metadata, threads = metadata_of(artifact), math.prod(config.block)
        used = metadata.resources
        resident = resident_blocks(sm, threads, used["registers"], used["shared_bytes"] + config.shared_bytes)
        shape = config.grid, math.ceil(threads / 32), resident
        return cls(launch.kernel.source.name, metadata.params, *shape, used["local_bytes"], artifact.cubin)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def turn(self) -> Counts:
        """One warp's turn of the main loop. Where only some warps convert weights, it is one that does."""
        return _counts(self.cubin)[0]

    @property
    def outside(self) -> int:
        return _counts(self.cubin)[1]


@functools.cache
def _counts(cubin: bytes) -> tuple[Counts, int]:
    code = sass.disassemble(cubin)
    return loop_counts.main_loop(code), loop_counts.outside_main_loop(code)


def blank(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """A tensor whose pages are never touched, so that real sizes cost nothing."""
    return torch.empty(shape, dtype=dtype)


def plan(gpu: Gpu, call: Callable[[], object]) -> list[Planned]:
    """The launches that a call would make on this GPU."""
    jitcache.configure(emulate=gpu.sm)
    devices.host().device().multiprocessors = gpu.multiprocessors
    with spy.planned() as launches:
        call()
    return [Planned.of(each, gpu.sm) for each in launches]


class Cost(NamedTuple):
    us: float  # modelled
    dram_us: float  # for its bytes, at the nominal bandwidth
    issue_us: float  # for the busiest SM's instructions, with no stall
    chain: float  # one warp's instructions
    outside: float  # the share of those that are outside the main loop
    waves: int
    wave_use: float  # its blocks, over the slots of all its waves


def cost(gpu: Gpu, launch: Planned, turns: float, dram_bytes: float, blocks: int | None = None) -> Cost:
    """The cost of a launch whose warps each take `turns` turns. `blocks` is the number that have work, if not all do.

    It takes the longest of four times: the DRAM's, the schedulers', the tensor cores', and that of one warp a wave.
    """
    blocks, slots = blocks or launch.blocks, launch.resident * gpu.multiprocessors
    chain, waves = turns * launch.turn["instructions"] + launch.outside, math.ceil(blocks / slots)
    warps = math.ceil(blocks / gpu.multiprocessors) * launch.warps  # on the busiest SM
    dram, issue = gpu.dram_us(dram_bytes), gpu.us(warps * chain / gpu.schedulers)
    mma = gpu.us(warps * turns * launch.turn["mma_flop"] / (gpu.mma_flop_per_clock or 1))
    longest = max(dram / gpu.attainable, issue / BUSY, mma / MMA_BUSY, gpu.us(waves * chain * LONE_CLOCKS))
    return Cost(GAP_US + longest, dram, issue, chain, launch.outside / chain, waves, blocks / (waves * slots))


def broken(subject: str, failures: Mapping[str, object]) -> Iterator[str]:
    """A sentence about the subject for each failure that holds."""
    return (f"{subject} {what}" for what, failed in failures.items() if failed)
