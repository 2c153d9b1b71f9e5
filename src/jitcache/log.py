"""The `jitcache` logger, imported only when there is something to say or someone listening."""

import sys

from jitcache import settings
from jitcache.process import state
from jitcache.wording import printable

_INFO, _WARNING = 20, 30


def info(message: str) -> None:
    if "logging" in sys.modules or settings.current().log:
        _emit(_INFO, message)


def warning(message: str) -> None:
    _emit(_WARNING, message)


def warn_once(topic: object, message: str) -> None:
    if topic not in state.warned:
        state.warned.add(topic)
        warning(message)


def _emit(level: int, message: str) -> None:
    import logging

    logger = logging.getLogger("jitcache")
    if chosen := settings.current().log:
        state.logger_level = logger.level if state.logger_level is None else state.logger_level
        logger.setLevel(chosen.upper())
    elif state.logger_level is not None:
        logger.setLevel(state.logger_level)
        state.logger_level = None
    if logger.hasHandlers():
        logger.log(level, "%s", printable(message))
    elif logger.isEnabledFor(level):
        # Python's last-resort handler would drop info messages and the package's name.
        print(f"jitcache: {printable(message)}", file=sys.stderr)
