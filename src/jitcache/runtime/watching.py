"""See which kernels a function launches. Meanwhile every launch goes through Python."""

import contextlib
from _thread import get_ident
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from jitcache.process import state

if TYPE_CHECKING:
    from jitcache.runtime.arrays import Array
    from jitcache.runtime.kernel import Kernel


class Launched(NamedTuple):
    """A launch, or an operator's launches, that has passed its checks and is about to be made."""

    kernels: tuple["Kernel", ...]  # none if the grid is empty
    stream: int
    written: list["Array"]


Watcher = Callable[[Launched], None]


def current() -> Watcher | None:
    """What is to be told of this thread's launches, if anything."""
    return state.watched.get(get_ident()) if state.watched else None


@contextlib.contextmanager
def by(watcher: Watcher | None) -> Iterator[None]:
    """Tell `watcher`, or with None nobody, of this thread's launches. An enclosing watcher does not see them."""
    outer = current()
    _switch(watcher)
    try:
        yield
    finally:
        _switch(outer)


def _switch(watcher: Watcher | None) -> None:
    if watcher is None:
        state.watched.pop(get_ident(), None)
        return
    state.watched[get_ident()] = watcher
    if state.host:
        state.host.close()
