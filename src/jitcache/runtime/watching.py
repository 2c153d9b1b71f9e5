"""See which kernels a function launches. Meanwhile every launch goes through Python."""

import contextlib
import os
from _thread import get_ident
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jitcache.runtime.arrays import Array
    from jitcache.runtime.kernel import Kernel


class Launched(NamedTuple):
    """A launch, or an operator's launches, that has passed its checks and is about to be made."""

    kernels: tuple["Kernel", ...]  # none if the grid is empty
    stream: int
    written: list["Array"]


Watcher = Callable[[Launched], None]


watchers: dict[int, Watcher] = {}  # by thread
os.register_at_fork(after_in_child=watchers.clear)


def current() -> Watcher | None:
    """What is to be told of this thread's launches, if anything."""
    return watchers.get(get_ident()) if watchers else None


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
        watchers.pop(get_ident(), None)
        return
    watchers[get_ident()] = watcher
    from jitcache.runtime import fastpath  # which imports this module

    fastpath.end_session()
