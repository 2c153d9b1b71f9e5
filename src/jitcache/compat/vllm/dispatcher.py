"""vLLM's ops in torch's dispatcher: norms, activations, rotary and the KV write."""

from collections.abc import Callable, Mapping
from typing import Any

import vllm
from vllm import _custom_ops
from vllm.platforms import current_platform

from jitcache.compat import signatures, switch
from jitcache.compat import vllm as ours
from jitcache.compat.catalogue import VLLM_OPS
from jitcache.compat.vllm.survey import Survey


def install(found: Survey) -> None:
    replacements = {name: getattr(ours, name.partition("::")[2]) for name in (*VLLM_OPS, "_C::rotary_embedding_out")}
    replacements["_C::apply_repetition_penalties_"] = _custom_ops.apply_repetition_penalties_torch
    replace(replacements)
    type(current_platform).use_custom_allreduce = classmethod(lambda cls: False)  # NCCL takes over


def replace(replacements: Mapping[str, Callable[..., Any]]) -> None:
    for name, function in replacements.items():
        if not switch.attach(vllm, name, function, lambda ordinal: True):
            raise signatures.DriftError(f"it has no op {name}")
