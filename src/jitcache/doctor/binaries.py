"""Find the binaries of an environment, a package, a folder or a wheel, and read them."""

import importlib.metadata
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from jitcache.cache import files
from jitcache.doctor import fatbin
from jitcache.doctor.fatbin import Unit
from jitcache.errors import ArgumentError

_LIBRARY = re.compile(r"\.so(\.[\d.]+)?$")


class Binary(NamedTuple):
    path: str  # in a wheel: the wheel's path, a slash, and the member's name
    package: str
    units: list[Unit]
    problem: str | None = None  # why it was passed over


def scan(wanted: Sequence[str]) -> list[Binary]:
    """Find the binaries that have CUDA code or cannot be read. By default, among all that Python could load."""
    found = [binary for each in wanted for binary in _named(each)] if wanted else list(_environment())
    return list({os.path.realpath(each.path): each for each in found if each.units or each.problem}.values())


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
    yield from _tree(flashinfer, "FlashInfer's JIT cache")
    extensions = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.join(cache, "torch_extensions")
    yield from _tree(extensions, "torch's extension JIT cache")


def _named(wanted: str) -> Iterator[Binary]:
    path = os.path.abspath(os.path.expanduser(wanted))
    if os.path.isdir(path):
        is_root = any(name.endswith(".dist-info") for name in files.listing(path))
        for name in files.listing(path):
            yield from _tree(os.path.join(path, name), name.partition(".")[0] if is_root else os.path.basename(path))
    elif os.path.exists(path):
        yield from _wheel(path) if path.endswith(".whl") else [read(path, os.path.basename(os.path.dirname(path)))]
    else:
        yield from _package(wanted)


def _package(name: str) -> Iterator[Binary]:
    try:
        places = [str(file.locate()) for file in importlib.metadata.files(name) or [] if _LIBRARY.search(file.name)]
    except (importlib.metadata.PackageNotFoundError, ValueError):
        folders = (os.path.join(root, *name.split(".")) for root in _import_roots())
        if not (places := list(filter(os.path.isdir, folders))[:1] if re.fullmatch(r"\w[\w.]*", name) else []):
            raise ArgumentError(f"{name!r} is neither a file, a directory nor an installed package.") from None
    for place in places:
        yield from _tree(place, name)


def _tree(path: str, package: str) -> Iterator[Binary]:
    if _LIBRARY.search(path) and os.path.isfile(path):
        yield read(path, package)
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
        for name in sorted(filter(_LIBRARY.search, names)):
            yield read(os.path.join(folder, name), package)


def _wheel(path: str) -> Iterator[Binary]:
    package = os.path.basename(path).partition("-")[0]
    try:
        with zipfile.ZipFile(path) as wheel:
            for name in filter(_LIBRARY.search, wheel.namelist()):
                with wheel.open(name) as member, tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(member, copy, 1 << 20)
                    copy.flush()
                    yield _read(copy, f"{path}/{name}", package)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        yield Binary(path, package, [], f"not a readable wheel ({error})")


def read(path: str, package: str = "") -> Binary:
    try:
        with open(path, "rb", opener=files.open_regular) as file:
            return _read(file, path, package)
    except OSError as error:
        return Binary(path, package, [], error.strerror or str(error))


def _read(file: BinaryIO, path: str, package: str) -> Binary:
    try:
        return Binary(path, package, fatbin.read(file))
    except ValueError as error:
        return Binary(path, package, [], str(error))
