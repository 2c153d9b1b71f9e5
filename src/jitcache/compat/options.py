"""Refuse the options of other libraries that would change the result, and that are not implemented."""

from jitcache.errors import ArgumentError


def refuse(function: str, **given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise ArgumentError(f"jitcache's {function} does not implement {name}. Leave it at its default.")
