"""Fit one of our functions to the signature that another library's release gives it, and refuse what does not fit."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jitcache.errors import ArgumentError

REQUIRED = inspect.Parameter.empty
_OUTPUTS = ("out", "output", "result")  # one argument, which releases of a library spell differently


class DriftError(Exception):
    """Their signature has changed in a way that ours cannot follow."""


def refuse(function: str, **given: bool) -> None:
    """Refuse the options that would change the result, and that are not implemented."""
    for name, is_given in given.items():
        if is_given:
            raise ArgumentError(f"jitcache's {function} does not implement {name}. Leave it at its default.")


def of_function(function: Callable[..., Any]) -> dict[str, object] | None:
    """Each parameter's default, in order; or None if the function does not tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a C extension's
        return None
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return None
    return {each.name: each.default for each in parameters}


def of_op(op: Any) -> dict[str, object]:
    return {each.name: each.default_value if each.has_default_value() else REQUIRED for each in op._schema.arguments}


def fit(ours: Callable[..., Any], theirs: Mapping[str, object] | None) -> Callable[..., Any]:
    """Give `ours` their order and their defaults. An argument that only they have is accepted at its default."""
    parameters = inspect.signature(ours).parameters
    if theirs is None or any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        return ours
    own = {name: each.default for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD}
    output = next((name for name in _OUTPUTS if name in own and name not in theirs), None)
    renamed = {name: output for name in _OUTPUTS if output and name in theirs and name not in own}
    names, usual = list(theirs), {renamed.get(name, name): default for name, default in theirs.items()}

    changes = [f"takes {name}" for name in usual if name not in own and usual[name] is REQUIRED]
    changes += [f"has no {name}" for name in own if name not in usual and own[name] is REQUIRED]
    if changes:
        raise DriftError(f"it now {', and '.join(changes)}")
    foreign = {name: default for name, default in usual.items() if name not in own}
    shared = {name: default for name, default in usual.items() if name in own and default is not REQUIRED}
    defaults = {name: default for name, default in shared.items() if _differs(default, own[name])}
    if not defaults and names == list(own)[: len(names)]:
        return ours

    def fitted(*arguments: Any, **keywords: Any) -> Any:
        spelled = {**dict(zip(names, arguments, strict=False)), **keywords}
        given = {**defaults, **{renamed.get(name, name): value for name, value in spelled.items()}}
        refuse(ours.__name__, **{name: _differs(given.pop(name, value), value) for name, value in foreign.items()})
        return ours(**given)

    return fitted


def _differs(value: object, usual: object) -> bool:
    return value is not usual and (hasattr(value, "shape") or value != usual)
