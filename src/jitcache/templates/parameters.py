"""A template's parameters: which values each takes, and how a value is written in C++."""

import math
import operator
from typing import Any, NamedTuple

from jitcache import dtypes
from jitcache.errors import TemplateError
from jitcache.wording import suggest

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
    return str(value).lower() if isinstance(value, bool) else str(value)
