"""Pieces of messages that several modules share."""

import difflib
from collections.abc import Iterable


def suggestion(wrong: object, choices: Iterable[str]) -> str:
    """The nearest valid choice, if one is near, and then all of them."""
    valid = list(choices)
    nearest = difflib.get_close_matches(str(wrong).strip().lower(), valid, n=1, cutoff=0.5)
    listing = f"Valid choices: {', '.join(valid)}." if valid else "None is accepted."
    return f"Did you mean {nearest[0]!r}? {listing}" if nearest else listing


def cause(error: BaseException) -> str:
    """A foreign exception in one phrase."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a name from a file cannot steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(text))


def size_in_bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return counted(count, "byte")
