"""Get a source's artifact for a target: from the cache, or by one compile."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jitcache import log, settings
from jitcache.artifacts import keys, stores
from jitcache.artifacts.artifact import Artifact, Metadata
from jitcache.cache.entry import Entry
from jitcache.cache.key import Key
from jitcache.cache.store import Hit, Query
from jitcache.compiler import choice as choosing
from jitcache.compiler.target import Target
from jitcache.compiler.toolchain import Release, Toolchain
from jitcache.errors import NotWarmedError, ToolchainError, UnsupportedDeviceError
from jitcache.templates.template import Source, label


class Destination(NamedTuple):
    """What a kernel is wanted for: a target that someone named, or a device that is here."""

    target: Target
    driver: Release | None = None
    device: str | None = None

    def __str__(self) -> str:
        return self.device or str(self.target)


def fetch(source: Source, destination: Destination) -> Artifact:
    wanted = _wanted(source, destination)
    subject = f"{source.name} for {destination}"
    # Code built for sm_90a serves an H100 as well as code for sm_90 does.
    targets = [wanted, wanted._replace(suffix="a"), wanted._replace(suffix="f")]
    targets = targets[: 3 if _takes_suffixed(wanted, destination) else 1]
    requests = tuple(keys.request(source, each) for each in targets)

    def usable(entry: Entry) -> bool:
        return choosing.loadable(Metadata.of(entry).release, not entry.blobs[0], destination.driver)

    store, on_miss = stores.current(), settings.current().on_miss
    # A build host and a node rarely have the same NVRTC. Where compiling is not an option, any will do.
    loose = Query(requests, None, usable, keys.kind(source))

    def forms() -> Iterator[tuple[Source, Query]]:
        yield source, loose
        if released := keys.released_form(source):
            yield released, loose._replace(requests=tuple(keys.request(released, each) for each in targets))

    def find(chosen: Toolchain | None) -> Hit | None:
        for form, query in forms():
            exact = keys.toolchains(form, chosen) if chosen else ()
            for toolchain in itertools.chain(exact, [] if chosen and on_miss == "compile" else [None]):
                if hit := store.find(query._replace(toolchain=toolchain)):
                    return hit
        return None

    try:
        choice = choosing.choose(wanted, destination.driver, subject)
    except ToolchainError:
        if hit := find(None):
            return Artifact(*hit)
        if on_miss == "error":
            raise NotWarmedError(_explain_miss(source, wanted, subject, requests[0])) from None
        raise
    if not (hit := find(choice.toolchain)):
        key = Key(requests[0], keys.toolchain(source, choice.toolchain), loose.kind)
        if on_miss == "error":
            raise NotWarmedError(_explain_miss(source, wanted, subject, key.request))
        if on_miss == "warn":
            log.warning(_explain_miss(source, wanted, subject, key.request))
        from jitcache.artifacts import building
        from jitcache.compiler import pool

        pool.prepare(choice.toolchain)
        build = functools.partial(building.build, key, source, wanted, choice, subject)
        query = loose._replace(toolchain=key.toolchain)
        hit = store.find_or_build(query, key, subject, settings.current().lock_timeout, build)
    artifact = Artifact(*hit)
    if artifact.target.sm != wanted.sm:
        form = "a cubin" if artifact.cubin else "PTX, which the driver compiles,"
        log.warn_once(wanted, f"no usable NVRTC knows {wanted}, so it gets {form} for {artifact.target}.")
    return artifact


def _wanted(source: Source, destination: Destination) -> Target:
    target = destination.target
    if target.sm < source.min_sm:
        raise UnsupportedDeviceError(
            f"{source.name} needs sm_{source.min_sm} or later (its min_sm), so it cannot run on {destination}."
        )
    if source.arch_specific and target.sm >= 90 and not target.suffix:
        return target._replace(suffix="a")
    return target


def _takes_suffixed(wanted: Target, destination: Destination) -> bool:
    return destination.device is not None and wanted.sm >= 90 and not wanted.suffix


def _explain_miss(source: Source, wanted: Target, subject: str, request: str) -> str:
    from jitcache.artifacts import misses

    why = misses.explain(stores.current(), source, wanted, request)
    return f"{subject} was not warmed: {label(source)} is not in the cache.\n  {why}"
