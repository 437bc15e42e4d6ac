"""Puts users' and peers' values into messages, escaped and of bounded length."""

from collections.abc import Iterable
from itertools import islice


def quoted(value: object) -> str:
    """A user's value for a message: escaped, so that it stays text, and of bounded length."""
    text = repr(value)
    return text if len(text) <= 200 else text[:197] + "..."


def printable(text: str) -> str:
    """A peer's text with its control characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:2000])


def listed(values: Iterable[object]) -> str:
    """The first few of some names or ids, for a message."""
    first = [quoted(value) for value in islice(values, 17)]
    return ", ".join(first[:16]) + (", ..." if len(first) > 16 else "")
