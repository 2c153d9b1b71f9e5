"""`warmup --upgrade`: the built-in kernels that take the place of those in the cache."""

from jitcache.aot.warmup import Job
from jitcache.artifacts import stores
from jitcache.artifacts.artifact import Metadata
from jitcache.artifacts.fetch import Destination
from jitcache.artifacts.successors import successor
from jitcache.compiler.target import Target
from jitcache.runtime.kernel import Kernel


def jobs() -> list[Job]:
    """For each built-in kernel in a tier that can be listed, its successor for the same target."""
    stored = (Metadata.of(hit.entry) for hit in stores.current().walk())
    return [
        Job(Kernel(source), Destination(Target.parse(each.wanted))) for each in stored if (source := successor(each))
    ]
