"""Fit one of our functions to the signature that another library's release gives it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jitcache.compat.options import refuse

REQUIRED = inspect.Parameter.empty


class DriftError(Exception):
    """Their signature has changed in a way that ours cannot follow."""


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
    """`ours`, callable as theirs is. An argument that only they have is accepted at its default."""
    parameters, names = inspect.signature(ours).parameters, list(theirs or ())
    if theirs is None or any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        return ours
    added = [name for name in names if name not in parameters and theirs[name] is REQUIRED]
    required = [each for each in parameters.values() if each.default is REQUIRED and each.kind is not each.VAR_KEYWORD]
    dropped = [each.name for each in required if each.name not in theirs]
    if added or dropped:
        changes = [f"takes {name}" for name in added] + [f"has no {name}" for name in dropped]
        raise DriftError(f"it now {', and '.join(changes)}")
    if names == list(parameters)[: len(names)]:
        return ours
    foreign = {name: theirs[name] for name in names if name not in parameters}

    def fitted(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        refuse(ours.__name__, **{name: _differs(given.pop(name, usual), usual) for name, usual in foreign.items()})
        return ours(**given)

    return fitted


def _differs(value: object, usual: object) -> bool:
    return value is not usual and (hasattr(value, "shape") or value != usual)
