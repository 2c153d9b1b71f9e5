"""The `JITCACHE_*` variables, and the keywords of `configure` that override them."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jitcache.errors import ArgumentError
from jitcache.wording import suggest


class Settings(NamedTuple):
    dir: str | None = None
    path: tuple[str, ...] = ()
    nvrtc: str | None = None
    lock_timeout: float = 60.0
    compile_timeout: float = 300.0
    emulate: str | None = None
    sync: bool = False
    log: str | None = None


def _path(text: str) -> str:
    if "\0" in text:
        raise ValueError("a path without a NUL character")
    return os.path.abspath(os.path.expanduser(text))


def _paths(text: str) -> tuple[str, ...]:
    return tuple(_path(part.strip()) for part in text.split(":") if part.strip())


_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _quantity(text: str, units: dict[str, Any], expected: str) -> float:
    match = re.fullmatch(r"([0-9]{1,18}\.?[0-9]*|\.[0-9]+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(expected)
    return float(float(match[1]) * units[match[2]])


def parse_seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a time such as 30 (seconds), 5m, 12h or 7d")


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return parse


def _devices(text: str) -> str | None:
    return None if text.lower() in ("0", "false", "no", "off") else text


_PARSERS: dict[str, Callable[[str], Any]] = {
    "dir": _path,
    "path": _paths,
    "nvrtc": _path,
    "lock_timeout": parse_seconds,
    "compile_timeout": parse_seconds,
    "emulate": _devices,
    "sync": _switch,
    "log": _one_of("debug", "info", "warning", "warn", "error", "critical"),
}

_overrides: dict[str, str] = {}
_listeners: list[Callable[[], None]] = []


def variable(name: str) -> str:
    return "JITCACHE_" + name.upper()


def _parse(name: str, text: str) -> Any:
    try:
        return _PARSERS[name](text)
    except ValueError as expected:
        raise ArgumentError(f"{variable(name)} is {text!r}; it must be {expected}.") from None


@functools.lru_cache(maxsize=1)
def _parse_all(texts: tuple[str, ...]) -> Settings:
    return Settings(**{name: _parse(name, text) for name, text in zip(_PARSERS, texts, strict=True) if text})


def current() -> Settings:
    """The settings in force. An empty variable counts as unset."""
    return _parse_all(tuple(_overrides.get(n, os.environ.get(variable(n), "")).strip() for n in _PARSERS))


def configure(**values: object) -> None:
    """Override `JITCACHE_NAME` with the keyword `name`, in this process. `None` drops an override."""
    for name in values:
        if name not in _PARSERS:
            raise ArgumentError(f"configure() has no setting {name!r}.{suggest(name, _PARSERS)}")
    texts = {name: _as_text(name, value) for name, value in values.items() if value is not None}
    for name, text in texts.items():
        if text:
            _parse(name, text)
    for name in values:
        _overrides.pop(name, None)
    _overrides.update(texts)
    for listener in _listeners:
        listener()


def _as_text(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return ("," if name == "emulate" else ":").join(_as_text(name, item) for item in value)
    return (os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)).strip()


def on_configure(listener: Callable[[], None]) -> None:
    """Call `listener` after each `configure`; for state that a hot path keeps instead of asking."""
    _listeners.append(listener)
