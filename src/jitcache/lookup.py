"""`get` and `from_source`."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jitcache import ops
from jitcache.errors import ArgumentError, TemplateError
from jitcache.runtime.kernel import Kernel
from jitcache.settings import template_path
from jitcache.templates import search
from jitcache.templates.options import Defines, normalise
from jitcache.templates.template import Template
from jitcache.wording import suggest

if TYPE_CHECKING:
    from jitcache.ops.framework.operator import Operator

Name = str | os.PathLike[str]
KEYWORDS = ("entry", "options", "include_dirs", "defines")
_OPERATORS = frozenset(ops.__all__)


def builtins() -> dict[str, "Operator[..., Any]"]:
    return {name: getattr(ops, name) for name in ops.__all__}


def resolve(name: Name) -> "Operator[..., Any] | str":
    """A built-in operator, or the path of a template. A user's template wins."""
    if not isinstance(name, (str, os.PathLike)):
        raise ArgumentError(f"a kernel is named by a string or a path, not by {name!r}.")
    if path := search.find(name):
        return path
    if name not in ops.__all__:
        raise search.not_found(name, ops.__all__)
    operator: Operator[..., Any] = getattr(ops, str(name))
    return operator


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
        name: a path, a template on JITCACHE_PATH, or an operator, in that order.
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
        template = Template.from_file(found, search.directories(include_dirs))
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
    template = Template.from_text(text, search.directories(include_dirs))
    return instantiate(template, params, entry, normalise(options, defines))


def instantiate(template: Template, params: dict[str, object], entry: str | None, options: tuple[str, ...]) -> Kernel:
    if not isinstance(entry, str | None):
        raise ArgumentError(f"entry must be a string, not {entry!r}.")
    for name in params:
        if not name[:1].isupper():
            known = [*KEYWORDS, *(parameter.name for parameter in template.block.params)]
            raise TemplateError(
                f"{name!r} is neither one of jitcache's keywords nor a parameter of {template.name}."
                f"{suggest(name, known)} It takes {', '.join(known)}."
            )
    return Kernel(template.instantiate(params, entry, options))
