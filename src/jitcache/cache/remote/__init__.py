"""The remote tier, which gives one compile across nodes. Its backend is chosen by the URL's scheme."""

from collections.abc import Callable

from jitcache.cache.remote.backend import Backend, Misconfigured
from jitcache.cache.remote.redis import Redis
from jitcache.cache.remote.s3 import S3
from jitcache.cache.remote.tier import Remote

__all__ = ["Remote", "open_remote"]

_BACKENDS: dict[str, Callable[[str], Backend]] = {"redis": Redis, "rediss": Redis, "s3": S3}


def open_remote(url: str) -> Remote:
    """Make the tier for a URL. Its client is not imported, and nothing is sent, until the first request."""
    try:
        if (scheme := url.partition("://")[0]) not in _BACKENDS:
            raise ValueError("it must be redis://, rediss:// or s3://")
        backend = _BACKENDS[scheme](url)
    except ValueError as error:
        return Remote(Misconfigured(str(error)))
    return Remote(backend)
