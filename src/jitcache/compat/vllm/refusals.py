"""Refuse, by name, every kernel that is left in a binary that cannot run.

Most of vLLM's ops do not check their launch, so without this their results would be uninitialised memory.
"""

import functools
import importlib
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from jitcache.compat import switch
from jitcache.compat.vllm.survey import Survey
from jitcache.errors import UnsupportedDeviceError

_LAUNCH_NO_KERNEL = ("_C::weak_ref_tensor", "_C_cache_ops::swap_blocks")  # a view, and a cudaMemcpyAsync


def install(found: Survey) -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for module in found.unusable:
        importlib.import_module(f"vllm.{module}")  # it defines the ops
        prefix = module.rpartition(".")[2].removesuffix("_stable_libtorch")  # of `_C`, `_C_cache_ops` and so on
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            is_replaced = has_kernel(name, "BackendSelect")
            if name.startswith((f"{prefix}::", f"{prefix}_")) and not is_replaced and name not in _LAUNCH_NO_KERNEL:
                switch.intercept(_op(name), _has_data, functools.partial(_refuse, name))


def _op(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _has_data(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """vLLM's compiler passes trace many ops on meta tensors that the model never runs."""
    return not any(each.is_meta for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor))


def _refuse(name: str, /, *arguments: object, **keywords: object) -> NoReturn:
    raise UnsupportedDeviceError(
        f"this model needs vLLM's op {name}, which cannot run here, and jitcache has no other."
    )
