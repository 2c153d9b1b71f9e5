"""From what a user names in a warmup to every kernel and module that it can need."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jitcache import log, lookup, ops
from jitcache.artifacts import tunings
from jitcache.artifacts.fetch import Destination
from jitcache.cache.entry import Entry
from jitcache.compiler.gpus import DeviceCaps
from jitcache.errors import ArgumentError, UnsupportedDeviceError
from jitcache.lookup import Name
from jitcache.ops.framework import winners
from jitcache.ops.framework.operator import FIRST_SM, AnyOperator, Operator
from jitcache.ops.framework.variants import Candidates, Variant, reachable
from jitcache.runtime.kernel import Kernel
from jitcache.runtime.module import Module
from jitcache.templates import finder, scan
from jitcache.templates.options import normalise
from jitcache.templates.template import Template

if TYPE_CHECKING:
    from jitcache.aot.libraries import LibraryKernel
    from jitcache.aot.recorded import RecordedEntry

Subject = Name | Kernel | Module | AnyOperator
# What one subject needs there. A module is a Kernel of its source.
Selection = Callable[[Destination], Sequence["Kernel | LibraryKernel | RecordedEntry"]]

_Resolved = AnyOperator | Template | Kernel
_VARIABLE = re.compile(r"\b__(?:device|constant|managed)__\b[^;{(]*[;=\[]")


class UnknownVariantError(ArgumentError):
    """A label that matches no variant of its operator."""


def selections(names: Sequence[Subject], settings: Mapping[str, Any]) -> list[Selection]:
    """What to build for each name. With several names, a setting goes to those that have it."""
    listed = [each for name in names for each in (name if isinstance(name, list | tuple) else [name])]
    include_dirs = finder.directories(settings.get("include_dirs", ()))
    subjects = [each for name in listed or lookup.builtins().values() for each in _resolve(name, include_dirs)]
    unknown = set(settings).difference(*map(_settings_of, subjects))  # passed on, to be refused by name
    result = []
    for subject in subjects:
        own = {name: value for name, value in settings.items() if name in unknown or name in _settings_of(subject)}
        if isinstance(subject, Kernel):
            result.append(_of_kernel(subject, own))
        else:
            result.append(of_operator(subject, own) if isinstance(subject, Operator) else of_template(subject, own))
    return result


def _resolve(name: Subject, include_dirs: Sequence[str]) -> Sequence[_Resolved]:
    if isinstance(name, Kernel | Module):
        return [Kernel(name.source)]
    if isinstance(name, Operator):
        return [name]
    could_be_folder = isinstance(name, str | os.PathLike) and name and name not in ops.__all__ and not finder.find(name)
    if could_be_folder and os.path.isdir(folder := finder.locate(name)):
        if templates := list(_templates_in(folder, include_dirs)):
            return templates
        raise ArgumentError(f"{folder} has no {finder.SUFFIX} file with a kernel to build.")
    found = lookup.resolve(name)
    return [lookup.load(name, found, include_dirs) if isinstance(found, str) else found]


def _templates_in(folder: str, include_dirs: Sequence[str]) -> Iterator[Template]:
    for path in sorted(Path(folder).rglob(f"*{finder.SUFFIX}")):
        if path.is_dir() or any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        template = Template.from_file(str(path), include_dirs)
        if template.block.entry or template.block.entries or _has_plain_kernels(template):
            yield template
        else:
            log.warning(f"passed over {path}: it has no kernel, or only templates that no kernel block lists.")


def _has_plain_kernels(template: Template) -> bool:
    code = scan.blank(template.unit.text)
    statements = re.findall(r"[^;{}]*\b__global__\b", code) if "__global__" in code else []
    return any(not re.search(r"\btemplate\s*<", statement) for statement in statements)


def _settings_of(subject: _Resolved) -> set[str]:
    if isinstance(subject, Kernel):
        return set()
    if isinstance(subject, Operator):
        return {*subject.axes, "variant"}
    params = subject.block.params
    return {*lookup.KEYWORDS, *(each.name for each in params), *("dtype" for each in params if each.is_dtype)}


def _of_kernel(kernel: Kernel, settings: Mapping[str, object]) -> Selection:
    if settings:
        raise ArgumentError(f"a Kernel or a Module is built as it is, so it takes no {', '.join(settings)}.")
    return lambda destination: [kernel]


def of_operator(operator: AnyOperator, settings: Mapping[str, object]) -> Selection:
    """An operator's reachable variants, or with the setting `variant` those that answer to it and can run."""
    axes = {name: value for name, value in settings.items() if name != "variant"}
    per_kernel = [candidates for choice in operator.combinations(axes) for candidates in operator.candidates(**choice)]
    asked = _asked_for(operator, per_kernel, settings["variant"]) if "variant" in settings else []

    def kernels(destination: Destination) -> list[Kernel]:
        if destination.target.sm < FIRST_SM:
            raise UnsupportedDeviceError(f"{operator.name} needs sm_{FIRST_SM} or later, not {destination}.")
        kinds = DeviceCaps.all_of(destination.target.sm)
        if not asked:
            return [each.kernel for candidates in per_kernel for caps in kinds for each in reachable(candidates, caps)]
        if supported := [each.kernel for each in asked if not each.unsupported_reason(kinds[0])]:
            return supported
        raise UnsupportedDeviceError(
            f"{operator.name}'s variant {asked[0].label!r} {asked[0].unsupported_reason(kinds[0])}, "
            f"so it cannot run on {destination}.\n"
            f"  Leave the choice to jitcache: `jitcache list --arch {destination.target}` shows it."
        )

    return kernels


