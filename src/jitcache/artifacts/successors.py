"""Which built-in kernel of today takes the place of one that an earlier release stored."""

from jitcache.artifacts.artifact import Metadata
from jitcache.errors import TemplateError
from jitcache.templates import builtin
from jitcache.templates.template import Source

# From each name that a release has used to today's. A parameter that is new takes its template's default.
_TEMPLATES = {"experts_product": "grouped_gemm"}
_PARAMETERS = {"Wide": "Vectorized", "Keys": "BlockN", "Tiles": "TilesM"}


def successor(metadata: Metadata) -> Source | None:
    """Today's source for a stored built-in kernel, which may be the same. None for a user's kernel."""
    if not metadata.entry.startswith(builtin.NAMESPACE) or not metadata.name.isidentifier():
        return None
    params = {_PARAMETERS.get(name, name): value for name, value in metadata.params.items()}
    try:
        return builtin.template(_TEMPLATES.get(metadata.name, metadata.name)).instantiate(params)
    except TemplateError:  # it only shares our namespace
        return None
