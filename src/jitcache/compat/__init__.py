"""Other libraries' call signatures over the built-in operators, and the redirect onto them."""

import importlib
from types import ModuleType

from jitcache.compat.hook import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    if name in ("flashinfer", "dropout_layer_norm", "sgl_kernel", "vllm"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
