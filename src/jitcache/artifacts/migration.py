"""What earlier releases stored: under which keys, and which of today's built-in kernels take the place of theirs.

No other module knows how they differed. A hit under today's keys does not need this one.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jitcache import dtypes
from jitcache.artifacts import keys
from jitcache.artifacts.artifact import Metadata, sources
from jitcache.cache.entry import Entry, Key, digest
from jitcache.compiler import headers, implicit
from jitcache.compiler.signature import Parameter
from jitcache.compiler.target import Target
from jitcache.compiler.toolchain import Toolchain
from jitcache.errors import TemplateError
from jitcache.templates import builtin, includes, scan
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
_SETTINGS = {"T": "dtype", "D": "head_size", "Fp8": "fp8", "Bits": "bits"}  # the setting behind each parameter
_FIRST_BITS = {"quantized_linear": 4, "fused_experts": 16}  # of weights other than FP8, before there was a choice
_UNUSUAL_GROUP = 16  # a warmup builds for every other unless it is told which


def earlier_keys(source: Source, chosen: Toolchain | None, takes_any: bool) -> Iterator[tuple[Source, str | None]]:
    """What to look up after a miss: each form in which a release keyed the source, with a toolchain part."""
    yield from ((source, each) for each in _earlier_toolchains(source, chosen))
    if form := _with_host_headers(source):
        yield from ((form, each) for each in keys.toolchains(form, chosen, takes_any))
        yield from ((form, each) for each in _earlier_toolchains(form, chosen))


def _earlier_toolchains(source: Source, chosen: Toolchain | None) -> Iterator[str]:
    """The toolchain parts of the first two releases. They knew headers by version alone, so an edit rules them out."""
    # The first release followed guarded includes, and so may have differed on whether a source uses the toolkit.
    uses_toolkit, has_guard = source.unit.uses_toolkit, any(scan.GUARD in text for text in source.unit.files.values())
    if not chosen or not (uses_toolkit or has_guard or implicit.may_need(source)):
        return
    compiler, found = ("nvrtc", chosen.build_id), headers.of(chosen)
    cutlass = keys.cutlass_of(source)
    if any(map(headers.edits, found.wheels)):
        return
    if not cutlass or (cutlass.wheels and not any(map(headers.edits, cutlass.wheels))):
        by_version = {"cutlass": " ".join(map(os.path.basename, cutlass.wheels))} if cutlass else {}
        yield from (digest([compiler, *keys.header_fields(each, by_version, supplied=1)]) for each in found.identities)
    if uses_toolkit or has_guard:
        yield from (digest([compiler, ("headers", each)]) for each in found.identities)
    if uses_toolkit and has_guard:
        yield digest([compiler])


def _with_host_headers(source: Source) -> Source | None:
    """The source as the first release keyed it, with the headers behind its guards. None if that is no different."""
    unit = source.unit
    if unit.original is None or unit.macro_includers:  # that release refused an include by a macro
        return None
    given = (unit.original, unit.filename, unit.paths.get(unit.filename), unit.include_dirs)
    try:
        whole, is_unedited = includes.gather(*given, follow_host=True), includes.gather(*given).files == unit.files
    except TemplateError:
        return None
    return source._replace(unit=whole) if is_unedited and whole.files != unit.files else None


class Family(NamedTuple):
    """Every variant that an operator can reach at these settings."""

    operator: str
    settings: frozenset[tuple[str, str | int]]


def _family_of(template: str, params: Mapping[str, object]) -> Family | None:
    """The family of a tiled kernel, from this release or any other."""
    settings = {name: value for param, name in _SETTINGS.items() if isinstance(value := params.get(param), str | int)}
    if template not in _TILED or "dtype" not in settings:
        return None
    operator = _TILED[template]
    if params.get("Fp8Cache"):  # false is left out, as in the releases that had no such parameter
        settings["fp8_cache"] = True
    if operator in _FIRST_BITS:
        bits = settings.setdefault("bits", 8 if settings.get("fp8") else _FIRST_BITS[operator])
        if (operator, bits) == ("quantized_linear", 16):  # `linear` shares its template
            return Family("linear", frozenset({("dtype", settings["dtype"])}))
        if params.get("Group") == _UNUSUAL_GROUP:
            settings["group_multiple"] = _UNUSUAL_GROUP
    return Family(operator, frozenset(settings.items()))


def successor(metadata: Metadata, key: Key) -> Source | Family | None:
    """What replaces a stored built-in kernel: its own source if that has not changed. None for a user's kernel."""
    if not metadata.entry.startswith(builtin.NAMESPACE) or not metadata.name.isidentifier():
        return None
    family = _family_of(metadata.name, metadata.params)
    params = {_RENAMED_PARAMETERS.get(name, name): value for name, value in metadata.params.items()}
    try:
        today = builtin.template(metadata.name).instantiate(params)
    except TemplateError:  # it has been replaced, or only shares our namespace
        return family
    is_current = keys.request(today, Target.parse(metadata.wanted)) == key.request
    return today if is_current else family or today


class Predecessors:
    """The stored built-in kernels that this release has replaced, by what has replaced them."""

    def __init__(self) -> None:
        self._successors: set[tuple[Family | str, int]] = set()  # each family or request, with its SM

    def add(self, metadata: Metadata, key: Key) -> None:
        wanted, today = Target.parse(metadata.wanted), successor(metadata, key)
        if isinstance(today, Family):
            self._successors.add((today, wanted.sm))
        elif today and keys.request(today, wanted) != key.request:
            self._successors.add((keys.request(today, Target(wanted.sm)), wanted.sm))

    def has_one_of(self, source: Source, sm: int) -> bool:
        """Whether `source` is the successor of one of them, on this SM."""
        family = _family_of(source.name, source.call.params) if source.entry.startswith(builtin.NAMESPACE) else None
        return (family, sm) in self._successors or (keys.request(source, Target(sm)), sm) in self._successors


def with_layouts(source: Source) -> Source:
    """The same source under another key, for when its own entry is from a release that stored no struct's layout."""
    marker = ("-Djc_layouts",)
    return source._replace(
        options=source.options + marker, call=source.call._replace(options=source.call.options + marker)
    )


def declared_element(parameter: Parameter, metadata: Metadata, entry: Entry) -> str:
    """Guess a struct's element for an entry that stores none, from the names of CUDA's vector types.

    The symbol spells out a type that the source hides behind a typedef or a template's parameter.
    """
    if parameter.kind != "struct":
        return ""
    if not parameter.pointer:  # nothing tells a complex type from other structs of its size
        return {8: "float32", 16: "float64"}.get(parameter.size, "")
    symbol, kernel = metadata.symbol, metadata.entry.partition("<")[0].rpartition("::")[2].strip()
    declaration = rf"\b{re.escape(kernel)}\s*\([^;{{]*?(\w+)(?:\s+const)?\s*\*[\w\s]*\b{parameter.name}\s*[,)]"
    declared = set(re.findall(declaration, "\n".join(sources(entry).values())))
    if not any(dtypes.vector(name) or f"{len(name)}{name}" in symbol for name in declared):
        declared = {match[2][: int(match[1])] for match in re.finditer(r"(?=(\d+)(\w+))", symbol)}
    found = {each[0] for name in declared if (each := dtypes.vector(name)) and each[1] == parameter.alignment}
    return found.pop() if len(found) == 1 else ""
