"""The toolkit headers that belong to one NVRTC: where they are, what identifies them, what ships them."""

import functools
import hashlib
import os
import re
from typing import NamedTuple

from jitcache.compiler.toolchain import Toolchain

_CUDA12_WHEELS = ("cuda_runtime", "cuda_cccl", "cuda_nvcc")
# With --no-source-include a header no longer finds its siblings, so their folders are listed too.
_SUBFOLDERS = ("", "cccl", "crt", "cooperative_groups/details", "cooperative_groups")

_PACKAGE_BY_HEADER = (
    (r"(cuda|cub|thrust|nv)/", {12: "nvidia-cuda-cccl-cu12", 13: "nvidia-cuda-cccl"}),
    (r"crt/", {12: "nvidia-cuda-nvcc-cu12", 13: "nvidia-cuda-crt"}),
    (
        r"cuda[_.]|cooperative_groups|mma\.h|vector_",
        {12: "nvidia-cuda-runtime-cu12", 13: "nvidia-cuda-runtime"},
    ),
)


class Headers(NamedTuple):
    directories: tuple[str, ...]
    identity: str


@functools.cache
def of(toolchain: Toolchain) -> Headers:
    """Only from the install that the compiler came from: a mix of releases fails in obscure ways."""
    home = os.path.dirname(os.path.dirname(toolchain.library))
    parent = os.path.dirname(home)
    homes = [home]
    if os.path.basename(home) == "cuda_nvrtc":
        homes = [os.path.join(parent, wheel) for wheel in _CUDA12_WHEELS]
    elif os.path.dirname(toolchain.library).endswith("-linux-gnu"):
        homes = [parent]
    roots = [root for each in homes if os.path.isdir(root := os.path.join(each, "include"))]
    folders = [os.path.normpath(os.path.join(root, folder)) for root in roots for folder in _SUBFOLDERS]
    identity = _packages(home, toolchain.release[0]) or _digest(roots)
    return Headers(tuple(filter(os.path.isdir, folders)), identity)


def package_for(header: str, toolchain: Toolchain) -> str | None:
    """The wheel that ships a header."""
    for pattern, packages in _PACKAGE_BY_HEADER:
        if re.match(pattern, header):
            return packages.get(toolchain.release[0])
    return None


def _packages(home: str, major: int) -> str:
    """The names and versions of the packages that hold the headers; empty if that is not known."""
    above = os.path.dirname(os.path.dirname(home))
    cu12 = "_cu12" if major == 12 else ""
    for folder, pattern in (
        (above, rf"nvidia_cuda_(runtime|cccl|nvcc|crt){cu12}-.*\.dist-info"),
        (os.path.join(above, "conda-meta"), r"cuda-(cudart|cccl|crt).*\.json"),
    ):
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        if packages := [name for name in names if re.fullmatch(pattern, name)]:
            return " ".join(packages)
    try:
        with open(os.path.join(above, "version.json"), "rb") as file:  # NVIDIA's installer writes it
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def _digest(roots: list[str]) -> str:
    """The slow way, for an install that names no versions: hash every header."""
    digest = hashlib.sha256()
    for root in roots:
        for folder, _, names in sorted(os.walk(root)):
            for path in filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names))):
                digest.update(os.fsencode(os.path.relpath(path, root)) + b"\0")
                with open(path, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
