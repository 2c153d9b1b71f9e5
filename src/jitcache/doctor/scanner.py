"""Find the binaries of an environment, a package, a folder or a wheel."""

import importlib.metadata
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitcache import binaries
from jitcache.binaries import Binary, fatbin
from jitcache.cache import files
from jitcache.compiler import elf
from jitcache.errors import ArgumentError

FLASHINFER_CACHE, TORCH_CACHE = "FlashInfer's JIT cache", "torch's extension JIT cache"

_LIBRARY = re.compile(r"\.(so(\.[\d.]+)?|dll|pyd)$", re.IGNORECASE)
# Only its first bytes tell a program. To open few files, those with another kind's extension are not looked at.
_NO_PROGRAM = re.compile(r"\.(?!(exe|out|bin|run)$)[a-z][a-z0-9]*$", re.IGNORECASE)
_MAGICS = (elf.MAGIC, fatbin.PE_MAGIC + b"\x90\x00")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")


class Scan(NamedTuple):
    binaries: list[Binary]  # those that have CUDA code or cannot be read
    unread: dict[str, str]  # each input that gave nothing to judge and may yet hold CUDA code, and why


def scan(wanted: Sequence[str]) -> Scan:
    """Read these files, folders, wheels and packages; or, given none, all that Python could load."""
    found, unread = [] if wanted else list(_environment()), {}
    for name in wanted:
        own = list(_named(name))
        found += own
        if reason := _unread_reason(own, os.path.abspath(os.path.expanduser(name))):
            unread[name] = reason
    kept = {os.path.realpath(each.path): each for each in found if each.units or each.problem}
    return Scan(list(kept.values()), unread)


def _unread_reason(found: list[Binary], path: str) -> str | None:
    if not found:
        return "it holds no library or program"
    has_code = any(each.units for each in found)
    for each in found:
        if each.problem and each.path == path:
            return each.problem
        if each.problem and (each.path.endswith(".whl") or not has_code):
            return f"{os.path.basename(each.path)}: {each.problem}"
    return None


def _import_roots() -> list[str]:
    return [root for root in dict.fromkeys(sys.path) if os.path.isabs(root) and root != os.getcwd()]


def _environment() -> Iterator[Binary]:
    for root in _import_roots():
        for name in files.listing(root) if os.access(root, os.R_OK) else []:
            if name.partition(".")[0].isidentifier():  # so not site-packages again, from the directory above it
                yield from _tree(os.path.join(root, name), name.partition(".")[0])
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    flashinfer = os.path.join(
        os.environ.get("FLASHINFER_WORKSPACE_BASE") or os.path.expanduser("~"), ".cache/flashinfer"
    )
    yield from _tree(flashinfer, FLASHINFER_CACHE)
    yield from _tree(os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.join(cache, "torch_extensions"), TORCH_CACHE)


def _named(wanted: str) -> Iterator[Binary]:
    path = os.path.abspath(os.path.expanduser(wanted))
    if os.path.isdir(path):
        yield from _folder(path)
    elif not os.path.exists(path):
        yield from _package(wanted)
    elif path.endswith(".whl"):
        yield from _wheel(path)
    else:
        yield _as_installed(binaries.read(path, os.path.basename(os.path.dirname(path))))


def _folder(path: str) -> Iterator[Binary]:
    names = files.listing(path)
    is_root = any(name.endswith(".dist-info") for name in names)
    for name in names:
        if name.endswith(".whl"):
            yield from _wheel(os.path.join(path, name))
        else:
            package = name.partition(".")[0] if is_root else os.path.basename(path)
            yield from map(_as_installed, _tree(os.path.join(path, name), package))


def _as_installed(binary: Binary) -> Binary:
    """Inside a site-packages, a binary belongs to the package there, whichever folder was named."""
    installed = _INSTALLED.match(binary.path)
    return binary._replace(package=installed[1]) if installed else binary


def _package(name: str) -> Iterator[Binary]:
    try:
        places = [str(file.locate()) for file in importlib.metadata.files(name) or []]
    except (importlib.metadata.PackageNotFoundError, ValueError):
        folders = (os.path.join(root, *name.split(".")) for root in _import_roots())
        if not (places := list(filter(os.path.isdir, folders))[:1] if re.fullmatch(r"\w[\w.]*", name) else []):
            raise ArgumentError(f"{name!r} is neither a file, a directory nor an installed package.") from None
    for place in places:
        yield from _tree(place, name)


def _tree(path: str, package: str) -> Iterator[Binary]:
    if os.path.isfile(path) and _is_binary(*os.path.split(path)):
        yield binaries.read(path, package)
    closed: list[PermissionError] = []
    for folder, subfolders, names in os.walk(
        path, onerror=lambda error: closed.append(error) if isinstance(error, PermissionError) else None
    ):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(name for name in names if _is_binary(folder, name)):
            yield binaries.read(os.path.join(folder, name), package)
    yield from (Binary(error.filename, package, [], error.strerror) for error in closed)


def _is_binary(folder: str, name: str) -> bool:
    if _LIBRARY.search(name):
        return True
    if _NO_PROGRAM.search(name):
        return False
    try:
        with open(os.path.join(folder, name), "rb", buffering=0, opener=files.open_regular) as file:
            return file.read(len(elf.MAGIC)).startswith(_MAGICS)
    except OSError:
        return False


def _wheel(path: str) -> Iterator[Binary]:
    package = os.path.basename(path).partition("-")[0]
    try:
        with open(path, "rb", opener=files.open_regular) as file, zipfile.ZipFile(file) as wheel:
            for name in wheel.namelist():
                if _is_binary_member(wheel, name):
                    with wheel.open(name) as member, tempfile.TemporaryFile() as copy:
                        shutil.copyfileobj(member, copy, 1 << 20)
                        copy.flush()
                        yield binaries.read_open(copy, f"{path}/{name}", package)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        yield Binary(path, package, [], f"not a readable wheel ({error})")


def _is_binary_member(wheel: zipfile.ZipFile, name: str) -> bool:
    if _LIBRARY.search(name):
        return True
    if _NO_PROGRAM.search(name):
        return False
    with wheel.open(name) as member:
        return member.read(len(elf.MAGIC)).startswith(_MAGICS)
