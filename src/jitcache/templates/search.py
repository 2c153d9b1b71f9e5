"""Find template files: by path, on `JITCACHE_PATH`, and among the built-in kernels."""

import contextlib
import os
from collections.abc import Iterable

from jitcache import settings
from jitcache.errors import TemplateError
from jitcache.tracing import untraced
from jitcache.wording import suggest

SUFFIX = ".cu"


def builtin_dir() -> str:
    """The path of `kernels_src`: inside the package in a wheel, and at the top of a checkout."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    installed = os.path.join(package, "kernels_src")
    checkout = os.path.join(os.path.dirname(os.path.dirname(package)), "kernels_src")
    return installed if os.path.isdir(installed) else checkout


@untraced
def find(name: str | os.PathLike[str]) -> str | None:
    """The user's file that `name` means. A bare word is never looked up in the working directory."""
    spelled = os.fspath(name)
    is_path = not isinstance(name, str) or "/" in spelled or spelled.endswith((".cu", ".cuh"))
    if is_path and os.path.isfile(os.path.expanduser(spelled)):
        return os.path.abspath(os.path.expanduser(spelled))
    return find_on_path(spelled)


def find_on_path(name: str) -> str | None:
    for folder in settings.template_path():
        if os.path.isfile(path := os.path.join(folder, name.removesuffix(SUFFIX) + SUFFIX)):
            return path
    return None


def on_path() -> dict[str, str]:
    """Each template on `JITCACHE_PATH`, by name."""
    found: dict[str, str] = {}
    for folder in settings.template_path():
        with contextlib.suppress(OSError):
            for filename in sorted(os.listdir(folder)):
                if filename.endswith(SUFFIX) and not filename.startswith("."):
                    found.setdefault(filename.removesuffix(SUFFIX), os.path.join(folder, filename))
    return found


def not_found(name: str | os.PathLike[str], builtins: Iterable[str]) -> TemplateError:
    spelled = os.fspath(name)
    folders = [f if os.path.isdir(f) else f"{f} (not a directory)" for f in settings.template_path()]
    return TemplateError(
        f"there is no kernel or file {spelled!r}.{suggest(spelled, [*on_path(), *builtins])}\n"
        f"  Built in: {', '.join(builtins)}\n"
        f"  JITCACHE_PATH: {', '.join(folders) or 'not set'}"
    )


def directories(given: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    """`include_dirs` as absolute paths."""
    listed = [given] if isinstance(given, str | os.PathLike) else given
    folders = tuple(os.path.abspath(os.path.expanduser(folder)) for folder in listed)
    for folder in folders:
        if not os.path.isdir(folder):
            raise TemplateError(f"include_dirs names {folder}, which is not a directory.")
    return folders
