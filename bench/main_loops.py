"""The main loops of the kernels that real calls select, against their limits. These are counts, and not speeds."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import harness
import torch
from support import loop_counts, sass, spy
from support.loop_counts import Counts

import jitcache
from jitcache import ops
from jitcache.artifacts.artifact import metadata_of
from jitcache.emulator.limits import resident_blocks
from jitcache.runtime import devices
from jitcache.runtime.config import Launch

# The most instructions for 4096 FLOP, with many tokens.
ATTENTION_LIMITS = {61: 100, 70: 20, 75: 11, 80: 4.5, 89: 4.5, 120: 4.5}
GEMM_LIMITS = {61: 130, 70: 24, 75: 16, 80: 8, 89: 8, 120: 8}
NATIVE_FP8_LIMIT, NATIVE_FP8_SHARED_BYTES_PER_KFLOP = 4, 45
LEAST_WARPS = 8  # on an SM, from sm_80
LEAST_DRAM_SHARE = 0.8  # with one token

WIDTH, MIDDLE, HEADS, KV_HEADS, HEAD_SIZE = 2560, 9728, 32, 8, 128  # Qwen3-4B's
MANY_TOKENS, PAGE, GROUP = 2048, 16, 128
FP8 = torch.float8_e4m3fn

# The pipes that take a warp's instruction more slowly than a scheduler can issue it.
_FP32 = ("FFMA", "FMUL", "FADD", "FMUL32I", "FADD32I", "IMAD")
_INTEGER = (
    "LOP3",
    "PRMT",
    "SHF",
    "SHL",
    "SHR",
    "BFE",
    "IADD3",
    "LEA",
    "ISETP",
    "FSETP",
    "SEL",
    "FSEL",
    "FMNMX",
    "IMNMX",
)
_SPECIAL = ("MUFU", "F2F", "I2F", "F2I")


class Gpu(NamedTuple):
    """Nominal figures, at the boost clock."""

    sm: int
    multiprocessors: int
    gigahertz: float
    dram_gigabytes_per_second: int
    schedulers: int  # this and the rest are for one SM
    fp32_lanes: int
    special_lanes: int
    mma_flop_per_clock: int = 0

    def clocks(self, turn: Counts) -> dict[str, float]:
        """How long one warp's turn occupies each part of an SM."""

        def pipe(opcodes: Sequence[str], lanes: int) -> float:
            return sum(turn[each] for each in opcodes) * 32 / lanes

        return {
            "issue": turn["instructions"] / self.schedulers,
            "FP32": pipe(_FP32, self.fp32_lanes),
            "integer": pipe(_INTEGER, 16 * self.schedulers),
            "conversion": pipe(_SPECIAL, self.special_lanes),
            "tensor cores": turn["mma_flop"] and turn["mma_flop"] / self.mma_flop_per_clock,
            "shared memory": turn["shared_bytes"] / 128,
        }


GPUS = {
    "P100": Gpu(60, 56, 1.48, 732, schedulers=2, fp32_lanes=64, special_lanes=16),
    "P40": Gpu(61, 30, 1.53, 346, schedulers=4, fp32_lanes=128, special_lanes=32),
    "V100": Gpu(70, 80, 1.53, 900, schedulers=4, fp32_lanes=64, special_lanes=16, mma_flop_per_clock=1024),
    "T4": Gpu(75, 40, 1.59, 320, schedulers=4, fp32_lanes=64, special_lanes=16, mma_flop_per_clock=1024),
    "A100": Gpu(80, 108, 1.41, 1555, schedulers=4, fp32_lanes=64, special_lanes=16, mma_flop_per_clock=2048),
}


