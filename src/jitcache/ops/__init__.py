"""The built-in operators. Each module is imported when one of its operators is first asked for."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jitcache.ops.operator import Operator

_MODULES = {"rmsnorm": "norm"}
__all__ = list(_MODULES)


def __getattr__(name: str) -> "Operator":
    if name not in _MODULES:
        from jitcache.wording import suggest

        raise AttributeError(f"there is no built-in operator {name!r}.{suggest(name, _MODULES)}")
    operator: Operator = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    globals()[name] = operator
    return operator


def __dir__() -> list[str]:
    return __all__
