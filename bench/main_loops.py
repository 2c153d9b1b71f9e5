"""The main loops of the kernels that real calls select, against their limits. These are counts, and not speeds."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import harness
import torch
from roofline.linear import MOST_DP2A_INSTRUCTIONS
from roofline.model import GPUS, Planned, blank, broken, plan
from support import loop_counts

import jitcache
from jitcache import ops

# The most instructions for 4096 FLOP, with many tokens.
ATTENTION_LIMITS = {61: 100, 70: 20, 75: 11, 80: 4.5, 89: 4.5, 120: 4.5}
GEMM_LIMITS = {61: 130, 70: 24, 75: 16, 80: 8, 89: 8, 120: 8}
NATIVE_FP8_LIMIT, NATIVE_FP8_SHARED_BYTES_PER_KFLOP = 4, 45
LEAST_WARPS = 8  # on an SM, from sm_80

WIDTH, MIDDLE, HEADS, KV_HEADS, HEAD_SIZE = 2560, 9728, 32, 8, 128  # Qwen3-4B's
MANY_TOKENS, PAGE, GROUP = 2048, 16, 128
FP8 = torch.float8_e4m3fn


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


WORKLOADS = {
    "attention": Workload(attention, ATTENTION_LIMITS),
    "float16 experts": Workload(functools.partial(experts, torch.float16), GEMM_LIMITS),
    "FP8 experts": Workload(functools.partial(experts, FP8), GEMM_LIMITS),
    "4-bit linear": Workload(
        functools.partial(linear, "compressed-tensors"), GEMM_LIMITS | {61: MOST_DP2A_INSTRUCTIONS}
    ),
    "FP8 linear": Workload(functools.partial(linear, "fp8"), GEMM_LIMITS),
}
_MULTIPLYING = ("attention", "attention_decode", "grouped_gemm", "quantized_linear")


def product(workload: Workload, sm: int) -> Planned:
    """The last launch that multiplies, in a call with many tokens. Its main loop depends on no more than the SM."""
    launches = plan(GPUS[-1]._replace(sm=sm), lambda: workload.call(MANY_TOKENS))
    return [each for each in launches if each.name in _MULTIPLYING][-1]


class Row(NamedTuple):
    cells: list[object]
    problems: list[str]


def many_tokens(name: str, sm: int) -> Row:
    launch = product(WORKLOADS[name], sm)
    turn, flop, warps = launch.turn, loop_counts.flop(launch.turn), launch.resident * launch.warps
    instructions, shared = 4096 * turn["instructions"] / flop, 1000 * turn["shared_bytes"] / flop
    is_native = bool(turn["QMMA"])
    limit = NATIVE_FP8_LIMIT if is_native else WORKLOADS[name].limits[sm]
    failures = {
        f"takes {instructions:.2f} instructions for 4096 FLOP, over {limit}": instructions > limit,
        f"moves {shared:.1f} shared bytes for each kFLOP": is_native and shared > NATIVE_FP8_SHARED_BYTES_PER_KFLOP,
        f"has only {warps} warps on an SM": sm >= 80 and warps < LEAST_WARPS,
        "spills": launch.local_bytes,
    }
    cells = [name, f"sm_{sm}", f"{instructions:.1f}", limit, f"{shared:.0f}", warps, launch.local_bytes]
    return Row(cells, list(broken(f"{name} on sm_{sm}", failures)))


def report(sms: Sequence[int]) -> Iterator[str]:
    """Print the table for these SMs, and yield each limit that is broken."""
    rows = [many_tokens(name, sm) for name, each in WORKLOADS.items() for sm in sms if sm in each.limits]
    header = ["Instructions per 4096 FLOP", "Limit", "Shared bytes per kFLOP", "Warps per SM", "Local bytes"]
    harness.table(["Many tokens", "SM", *header], [row.cells for row in rows])
    yield from (problem for row in rows for problem in row.problems)


if __name__ == "__main__":
    sys.exit("\n".join(report([int(each) for each in sys.argv[1:]] or list(GEMM_LIMITS))) or None)
