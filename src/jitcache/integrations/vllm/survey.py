"""Which parts of a vLLM cannot run on a GPU, or have no tensor cores there."""

import glob
import os
from typing import NamedTuple

from jitcache.artifacts.fetch import Destination
from jitcache.doctor import binaries, verdicts

_TRITON_TENSOR_CORES = 80  # also the first SM of vLLM's FlashAttention
_INDUCTOR = 70


class Survey(NamedTuple):
    """For each part, why it is to be swapped, or None."""

    attention: str | None
    ops: str | None  # with the quantised linear layers, which are in the same binary
    routing: str | None
    experts: str | None
    pascal: str | None


def survey(folder: str, where: Destination, is_forced: bool) -> Survey:
    sm = where.target.sm

    def cannot_run(pattern: str) -> str | None:
        for path in glob.glob(os.path.join(glob.escape(folder), pattern)):
            verdict = verdicts.judge(binaries.read(path).units, where)
            if not verdict.runs:
                return f"{os.path.basename(path)} cannot run ({verdict.reason})"
        return None

    forced = "--force asks for it" if is_forced else None
    slow = "vLLM's own has no tensor cores here" if sm < _TRITON_TENSOR_CORES else None
    # vLLM takes FlashAttention 3 on Hopper, and kernels that it compiles itself on sm_10x.
    attention = {9: "_vllm_fa3_C*.so", 10: None}.get(sm // 10, "_vllm_fa2_C*.so")
    routing = cannot_run("_moe_C*.so") or forced
    return Survey(
        attention=slow or (attention and cannot_run(f"vllm_flash_attn/{attention}")) or forced,
        ops=cannot_run("_C_stable_libtorch*.so") or forced,
        routing=routing,
        experts=routing or slow,
        pascal="Inductor and Triton's atomics need sm_70" if sm < _INDUCTOR else None,
    )
