"""Cache entries as the commands report them."""

from collections.abc import Iterator
from typing import Any

from jitcache.artifacts import stores
from jitcache.artifacts.artifact import RESOURCES
from jitcache.cache.entry import KERNEL
from jitcache.cache.store import Hit

SHORT_KEY = 12

# Every kind has a kernel's fields, so that a script which reads them can go through any cache.
_NO_CODE: dict[str, Any] = {"params": {}, "options": [], "compiler": "", "signature": [], "cubin_bytes": 0}
_NO_CODE |= dict.fromkeys(RESOURCES)


def stored() -> Iterator[Hit]:
    return stores.current().walk()


def summary(hit: Hit) -> dict[str, Any]:
    key = hit.entry.key
    return {"key": str(key), "kind": key.kind, "origin": hit.origin, **_NO_CODE, **stores.describe(hit.entry)}


def rows(summaries: list[dict[str, Any]]) -> list[list[str]]:
    return [[each["key"][:SHORT_KEY], each["target"], each["origin"], each["name"], title(each)] for each in summaries]


def title(summary: dict[str, Any]) -> str:
    return str(summary["entry"]) if summary["kind"] == KERNEL else f"{summary['kind']}: {summary['entry']}"
