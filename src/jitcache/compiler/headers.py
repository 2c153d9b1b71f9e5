"""The toolkit headers that belong to one NVRTC: where they are, what identifies them, what ships them."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from jitcache.compiler import discovery
from jitcache.compiler.toolchain import Toolchain

# In a key it stands for kernels_src/supplied and the table in implicit.py, which would take too long to hash at each
# start. A test holds their digest.
SUPPLIED_VERSION = 2
CUTLASS_PREFIXES = ("cute/", "cutlass/")
CURAND_PREFIX = "curand_"

_PART_BY_FILE = {"cuda_fp16.h": "runtime", "crt/mma.h": "crt", "cuda/std": "cccl", "cccl/cuda/std": "cccl"}
_CUDA12_WHEELS = ("cuda_runtime", "cuda_cccl", "cuda_nvcc")
# With --no-source-include a header no longer finds its siblings, so their folders are listed too.
_SUBFOLDERS = ("", "cccl", "crt", "cooperative_groups/details", "cooperative_groups", "cuda/std/__concepts")

_PACKAGE_BY_HEADER = (
    (r"(cccl|cuda|cub|thrust|nv)/", {12: "nvidia-cuda-cccl-cu12", 13: "nvidia-cuda-cccl"}),
    (r"crt/", {12: "nvidia-cuda-nvcc-cu12", 13: "nvidia-cuda-crt"}),
    (
        r"cuda[_.]|cooperative_groups|mma\.h|vector_",
        {12: "nvidia-cuda-runtime-cu12", 13: "nvidia-cuda-runtime"},
    ),
)


class Headers(NamedTuple):
    directories: tuple[str, ...]
    identity: str
    own_identity: str  # of the compiler's own install alone
    wheels: tuple[str, ...] = ()  # the .dist-info folders of those that came from wheels

    @property
    def identities(self) -> list[str]:
        """The identities that a hit may have. A kernel that compiled without other installs is not changed by them."""
        return list(dict.fromkeys([self.identity, self.own_identity]))


class _Install(NamedTuple):
    home: str  # the folder above NVRTC's library, or where that would be
    roots: tuple[str, ...]


def of(toolchain: Toolchain) -> Headers:
    return _gather(toolchain, _other_installs(toolchain))


@functools.cache
def _other_installs(toolchain: Toolchain) -> tuple[_Install, ...]:
    """Header wheels of the same CUDA major, and then installs of this very NVRTC. Other mixes fail in obscure ways."""
    major = toolchain.release[0]
    home = "nvidia/cuda_nvrtc" if major == 12 else f"nvidia/cu{major}"
    wheels = [_install_at(os.path.join(folder, home)) for folder in discovery.package_dirs()]
    return (*wheels, *map(_install_of, discovery.copies_of(toolchain)))


@functools.cache
def _gather(toolchain: Toolchain, others: tuple[_Install, ...]) -> Headers:
    """The compiler's own install comes first. torch's wheels lack CCCL and crt, so others supply a missing part."""
    major, own = toolchain.release[0], _install_of(toolchain.library)
    installs, present = [own], _parts(own)
    for other in others:
        if supplied := _parts(other) - present:
            installs.append(other)
            present |= supplied
    roots = [root for install in installs for root in install.roots]
    folders = [os.path.normpath(os.path.join(root, folder)) for root in roots for folder in _SUBFOLDERS]
    identities = [_packages(each.home, major) or digest_of(each.roots) for each in installs]
    wheels = [
        os.path.join(os.path.dirname(os.path.dirname(install.home)), name)
        for install, identity in zip(installs, identities, strict=True)
        for name in identity.split()
        if name.endswith(".dist-info")
    ]
    return Headers(tuple(filter(os.path.isdir, folders)), " + ".join(identities), identities[0], tuple(wheels))


def _install_of(library: str) -> _Install:
    folder = os.path.dirname(library)
    home = os.path.dirname(folder)
    if folder.endswith("-linux-gnu"):  # /usr/lib/x86_64-linux-gnu goes with /usr/include
        return _install_at(os.path.dirname(home))._replace(home=home)
    return _install_at(home)


def _install_at(home: str) -> _Install:
    homes = [home]
    if os.path.basename(home) == "cuda_nvrtc":
        homes = [os.path.join(os.path.dirname(home), wheel) for wheel in _CUDA12_WHEELS]
    return _Install(home, tuple(root for each in homes if os.path.isdir(root := os.path.join(each, "include"))))


def _parts(install: _Install) -> set[str]:
    return {
        part
        for path, part in _PART_BY_FILE.items()
        for root in install.roots
        if os.path.exists(os.path.join(root, path))
    }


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


def digest_of(roots: tuple[str, ...], prefix: str = "") -> str:
    """Hash every header whose name starts with `prefix`, with its name."""
    digest = hashlib.sha256()
    for root in roots:
        for folder, _, names in sorted(os.walk(root)):
            paths = (os.path.join(folder, name) for name in sorted(names) if name.startswith(prefix))
            for path in filter(os.path.isfile, paths):
                digest.update(os.fsencode(path.removeprefix(f"{root}/")) + b"\0" + _hash_file(path))
    return digest.hexdigest()


@functools.cache
def edits(wheel: str) -> str | None:
    """A digest of the headers that differ from what a wheel installed; None if none does."""
    edited = sorted(_edited_headers(wheel))
    return hashlib.sha256(repr(edited).encode()).hexdigest() if edited else None


def _edited_headers(wheel: str) -> Iterator[tuple[str, str]]:
    """Compare with the wheel's RECORD. A file of the listed size that is no newer than the RECORD is not read."""
    try:
        with open(os.path.join(wheel, "RECORD"), errors="surrogateescape") as file:
            installed, rows = os.fstat(file.fileno()).st_mtime, [line.rstrip().rsplit(",", 2) for line in file]
    except (FileNotFoundError, PermissionError):  # distributions may remove it
        return
    site = os.path.dirname(wheel)
    for name, listed, size in (row for row in rows if len(row) == 3 and "/include/" in row[0] and row[1]):
        try:
            status = os.stat(path := f"{site}/{name}")
        except FileNotFoundError:  # a slim image
            continue
        if status.st_mtime > installed or str(status.st_size) != size:
            import base64

            actual = "sha256=" + base64.urlsafe_b64encode(_hash_file(path)).decode().rstrip("=")
            if actual != listed:
                yield name, actual


def _hash_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.sha256(file.read()).digest()
    except PermissionError:  # the compiler cannot read it either
        return b""
