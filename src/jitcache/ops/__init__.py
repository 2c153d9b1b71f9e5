"""The built-in operators."""

from jitcache.ops.norm import rmsnorm

__all__ = ["rmsnorm"]
