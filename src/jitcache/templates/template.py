"""A template, and the `Source` that a choice of its parameters gives."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jitcache.errors import TemplateError
from jitcache.templates import block, includes, scan, text
from jitcache.templates.block import KernelBlock, TemplateParameter, Value, spell
from jitcache.templates.includes import Unit
from jitcache.templates.options import normalise
from jitcache.wording import suggest

MAX_COMBINATIONS = 10_000
EVERY_KERNEL = "*"  # among a module's entries: each kernel that is not a template

_IDENTIFIER = re.compile(r"(?<![\w:])[A-Z]\w*")


class Call(NamedTuple):
    """What would make the same source from its template again."""

    params: Mapping[str, Value]
    entry: str | None
    options: tuple[str, ...]
    entries: tuple[str, ...] = ()  # a module's, before parameters were put in
    resource: str | None = None  # "package:path", if the template was named so


class Source(NamedTuple):
    """One kernel or one module, ready to be keyed and compiled."""

    name: str
    unit: Unit
    entry: str  # for a module, its entries with commas between
    options: tuple[str, ...]
    call: Call
    min_sm: int
    arch_specific: bool
    entries: tuple[str, ...] = ()  # only a module has any


class Template(NamedTuple):
    name: str
    unit: Unit
    block: KernelBlock
    resource: str | None = None

    @classmethod
    def from_file(cls, path: str, include_dirs: Iterable[str] = ()) -> "Template":
        unit = includes.gather(text.read(path), os.path.basename(path), path, list(include_dirs))
        return cls.from_unit(unit)

    @classmethod
    def from_text(cls, source: str, include_dirs: Iterable[str] = ()) -> "Template":
        source = text.normalise(text.check(source, "the source"))
        return cls.from_unit(includes.gather(source, "<source>", None, list(include_dirs)))

    @classmethod
    def from_unit(cls, unit: Unit) -> "Template":
        where = unit.paths.get(unit.filename, unit.filename)
        return cls(os.path.splitext(unit.filename)[0], unit, block.parse(unit.text, where))

    def instantiate(
        self, given: Mapping[str, object], entry: str | None = None, options: tuple[str, ...] = ()
    ) -> Source:
        pattern = entry or self.block.entry or self._only_kernel()
        params = self._params(given, [pattern], must_use_all=not entry)
        spelled = substitute(pattern, params)
        name = spelled.partition("<")[0].strip() if self.name == "<source>" else self.name
        return self._to_source(name, spelled, Call(params, entry, options, (), self.resource))

    def instantiate_module(
        self, given: Mapping[str, object], entries: Sequence[str] = (), options: tuple[str, ...] = ()
    ) -> Source:
        patterns = self.module_entries(entries)
        params = self._params(given, patterns, must_use_all=False)
        spelled = tuple(sorted({substitute(pattern, params) for pattern in patterns}))
        call = Call(params, None, options, patterns, self.resource)
        return self._to_source(self.name, ", ".join(spelled), call)._replace(entries=spelled)

    def module_entries(self, given: Sequence[str] = ()) -> tuple[str, ...]:
        return tuple(given or self.block.entries or filter(None, (EVERY_KERNEL, self.block.entry)))

    def _params(self, given: Mapping[str, object], patterns: Sequence[str], must_use_all: bool) -> dict[str, Value]:
        """The value of each parameter that the patterns name."""
        params = {parameter.name: parameter.values[0] for parameter in self.block.params}
        params |= {name: self.parameter(name).accept(value, self.name) for name, value in given.items()}
        pattern = text.check(", ".join(patterns), "the entry")
        named = _IDENTIFIER.findall(pattern)
        for name in params if must_use_all else given:
            if name not in named:
                raise TemplateError(
                    f"{self.name}: the parameter {name} would have no effect, because the entry {pattern!r} "
                    f'does not name it. Write the entry as "kernel<{name}>".'
                )
        return {name: params[name] for name in params if name in named}

    def _to_source(self, name: str, entry: str, call: Call) -> Source:
        options = normalise(self.block.options) + call.options
        unit = includes.with_defines(self.unit, options)
        return Source(name, unit, entry, options, call, self.block.min_sm, self.block.arch_specific)

    def combinations(self, given: Mapping[str, object], entry: str | None = None) -> list[dict[str, object]]:
        """Every listed value of what `given` leaves open. A given value may itself be a list."""
        self.check_variants(given, [entry])
        axes = self._axes(given, entry)
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def check_variants(self, given: Mapping[str, object], entries: Iterable[str | None]) -> None:
        """Count the combinations of all these entries, without listing them."""
        if sum(math.prod(map(len, self._axes(given, entry).values())) for entry in entries) > MAX_COMBINATIONS:
            raise TemplateError(f"{self.name} has over {MAX_COMBINATIONS:,} variants to build. Fix some parameters.")

    def _axes(self, given: Mapping[str, object], entry: str | None) -> dict[str, Sequence[object]]:
        named = _IDENTIFIER.findall(entry or self.block.entry or "")
        axes: dict[str, Sequence[object]] = {p.name: p.values for p in self.block.params if p.name in named}
        return axes | {name: value if isinstance(value, list | tuple) else [value] for name, value in given.items()}

    def parameter(self, name: str) -> TemplateParameter:
        declared = {parameter.name: parameter for parameter in self.block.params}
        if name not in declared:
            takes = f"It takes {', '.join(declared)}." if declared else "It declares none."
            raise TemplateError(f"{self.name} has no parameter {name!r}.{suggest(name, declared)} {takes}")
        return declared[name]

    def _only_kernel(self) -> str:
        names = [kernel.name for kernel in scan.kernels(self.unit.text)]
        if len(names) == 1:
            return names[0]
        found = f"has {len(names)} kernels ({', '.join(names)})" if names else "has no __global__ function in sight"
        where = self.unit.paths.get(self.unit.filename, "the source")
        alternative = " jitcache.module gives them all." if names else ""
        raise TemplateError(f"{where} {found}. Name one with entry=, or in the kernel block.{alternative}")


def substitute(pattern: str, params: Mapping[str, Value]) -> str:
    """An entry with its parameters' values in place of their names."""
    return " ".join(_IDENTIFIER.sub(lambda match: spell(params.get(match[0], match[0])), pattern).split())


def label(source: Source) -> str:
    """What messages call it."""
    return f"the module {source.name} ({source.entry})" if source.entries else source.entry