def of_winners(entry: Entry) -> list[Kernel]:
    """The kernels that a result of `warmup --tune` can make plans select. Any other entry has none."""
    buckets, operator = tunings.buckets_of(entry), lookup.builtins().get(entry.metadata["name"])
    if not (buckets and operator):
        return []
    try:
        (settings,) = operator.combinations(entry.metadata["settings"])
    except ValueError:  # it is from a release in which the operator had other axes
        return []
    found = (winners.winner_among(each, bucket) for each in operator.candidates(**settings) for bucket in buckets)
    return list(dict.fromkeys(each.kernel for each in found if each))


def _asked_for(operator: AnyOperator, per_kernel: Sequence[Candidates], given: object) -> list[Variant]:
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)  # --set splits at commas
    variants = [variant for candidates in per_kernel for variant in candidates]
    if found := [each for each in variants if each.answers_to(text)]:
        return found
    labels = "; ".join(dict.fromkeys(each.label for each in variants))
    raise UnknownVariantError(f"{operator.name} has no variant {text!r}. It has: {labels}.")


def of_template(template: Template, settings: Mapping[str, Any]) -> Selection:
    params = {name: value for name, value in settings.items() if name not in lookup.KEYWORDS}
    if typed := [each.name for each in template.block.params if each.is_dtype and "dtype" in params]:
        params = dict.fromkeys(typed, params.pop("dtype")) | params
    options = normalise(settings.get("options", ()), settings.get("defines", ()))
    singles, entries = _forms(template, settings)
    patterns = [entry if isinstance(entry, str) else None for entry in singles]
    template.check_variants(params, [*patterns, ", ".join(entries)] if entries else patterns)
    kernels = [
        lookup.instantiate(template, each, entry, options)
        for entry, pattern in zip(singles, patterns, strict=True)
        for each in template.combinations(params, pattern)
    ]
    for each in template.combinations(params, ", ".join(entries)) if entries else ():
        kernels.append(Kernel(lookup.instantiate_module(template, each, entries, options).source))
    if not kernels:
        raise ArgumentError(f"{template.name}: an empty list of values leaves nothing to build.")
    return lambda destination: kernels


def _forms(template: Template, settings: Mapping[str, Any]) -> tuple[Sequence[str | None], tuple[str, ...]]:
    """The entries to build alone, as `get` would, and those of the module to build, if any. None is the file's own."""
    entry, entries, block = settings.get("entry"), lookup.listed_entries(settings.get("entries")), template.block
    if entry is not None or entries:
        return entry if isinstance(entry, list | tuple) else [entry] * (entry is not None), entries
    if "entries" in settings and (block.entry or len(scan.kernels(template.unit.text)) == 1):
        return [None], ()
    if block.entry or block.entries:
        return [None] * bool(block.entry), block.entries
    if not _has_plain_kernels(template):
        return [None], ()
    if len(scan.kernels(template.unit.text)) != 1:
        return [], template.module_entries()
    # Only a module's variables can be set, so such a file may well be used as one.
    return [None], template.module_entries() if _VARIABLE.search(scan.blank(template.unit.text)) else ()
