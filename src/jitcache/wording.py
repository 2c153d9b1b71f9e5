"""Small helpers for messages that people read."""

from collections.abc import Iterable


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a leading space; empty if none is near."""
    import difflib

    by_lower = {word.lower(): word for word in known}
    nearest = difflib.get_close_matches(typed.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes escaped, so it cannot drive a terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def indented(text: str) -> str:
    return "\n".join(f"  {line}".rstrip() for line in text.splitlines())


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{round(count, 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} TiB"
