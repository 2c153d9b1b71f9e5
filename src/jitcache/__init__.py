"""CUDA kernels compiled for the GPU you have, cached for every rank."""

import importlib
from typing import TYPE_CHECKING

from jitcache import ops
from jitcache.artifacts.artifact import Artifact
from jitcache.artifacts.stores import add_prebuilt
from jitcache.counters import snapshot as stats
from jitcache.errors import (
    ArgumentError,
    CompileError,
    JitCacheError,
    LaunchError,
    NoDeviceError,
    NotWarmedError,
    TemplateError,
    ToolchainError,
    UnsupportedDeviceError,
)
from jitcache.lookup import from_source, get, module
from jitcache.runtime.kernel import Kernel
from jitcache.runtime.module import Module
from jitcache.settings import configure, freeze

if TYPE_CHECKING:
    from jitcache import compat as compat
    from jitcache import emulator as emulator
    from jitcache.aot.warmup import warmup
    from jitcache.integrations import custom_op, patch
    from jitcache.ops.framework.operator import Operator
    from jitcache.ops.weights import quantized_weight
    from jitcache.runtime.arrays import pointer
    from jitcache.runtime.devices import device
    from jitcache.tuning.autotune import autotune

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "Artifact",
    "CompileError",
    "JitCacheError",
    "Kernel",
    "LaunchError",
    "Module",
    "NoDeviceError",
    "NotWarmedError",
    "Operator",
    "TemplateError",
    "ToolchainError",
    "UnsupportedDeviceError",
    "add_prebuilt",
    "autotune",
    "configure",
    "custom_op",
    "device",
    "freeze",
    "from_source",
    "get",
    "module",
    "ops",
    "patch",
    "pointer",
    "quantized_weight",
    "stats",
    "warmup",
]


# Imported on first use, since a warm start needs none of them.
_LAZY = {
    "Operator": "ops.framework.operator",
    "quantized_weight": "ops.weights",
    "custom_op": "integrations",
    "patch": "integrations",
    "warmup": "aot.warmup",
    "pointer": "runtime.arrays",
    "device": "runtime.devices",
    "autotune": "tuning.autotune",
    "compat": "compat",
    "emulator": "emulator",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_LAZY[name]}")
        return globals().setdefault(name, getattr(home, name, home))
