"""What a multiprocessor of each SM can hold, and so how many blocks run on it at once."""

from jitcache.compiler import gpus
from jitcache.driver_api import PORTABLE_CLUSTER_BLOCKS, REGISTERS_PER_BLOCK
from jitcache.emulator.ptx import round_up
from jitcache.emulator.values import WARP

MULTIPROCESSORS = 4  # few, so that a grid which is sized to fill the GPU runs quickly
FIRST_COOPERATIVE_SM = 60
FIRST_CLUSTER_SM = FIRST_PDL_SM = 90

# Resident warps and blocks, where they are not 64 and 32.
_RESIDENT = {75: (32, 16)} | dict.fromkeys((86, 87, 88), (48, 16)) | dict.fromkeys((89, 101, 110, 120, 121), (48, 24))
_EARLY_SHARED_KIB = {50: 64, 52: 96, 53: 64, 60: 64, 61: 96, 62: 64}  # where no one block can have it all


def warps_by_registers(registers: int, files: int = 4) -> int:
    """Registers are handed out to warps 256 at a time, from equal register files."""
    return REGISTERS_PER_BLOCK // files // round_up(max(registers, 1) * WARP, 256) * files


def resident_blocks(sm: int, threads: int, registers: int, shared_bytes: int) -> int:
    warps, blocks = _RESIDENT.get(sm, (64, 32))
    warps = min(warps, warps_by_registers(registers, files=2 if sm == 60 else 4))
    reserved, granule = (1024, 128) if sm >= 80 else (0, 256)  # the driver keeps some of each block's for itself
    capacity = 1024 * _EARLY_SHARED_KIB[sm] if sm in _EARLY_SHARED_KIB else gpus.shared_memory_limit(sm) + reserved
    if needed := round_up(shared_bytes + reserved, granule):
        blocks = min(blocks, capacity // needed)
    return min(blocks, warps * WARP // round_up(threads, WARP))


def cluster_blocks(sm: int, non_portable: bool) -> int:
    """The most blocks in a cluster."""
    if sm < FIRST_CLUSTER_SM:
        return 0
    return 16 if non_portable and sm in (90, 100, 103) else PORTABLE_CLUSTER_BLOCKS
