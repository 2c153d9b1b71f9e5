"""vLLM's ops in torch's dispatcher: norms, activations, rotary and the KV write."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import vllm
from vllm import _custom_ops
from vllm.platforms import current_platform

from jitcache.compat import hook, signatures, switch
from jitcache.compat import vllm as ours
from jitcache.compat.catalogue import VLLM_OPS
from jitcache.errors import UnsupportedDeviceError
from jitcache.integrations.vllm.survey import Survey


def install(found: Survey) -> None:
    replacements = {name: getattr(ours, name.partition("::")[2]) for name in (*VLLM_OPS, "_C::rotary_embedding_out")}
    replacements["_C::apply_repetition_penalties_"] = _custom_ops.apply_repetition_penalties_torch
    replace("_C", replacements)
    type(current_platform).use_custom_allreduce = classmethod(lambda cls: False)  # NCCL takes over


def replace(namespace: str, replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Where their binary cannot run, its other kernels then fail by name, as vLLM's start-up tries the model."""
    for name, function in replacements.items():
        if not switch.attach(vllm, name, function, _always):
            raise signatures.DriftError(f"it has no op {name}")
    for schema in [] if hook.is_forced() else torch._C._jit_get_all_schemas():
        is_kernel = schema.name.startswith(f"{namespace}::") and schema.is_mutable and not schema.overload_name
        if is_kernel and schema.name not in replacements:
            switch.attach(vllm, schema.name, functools.partial(_refuse, schema.name), _always)


def _always(ordinal: int) -> bool:
    return True


def _refuse(name: str, /, *arguments: object, **keywords: object) -> None:
    raise UnsupportedDeviceError(
        f"this model needs vLLM's op {name}, which cannot run here, and jitcache has no other."
    )
