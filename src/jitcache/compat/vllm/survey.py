"""Which parts of a vLLM cannot run on a GPU, or have no tensor cores there."""

import glob
import os
from typing import NamedTuple

from jitcache import binaries
from jitcache.artifacts.fetch import Destination
from jitcache.binaries import verdicts

_TRITON_TENSOR_CORES = 80  # also the first SM of vLLM's FlashAttention
_INDUCTOR = 70
_OPS, _MOE_OPS = "_C_stable_libtorch", "_moe_C_stable_libtorch"
_FLASH_ATTENTION_2, _FLASH_ATTENTION_3 = "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"


class Survey(NamedTuple):
    """For each part, why it is to be swapped, or None."""

    attention: str | None
    ops: str | None  # with the quantised linear layers, which are in the same binary
    routing: str | None
    experts: str | None
    pascal: str | None
    unusable: tuple[str, ...]  # the extension modules that cannot run, by their names under `vllm.`


def survey(folder: str, where: Destination, is_forced: bool) -> Survey:
    sm = where.target.sm

    def cannot_run(module: str) -> str | None:
        for path in glob.glob(os.path.join(glob.escape(folder), *module.split(".")) + ".*so"):
            verdict = verdicts.judge(binaries.read(path).units, where)
            if not verdict.runs:
                return f"{os.path.basename(path)} cannot run ({verdict.reason})"
        return None

    # vLLM takes FlashAttention 3 on Hopper, and kernels that it compiles itself on sm_10x.
    attention = {9: _FLASH_ATTENTION_3, 10: None}.get(sm // 10, _FLASH_ATTENTION_2)
    reasons = {module: module and cannot_run(module) for module in (attention, _OPS, _MOE_OPS)}
    forced = "--force asks for it" if is_forced else None
    slow = "vLLM's own has no tensor cores here" if sm < _TRITON_TENSOR_CORES else None
    routing = reasons[_MOE_OPS] or forced
    return Survey(
        attention=slow or reasons[attention] or forced,
        ops=reasons[_OPS] or forced,
        routing=routing,
        experts=routing or slow,
        pascal="Inductor and Triton's atomics need sm_70" if sm < _INDUCTOR else None,
        unusable=tuple(module for module, why in reasons.items() if module and why),
    )
