"""Warnings that point at the user's line, however deep inside gradpool they arise."""

import inspect
import warnings

_LIBRARIES = ("gradpool.", "torch.", "contextlib")  # a torch step comes through all three


def users_level() -> int:
    """The caller's `stacklevel` for the nearest frame outside these libraries."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        level, frame = level + 1, frame.f_back
    return level


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=users_level())
