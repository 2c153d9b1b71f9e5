"""Stand in front of another library's function, and decide for each device, at its first call, whose kernel runs."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jitcache import log
from jitcache.compat.catalogue import Redirect
from jitcache.doctor import binaries, verdicts
from jitcache.runtime import devices, platform
from jitcache.tracing import untraced

_deciders: dict[str, Callable[[int], bool]] = {}
_libraries: list[Any] = []  # a registration lasts as long as its library


def apply(redirect: Redirect, module: ModuleType, is_forced: Callable[[], bool]) -> None:
    ours = importlib.import_module(f"jitcache.compat.{redirect.ours}")
    for function in redirect.functions:
        namespace, _, name = function.rpartition("::")
        label = f"torch.ops.{namespace}.{name}" if namespace else f"{redirect.module}.{name}"
        _deciders[label] = functools.cache(functools.partial(_decide, redirect, module, name, label, is_forced))
        if namespace:
            _override(namespace, name, label, getattr(ours, name))
        elif hasattr(module, name):
            _replace(module, name, label, getattr(ours, name))


def _decide(
    redirect: Redirect, module: ModuleType, name: str, label: str, is_forced: Callable[[], bool], ordinal: int
) -> bool:
    device = devices.host().device(ordinal)
    why = "it was forced" if is_forced() else None
    if not why and device.sm < redirect.min_sm:
        why = f"its own starts at sm_{redirect.min_sm}"
    if not why and (path := redirect.binary(module, name)) and (units := binaries.read(path).units):
        verdict = verdicts.judge(units, device.destination)
        why = None if verdict.verdict in ("ok", "ptx") else f"{path} cannot run there: {verdict.reason}"
    if why:
        log.warn_once((label, ordinal), f"{label} now runs jitcache's kernel on {device}, because {why}.")
    return bool(why)


@untraced
def _is_swapped(label: str, ordinal: int) -> bool:
    return _deciders[label](ordinal)


@untraced
def _host_memory_is_device_memory() -> bool:
    return platform.choose().uses_host_memory


def _swaps(label: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether a call goes to our kernel, by its first tensor's device. torch.compile keeps the answer."""
    torch = sys.modules["torch"]
    tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor)]
    if tensors and tensors[0].is_cuda:
        return _is_swapped(label, tensors[0].device.index)
    if not tensors or tensors[0].is_meta or not _host_memory_is_device_memory():
        return False
    if torch.compiler.is_dynamo_compiling():
        return _is_swapped(label, 0)
    return _is_swapped(label, devices.host().driver.device_holding(tensors[0].data_ptr()) or 0)


def _replace(module: ModuleType, name: str, label: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(module, name)

    @functools.wraps(theirs)
    def switch(*arguments: Any, **keywords: Any) -> Any:
        return (ours if _swaps(label, arguments, keywords) else theirs)(*arguments, **keywords)

    # Modules that were imported earlier may hold it under their own names.
    for holder in list(sys.modules.values()):
        if isinstance(holder, ModuleType):
            for alias in [alias for alias, value in vars(holder).copy().items() if value is theirs]:
                setattr(holder, alias, switch)


def _override(namespace: str, name: str, label: str, ours: Callable[..., Any]) -> None:
    """Intercept a torch op at BackendSelect, which comes just before its CUDA kernel and leaves that reachable."""
    torch = sys.modules["torch"]
    if not hasattr(getattr(torch.ops, namespace), name):
        return
    op = getattr(getattr(torch.ops, namespace), name).default
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

    def switch(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if _swaps(label, arguments, keywords):
            with torch.no_grad():
                return ours(*arguments, **keywords)
        return op.redispatch(keys & below, *arguments, **keywords)

    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, switch, "BackendSelect", with_keyset=True)