def blank(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """Its pages are never touched, so real sizes cost nothing."""
    return torch.empty(shape, dtype=dtype)


def attention(tokens: int) -> None:
    keys = max(tokens, 1024)
    cache, table = blank(keys // PAGE, PAGE, KV_HEADS, HEAD_SIZE), blank(1, keys // PAGE, dtype=torch.int32)
    q, ends, used = blank(tokens, HEADS, HEAD_SIZE), blank(2, dtype=torch.int32), blank(1, dtype=torch.int32)
    ops.flash_attn_varlen_func(q, cache, cache, tokens, ends, keys, seqused_k=used, block_table=table, causal=True)


def experts(dtype: torch.dtype, tokens: int) -> None:
    weights = blank(8, 2 * MIDDLE, WIDTH, dtype=dtype), blank(8, WIDTH, MIDDLE, dtype=dtype)
    scales = dict.fromkeys(("w1_scale", "w2_scale"), torch.ones(8)) if dtype == FP8 else {}
    ops.fused_experts(blank(tokens, WIDTH), *weights, blank(tokens, 2), blank(tokens, 2, dtype=torch.int32), **scales)


def linear(format: str, tokens: int) -> None:
    """The down projection, which has the fewest columns to fill a GPU with."""
    if format == "fp8":
        tensors = {"weight": blank(WIDTH, MIDDLE, dtype=FP8), "weight_scale": torch.ones(WIDTH, 1)}
    else:
        packed = blank(WIDTH, MIDDLE // 8, dtype=torch.int32)
        tensors = {"weight_packed": packed, "weight_scale": blank(WIDTH, MIDDLE // GROUP)}
    ops.quantized_linear(blank(tokens, MIDDLE), jitcache.quantized_weight(format, **tensors))


class Workload(NamedTuple):
    call: Callable[[int], None]  # takes the number of tokens
    limits: dict[int, float]
    weight_bits: int | None = None  # of a GEMM


WORKLOADS = {
    "attention": Workload(attention, ATTENTION_LIMITS),
    "float16 experts": Workload(functools.partial(experts, torch.float16), GEMM_LIMITS, 16),
    "FP8 experts": Workload(functools.partial(experts, FP8), GEMM_LIMITS, 8),
    "4-bit linear": Workload(functools.partial(linear, "compressed-tensors"), GEMM_LIMITS, 4),
    "FP8 linear": Workload(functools.partial(linear, "fp8"), GEMM_LIMITS, 8),
}
_MULTIPLYING = ("attention", "attention_decode", "grouped_gemm", "quantized_linear")


class MainLoop(NamedTuple):
    turn: Counts
    params: dict[str, object]
    blocks: int
    warps_per_sm: int
    local_bytes: int

    @classmethod
    def of(cls, launch: Launch, sm: int) -> "MainLoop":
        artifact, config = launch.kernel.compile(sm), launch.config
        metadata, threads = metadata_of(artifact), math.prod(config.block)
        used = metadata.resources
        resident = resident_blocks(sm, threads, used["registers"], used["shared_bytes"] + config.shared_bytes)
        turn = loop_counts.main_loop(sass.disassemble(artifact.cubin))
        return cls(turn, metadata.params, math.prod(config.grid), resident * threads // 32, used["local_bytes"])

    def per_flop(self, name: str) -> float:
        return self.turn[name] / loop_counts.flop(self.turn)

    def dram_bytes(self, weight_bits: int | None) -> float:
        """Of a turn's loads, the keys and values or the weights. A GEMM's 16-bit input stays in the caches."""
        if weight_bits is None:
            return self.turn["vector_load_bytes"]
        weights, inputs = self.params["BlockN"] * weight_bits, self.params["BlockM"] * 16
        return self.turn["vector_load_bytes"] * weights / (weights + inputs)


def main_loop(workload: Workload, tokens: int, sm: int, multiprocessors: int = 132) -> MainLoop:
    """That of the call's last kernel that multiplies. The call is planned, and nothing is launched."""
    jitcache.configure(emulate=sm)
    devices.host().device().multiprocessors = multiprocessors
    with spy.planned() as planned:
        workload.call(tokens)
    return MainLoop.of([each for each in planned if each.kernel.source.name in _MULTIPLYING][-1], sm)


class Row(NamedTuple):
    cells: list[object]
    problems: list[str]


def many_tokens(name: str, sm: int) -> Row:
    loop = main_loop(WORKLOADS[name], MANY_TOKENS, sm)
    instructions, shared = 4096 * loop.per_flop("instructions"), 1000 * loop.per_flop("shared_bytes")
    is_native = bool(loop.turn["QMMA"])
    limit = NATIVE_FP8_LIMIT if is_native else WORKLOADS[name].limits[sm]
    failures = {
        f"takes {instructions:.2f} instructions for 4096 FLOP, over {limit}": instructions > limit,
        f"moves {shared:.1f} shared bytes for each kFLOP": is_native and shared > NATIVE_FP8_SHARED_BYTES_PER_KFLOP,
        f"has only {loop.warps_per_sm} warps on an SM": sm >= 80 and loop.warps_per_sm < LEAST_WARPS,
        "spills": loop.local_bytes,
    }
    cells = [name, f"sm_{sm}", f"{instructions:.1f}", limit, f"{shared:.0f}", loop.warps_per_sm, loop.local_bytes]
    return Row(cells, [f"{name} on sm_{sm} {what}" for what, failed in failures.items() if failed])


def one_token(name: str, model: str) -> Row:
    """A ceiling: it takes every load to be free of latency, and leaves out all that is not in the main loop."""
    workload, gpu = WORKLOADS[name], GPUS[model]
    loop = main_loop(workload, 1, gpu.sm, gpu.multiprocessors)
    busiest, clocks = max(gpu.clocks(loop.turn).items(), key=lambda each: each[1])
    consumed = loop.dram_bytes(workload.weight_bits) / clocks * gpu.gigahertz * gpu.multiprocessors
    share = consumed / gpu.dram_gigabytes_per_second
    failures = {
        f"can use only {share:.0%} of the DRAM's bandwidth": share < LEAST_DRAM_SHARE,
        f"launches only {loop.blocks} blocks": loop.blocks < gpu.multiprocessors,
        "spills": loop.local_bytes,
    }
    cells = [name, model, f"{share:.0%}", busiest, loop.blocks, loop.warps_per_sm]
    return Row(cells, [f"{name} at one token on the {model} {what}" for what, failed in failures.items() if failed])


def report(sms: Sequence[int]) -> Iterator[str]:
    """Print the tables for these SMs, and yield each limit that is broken."""
    many = [many_tokens(name, sm) for name, each in WORKLOADS.items() for sm in sms if sm in each.limits]
    header = ["Instructions per 4096 FLOP", "Limit", "Shared bytes per kFLOP", "Warps per SM", "Local bytes"]
    harness.table(["Many tokens", "SM", *header], [row.cells for row in many])
    one = [one_token(name, model) for name in WORKLOADS for model, gpu in GPUS.items() if gpu.sm in sms]
    header = ["Ceiling, over the DRAM's bandwidth", "Set by", "Blocks", "Warps per SM"]
    harness.table(["One token", "GPU", *header], [row.cells for row in one])
    yield from (problem for row in many + one for problem in row.problems)


if __name__ == "__main__":
    sys.exit("\n".join(report([int(each) for each in sys.argv[1:]] or [60, *GEMM_LIMITS])) or None)
