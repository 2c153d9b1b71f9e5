"""CUDA kernels compiled for the GPU you have, cached for every rank."""

import importlib
from types import ModuleType

from jitcache import ops
from jitcache.api.lookup import from_source, get
from jitcache.api.warming import warmup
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
from jitcache.runtime.arrays import pointer
from jitcache.settings import configure

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "CompileError",
    "JitCacheError",
    "LaunchError",
    "NoDeviceError",
    "NotWarmedError",
    "TemplateError",
    "ToolchainError",
    "UnsupportedDeviceError",
    "configure",
    "from_source",
    "get",
    "ops",
    "pointer",
    "stats",
    "warmup",
]


def __getattr__(name: str) -> ModuleType:
    if name == "emulator":  # it imports NumPy, which nothing else needs
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
