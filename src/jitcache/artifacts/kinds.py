"""What differs between the kinds of entry, for the store and for the commands that handle them all."""

import importlib
from typing import Any, Protocol

from jitcache.cache.entry import KERNEL, MODULE, TRITON, TUNING, Entry

# Imported on first use, since a warm start meets only one.
_MODULES = {KERNEL: "artifact", MODULE: "artifact", TUNING: "tunings", TRITON: "triton_groups"}


class Kind(Protocol):
    """What each of those modules has."""

    def validate(self, entry: Entry) -> None:
        """Raise DamagedError unless the metadata makes sense. Every look-up runs this."""

    def describe(self, entry: Entry) -> dict[str, Any]:
        """What `list` and `show` print. It has at least a `name`, an `entry` and a `target`."""


def validate(entry: Entry) -> None:
    _kind_of(entry).validate(entry)


def describe(entry: Entry) -> dict[str, Any]:
    return _kind_of(entry).describe(entry)


def _kind_of(entry: Entry) -> Kind:
    return importlib.import_module(f"jitcache.artifacts.{_MODULES[entry.key.kind]}")
