"""The `// /// kernel` block, the TOML in a template's leading comment, and the parameters that it declares."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jitcache import dtypes
from jitcache.errors import TemplateError
from jitcache.wording import suggest

FORMAT_VERSION = 1

_OPENING = re.compile(r"^[ \t]*//[ \t]*///[ \t]*kernel[ \t]*$", re.MULTILINE)
_KEYS: dict[str, tuple[type, str]] = {
    "version": (int, "an integer"),
    "entry": (str, "a string"),
    "entries": (list, "a list of strings"),
    "params": (dict, "a table"),
    "min_sm": (int, "an integer such as 80"),
    "arch_specific": (bool, "true or false"),
    "options": (list, "a list of strings"),
}

Value = str | int | float | bool


class TemplateParameter(NamedTuple):
    name: str
    values: tuple[Value, ...]  # the first is the default
    open: bool  # any other value of the default's type is allowed too

    @property
    def is_dtype(self) -> bool:
        return all(isinstance(value, str) and dtypes.name_of(value) for value in self.values)

    def accept(self, given: Any, template: str) -> Value:
        """The declared value that `given` stands for."""
        value = _plain(given)
        if self.open:
            kind = type(self.values[0])
            if kind is float and type(value) in (int, float) and math.isfinite(value):
                return float(value)
            if kind is not float and type(value) is kind:
                return value
            raise TemplateError(f"{template}: {self.name} takes any {kind.__name__}, not {given!r}.")
        for listed in self.values:
            if type(listed) is type(value) and listed == value:
                return listed
        if dtype := dtypes.name_of(given):
            for listed in self.values:
                if dtypes.name_of(listed) == dtype:
                    return listed
        names = [str(listed) for listed in self.values]
        nearest = suggest(str(given), [*names, *filter(None, map(dtypes.name_of, names))])
        raise TemplateError(f"{template}: {self.name} cannot be {given!r}; it takes {', '.join(names)}.{nearest}")


def _plain(value: Any) -> Any:
    """NumPy's integers count as integers."""
    if isinstance(value, bool | type) or not hasattr(value, "__index__"):
        return value
    return operator.index(value)


def spell(value: Value) -> str:
    """Write a value as C++ does."""
    return str(value).lower() if isinstance(value, bool) else str(value)


class KernelBlock(NamedTuple):
    entry: str | None = None
    params: tuple[TemplateParameter, ...] = ()
    min_sm: int = 0
    arch_specific: bool = False
    options: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()  # of its module


def parse(source: str, where: str) -> KernelBlock:
    opening = _OPENING.search(source)
    if not opening:
        return KernelBlock()

    def refuse(why: str) -> TemplateError:
        return TemplateError(f"{where}: in the kernel block, {why}")

    table = _load(source, opening, refuse)
    version = table.get("version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise refuse(f"version is {version!r}, and this jitcache reads version {FORMAT_VERSION}. Upgrade it.")
    for key, value in table.items():
        if key not in _KEYS:
            raise refuse(f"{key!r} is not a setting.{suggest(key, _KEYS)} Parameters go under [params].")
        kind, expected = _KEYS[key]
        if type(value) is not kind or (isinstance(value, list) and not all(isinstance(item, str) for item in value)):
            raise refuse(f"{key} must be {expected}, not {value!r}.")
    return KernelBlock(
        table.get("entry"),
        tuple(_parameter(name, value, refuse) for name, value in table.get("params", {}).items()),
        table.get("min_sm", 0),
        table.get("arch_specific", False),
        tuple(table.get("options", ())),
        tuple(table.get("entries", ())),
    )


def _load(source: str, opening: re.Match[str], refuse: Callable[[str], TemplateError]) -> dict[str, Any]:
    import tomllib

    # Leading blank lines make the TOML parser's line numbers those of the file.
    lines = [""] * (source.count("\n", 0, opening.start()) + 1)
    for line in map(str.strip, source[opening.end() + 1 :].split("\n")):
        if line and not line.startswith("//"):
            break
        if line[2:].strip() == "///":
            try:
                return tomllib.loads("\n".join([*lines, ""]))
            except (ValueError, RecursionError) as error:
                raise refuse(f"the TOML is not valid: {error}.") from None
        lines.append(line[2:])
    raise refuse("the closing line `// ///` is missing.")


def _parameter(name: str, declared: object, refuse: Callable[[str], TemplateError]) -> TemplateParameter:
    if not re.fullmatch(r"[A-Z][A-Za-z0-9_]*", name):
        hint = f" To set {name}, move it above [params]." if name in _KEYS else ""
        raise refuse(f"the parameter {name!r} must be an identifier that starts with a capital letter.{hint}")
    values = tuple(declared) if isinstance(declared, list) else (declared,)
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise refuse(f"{name} must be a number, a boolean or a list of allowed values, not {declared!r}.")
    return TemplateParameter(name, values, open=isinstance(declared, int | float))
