"""`get`, `from_source` and `module`."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jitcache import ops
from jitcache.errors import ArgumentError, TemplateError
from jitcache.runtime.kernel import Kernel
from jitcache.runtime.module import Module
from jitcache.settings import template_path
from jitcache.templates import finder
from jitcache.templates.options import Defines, normalise
from jitcache.templates.template import Template
from jitcache.wording import suggest

if TYPE_CHECKING:
    from jitcache.ops.framework.operator import Operator

Name = str | os.PathLike[str]
KEYWORDS = ("entry", "entries", "options", "include_dirs", "defines")
_OPERATORS = frozenset(ops.__all__)


def builtins() -> dict[str, "Operator[..., Any]"]:
    return {name: getattr(ops, name) for name in ops.__all__}


def resolve(name: Name) -> "Operator[..., Any] | str":
    """A built-in operator, or the path of a template. A user's template wins."""
    if not isinstance(name, (str, os.PathLike)):
        raise ArgumentError(f"a kernel is named by a string or a path, not by {name!r}.")
    if path := finder.find(name):
        return path
    if name not in ops.__all__:
        raise finder.not_found(name, ops.__all__)
    operator: Operator[..., Any] = getattr(ops, str(name))
    return operator


def load(name: Name, path: str, include_dirs: Iterable[str]) -> Template:
    """The template at `path`, which `name` led to. A recording keeps "package:path", which outlives an install."""
    template = Template.from_file(path, include_dirs)
    return template._replace(resource=str(name)) if finder.in_package(name) == path else template


def get(
    name: Name,
    /,
    *,
    entry: str | None = None,
    options: str | Iterable[str] = (),
    include_dirs: Name | Iterable[Name] = (),
    defines: Defines = (),
    **params: object,
) -> Any:
    """A built-in operator, or the `Kernel` of a template given by name or path. Nothing is compiled yet.

    Args:
        name: a path, a template on JITCACHE_PATH, "package:path", or an operator, in that order.
        entry: the kernel's name, where the file has several and no block says which.
        options: for NVRTC.
        include_dirs: where to look for headers, after the including file's own folder.
        defines: macros, as a mapping or as a list of NAME=VALUE.
        params: the template's parameters.
    """
    is_bare = not (entry or options or include_dirs or defines or params)
    if is_bare and type(name) is str and name in _OPERATORS and not template_path():  # some call it at every launch
        return getattr(ops, name)
    found = resolve(name)
    if isinstance(found, str):
        template = load(name, found, finder.directories(include_dirs))
        return instantiate(template, params, entry, normalise(options, defines))
    if not is_bare:
        raise TemplateError(f"{name} is a built-in operator. It takes no parameters: its arguments pick its kernel.")
    return found


def from_source(
    text: str,
    *,
    entry: str | None = None,
    options: str | Iterable[str] = (),
    include_dirs: Name | Iterable[Name] = (),
    defines: Defines = (),
    **params: object,
) -> Kernel:
    """The `Kernel` of CUDA source text. Nothing is compiled yet. The keywords are those of `get`."""
    if not isinstance(text, str):
        raise ArgumentError(
            f"from_source takes CUDA source as a str, not a {type(text).__name__}. For a file, use get."
        )
    template = Template.from_text(text, finder.directories(include_dirs))
    return instantiate(template, params, entry, normalise(options, defines))


def module(
    name: Name | None = None,
    /,
    *,
    source: str | None = None,
    entries: str | Iterable[str] | None = None,
    options: str | Iterable[str] = (),
    include_dirs: Name | Iterable[Name] = (),
    defines: Defines = (),
    **params: object,
) -> Module:
    """Several kernels of one file, which are compiled and loaded together, and so share its variables.

    Args:
        name: a template, as for `get`.
        source: CUDA source text, in place of a name.
        entries: the kernels' names, each template with its arguments. "*" stands for every kernel that is not a
            template. By default those in the file's block, or else "*".
        options, include_dirs, defines, params: as for `get`.
    """
    if (name is None) == (source is None) or not isinstance(source, str | None):
        raise ArgumentError("module takes either a template's name, or CUDA source as a str in source=.")
    if isinstance(name, str) and "__global__" in name:
        raise ArgumentError("module takes CUDA source as a keyword: jitcache.module(source=text).")
    folders = finder.directories(include_dirs)
    if name is None:
        template = Template.from_text(str(source), folders)
    elif isinstance(found := resolve(name), str):
        template = load(name, found, folders)
    else:
        raise TemplateError(f"{name} is a built-in operator, not a file of kernels. Use jitcache.get.")
    return instantiate_module(template, params, entries, normalise(options, defines))


def instantiate(template: Template, params: dict[str, object], entry: str | None, options: tuple[str, ...]) -> Kernel:
    if not isinstance(entry, str | None):
        raise ArgumentError(f"entry must be a string, not {entry!r}. For several kernels, use jitcache.module.")
    _check_keywords(template, params, "entries")
    return Kernel(template.instantiate(params, entry, options))


def instantiate_module(
    template: Template, params: dict[str, object], entries: object, options: tuple[str, ...]
) -> Module:
    _check_keywords(template, params, "entry")
    return Module(template.instantiate_module(params, listed_entries(entries), options))


def listed_entries(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ArgumentError(f"entries must be a list of kernels' names, not {given!r}.")
    return tuple(map(str, names))


def _check_keywords(template: Template, params: dict[str, object], not_taken: str) -> None:
    for name in params:
        if not name[:1].isupper():
            known = [each for each in KEYWORDS if each != not_taken] + [each.name for each in template.block.params]
            hint = " Use jitcache.module." if name == "entries" else suggest(name, known)
            raise TemplateError(
                f"{name!r} is neither one of jitcache's keywords nor a parameter of {template.name}."
                f"{hint} It takes {', '.join(known)}."
            )
