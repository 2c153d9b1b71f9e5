"""The templates that ship with jitcache, in kernels_src/."""

import functools
import os
import re

from jitcache.templates import finder, text
from jitcache.templates.template import Template

NAMESPACE = "jitcache::"  # of their kernels


@functools.cache
def template(name: str) -> Template:
    return Template.from_file(os.path.join(finder.builtin_dir(), name + finder.SUFFIX))


def constant(filename: str, name: str) -> int:
    """The value of a `constexpr int` in a built-in source, so that a tile's size is stated only there."""
    (value,) = re.findall(rf"^constexpr int {name} = (\d+);", _read(filename), re.MULTILINE)
    return int(value)


@functools.cache
def _read(filename: str) -> str:
    return text.read(os.path.join(finder.builtin_dir(), filename))
