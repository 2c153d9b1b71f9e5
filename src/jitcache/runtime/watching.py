"""See which kernels a function launches. Meanwhile every launch goes through Python."""

import contextlib
from _thread import get_ident
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jitcache.process import state

if TYPE_CHECKING:
    from jitcache.runtime.kernel import Kernel


class Launched(NamedTuple):
    kernel: "Kernel"
    stream: int


def current() -> list[Launched] | None:
    """Where this thread's launches are to be noted, if anywhere."""
    return state.watched.get(get_ident()) if state.watched else None


@contextlib.contextmanager
def into(launches: list[Launched] | None) -> Iterator[None]:
    """Note this thread's launches in a list, or with None nowhere. An enclosing watch does not see them."""
    outer = current()
    _switch(launches)
    try:
        yield
    finally:
        _switch(outer)


def _switch(launches: list[Launched] | None) -> None:
    if launches is None:
        state.watched.pop(get_ident(), None)
        return
    state.watched[get_ident()] = launches
    if state.host:
        state.host.close()
