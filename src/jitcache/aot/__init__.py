"""Building ahead of time: warmup, from names, manifests, model configurations and older caches."""
