"""A template, and the `Source` that a choice of its parameters gives."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jitcache.errors import TemplateError
from jitcache.templates import block, includes, scan, text
from jitcache.templates.block import KernelBlock
from jitcache.templates.includes import Unit
from jitcache.templates.options import normalise
from jitcache.templates.parameters import TemplateParameter, Value, spell
from jitcache.wording import suggest

MAX_COMBINATIONS = 10_000

_IDENTIFIER = re.compile(r"(?<![\w:])[A-Z]\w*")


class Call(NamedTuple):
    """What would make the same source from its template again."""

    params: Mapping[str, Value]
    entry: str | None
    options: tuple[str, ...]


class Source(NamedTuple):
    """One kernel, ready to be keyed and compiled."""

    name: str
    unit: Unit
    entry: str
    options: tuple[str, ...]
    call: Call
    min_sm: int
    arch_specific: bool


class Template(NamedTuple):
    name: str
    unit: Unit
    block: KernelBlock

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
        params = {parameter.name: parameter.values[0] for parameter in self.block.params}
        params |= {name: self.parameter(name).accept(value, self.name) for name, value in given.items()}
        pattern = text.check(entry or self.block.entry or self._only_kernel(), "the entry")
        named = _IDENTIFIER.findall(pattern)
        for name in given if entry else params:
            if name not in named:
                raise TemplateError(
                    f"{self.name}: the parameter {name} would have no effect, because the entry {pattern!r} "
                    f'does not name it. Write the entry as "kernel<{name}>".'
                )
        spelled = _IDENTIFIER.sub(lambda match: spell(params.get(match[0], match[0])), pattern)
        spelled = " ".join(spelled.split())
        return Source(
            spelled.partition("<")[0].strip() if self.name == "<source>" else self.name,
            self.unit,
            spelled,
            normalise(self.block.options) + options,
            Call({name: params[name] for name in params if name in named}, entry, options),
            self.block.min_sm,
            self.block.arch_specific,
        )

    def combinations(self, given: Mapping[str, object], entry: str | None = None) -> list[dict[str, object]]:
        """Every listed value of what `given` leaves open. A given value may itself be a list."""
        named = _IDENTIFIER.findall(entry or self.block.entry or "")
        axes: dict[str, Sequence[object]] = {p.name: p.values for p in self.block.params if p.name in named}
        axes |= {name: value if isinstance(value, list | tuple) else [value] for name, value in given.items()}
        if math.prod(map(len, axes.values())) > MAX_COMBINATIONS:
            raise TemplateError(f"{self.name} has over {MAX_COMBINATIONS:,} variants to build. Fix some parameters.")
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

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
        raise TemplateError(f"{where} {found}. Name one with entry=, or in the kernel block.")
