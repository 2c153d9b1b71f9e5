"""FlashInfer's norms and activations. `enable_pdl` only lets launches overlap, so any value gives the same."""

from jitcache.compat.flashinfer import activation, norm

__all__ = ["activation", "norm"]
