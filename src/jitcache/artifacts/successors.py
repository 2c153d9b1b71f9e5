"""Which built-in kernels of today take the place of one that an earlier release stored."""

from collections.abc import Mapping
from typing import NamedTuple

from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Metadata
from jitcache.cache.entry import Key
from jitcache.compiler.target import Target
from jitcache.errors import TemplateError
from jitcache.templates import builtin
from jitcache.templates.template import Source

# From each name that a release has used to today's. A parameter that is new takes its template's default.
_RENAMED_PARAMETERS = {"Wide": "Vectorized"}

# The tiled kernels, under every name that they have had. Their tiles differ between releases, and so do the calls that
# each tile serves, so none has a single successor.
_TILED = {
    "attention": "flash_attn_varlen_func",
    "attention_decode": "flash_attn_varlen_func",
    "experts_product": "fused_experts",
    "grouped_gemm": "fused_experts",
    "quantized_linear": "quantized_linear",
}
_SETTINGS = {"T": "dtype", "D": "head_size", "Fp8": "fp8"}  # the operator's setting behind each parameter


class Family(NamedTuple):
    """Every variant that an operator can reach at these settings."""

    operator: str
    settings: frozenset[tuple[str, str | int]]


def family_of(template: str, params: Mapping[str, object]) -> Family | None:
    """That of a tiled kernel, from this release or any other."""
    settings = {name: value for param, name in _SETTINGS.items() if isinstance(value := params.get(param), str | int)}
    if template not in _TILED or "dtype" not in settings:
        return None
    return Family(_TILED[template], frozenset(settings.items()))


def successor(metadata: Metadata, key: Key) -> Source | Family | None:
    """What replaces a stored built-in kernel: its own source if that has not changed. None for a user's kernel."""
    if not metadata.entry.startswith(builtin.NAMESPACE) or not metadata.name.isidentifier():
        return None
    family = family_of(metadata.name, metadata.params)
    params = {_RENAMED_PARAMETERS.get(name, name): value for name, value in metadata.params.items()}
    try:
        today = builtin.template(metadata.name).instantiate(params)
    except TemplateError:  # it has been replaced, or only shares our namespace
        return family
    is_current = keys.request(today, Target.parse(metadata.wanted)) == key.request
    return today if is_current else family or today
