"""Read text files as editors really save them."""

import codecs
import os
import re
import stat
import time

from jitcache.errors import TemplateError
from jitcache.process import reraise_callers_timeout
from jitcache.wording import byte_size

MAX_SOURCE_BYTES = 16 << 20
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

# File times are coarse, so a file that changed this shortly before a read can change again under the same stamp.
SETTLE_NS = 2_000_000_000
_MAX_REMEMBERED = 4096

# Each path's stamp, or None until that can be trusted, and its text. Threads may race to fill it, and a child keep it.
_remembered: dict[str, tuple[tuple[int, ...] | None, str]] = {}


def normalise(text: str) -> str:
    """Drop a byte-order mark and unify line ends, so that each saved form gets the same key."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8, such as a Latin-1 comment, survive a round trip through `encode`."""
    if data.startswith(UTF16_MARKS):
        return normalise(data.decode("utf-16", "replace"))
    text = normalise(data.decode("utf-8", "surrogateescape"))
    # In GBK, Big5 and Shift JIS a character can end with a backslash's byte. At the end of a comment
    # that would swallow the next line of code.
    return text if text.isascii() else re.sub("(?<=[\udc80-\udcff])\\\\(?=\n)", "?", text)


def check(text: str, where: str, limit: int = MAX_SOURCE_BYTES) -> str:
    if len(text) > limit:
        raise too_large(where, limit)
    if "\0" in text:
        raise TemplateError(f"{where} holds a NUL byte, so it is not text. Save it as UTF-8.")
    try:
        encode(text)
    except UnicodeEncodeError as error:
        raise TemplateError(f"{where} is not valid Unicode: {error.reason}.") from None
    return text


def read(path: str, limit: int = MAX_SOURCE_BYTES) -> str:
    """A file's text. While the file is unchanged this costs one stat, and gives the same object, hash and all."""
    try:
        now, status = time.time_ns(), os.stat(path)
        stamp = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        known_stamp, known_text = _remembered.get(path, (None, ""))
        if known_stamp == stamp:
            return known_text
        if not stat.S_ISREG(status.st_mode):
            raise TemplateError(f"cannot read {path}: it is not a regular file.")
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large(path, limit)
            text = check(decode(file.read()), path, limit)
    except OSError as error:
        reraise_callers_timeout(error)
        raise TemplateError(f"cannot read {path}: {error.strerror}.") from None
    if known_text == text:
        text = known_text
    elif len(_remembered) >= _MAX_REMEMBERED:
        _remembered.clear()
    is_settled = now - max(status.st_mtime_ns, status.st_ctime_ns) > SETTLE_NS
    _remembered[path] = (stamp if is_settled else None, text)
    return text


def too_large(where: str, limit: int) -> TemplateError:
    return TemplateError(f"{where} is over the limit of {byte_size(limit)}.")
