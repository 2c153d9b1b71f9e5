"""Triton's kernels in jitcache's tiers: TRITON_CACHE_MANAGER=jitcache.compat.triton:CacheManager."""

from jitcache.compat.triton.manager import CacheManager

__all__ = ["CacheManager"]
