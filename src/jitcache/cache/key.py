"""A key: one digest of what was asked for, and one of the toolchain that built it."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

PATTERN = r"[0-9a-f]{64}-[0-9a-f]{64}"

# Each kind has its own directory and key prefix, so that a release never meets a kind that it does not know.
KINDS = KERNEL, MODULE, TUNING, TRITON = "kernel", "module", "tuning", "triton"
COMPILED = KERNEL, MODULE  # those that NVRTC builds


class Key(NamedTuple):
    request: str
    toolchain: str
    kind: str = KERNEL

    def __str__(self) -> str:
        return f"{self.request}-{self.toolchain}"

    @classmethod
    def parse(cls, text: str, kind: str = KERNEL) -> "Key":
        request, _, toolchain = text.partition("-")
        return cls(request, toolchain, kind)


def qualifier(kind: str, separator: str) -> str:
    """What sets a kind apart in a stored name. Kernels have nothing."""
    return "" if kind == KERNEL else kind + separator


def digest(fields: Iterable[tuple[str, str]]) -> str:
    """Labels and values carry their lengths, so no two lists of fields give the same bytes."""
    hasher = hashlib.sha256()
    for field in fields:
        for part in field:
            data = part.encode("utf-8", "surrogateescape")
            hasher.update(len(data).to_bytes(8, "little"))
            hasher.update(data)
    return hasher.hexdigest()
