"""Checks of plain arguments: numbers, time limits and flags."""

import math
import operator
import os
from typing import Any

from ..errors import GradpoolError
from .wording import quoted

LARGEST_ID = 2**63 - 1
LONGEST_JOB_NAME = 256


class ClosedError(GradpoolError, RuntimeError):
    """Something was used after its `close()`."""


def number(
    name: str, value: Any, *, above: float | None = None, at_most: float = math.inf
) -> float:
    """`value` as a finite float that is at least 0, or greater than `above` if that is given."""
    if type(value) is not float:
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()  # a NumPy or torch scalar
        if isinstance(value, bool) or hasattr(value, "item") or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number, not {quoted(value)}")
        try:
            value = float(value)
        except OverflowError:
            value = math.inf
    result: float = value
    if (result >= 0 if above is None else result > above) and at_most >= result != math.inf:
        return result
    bounds = "at least 0" if above is None else f"above {above:g}"
    if at_most != math.inf:
        bounds += f" and at most {at_most:g}"
    raise ValueError(f"{name} must be finite and {bounds}, not {result!r}")


def seconds(name: str, value: Any) -> float:
    """A time limit above 0. None and infinity mean no limit."""
    return math.inf if value is None or value == math.inf else number(name, value, above=0)


def integer(name: str, value: Any, *, at_least: int = 0, at_most: int = LARGEST_ID) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {quoted(value)}")
    result = operator.index(value)
    if not at_least <= result <= at_most:
        upper = "2**63 - 1" if at_most == LARGEST_ID else at_most
        raise ValueError(f"{name} must be from {at_least} to {upper}, not {result}")
    return result


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {quoted(value)}")
    return bool(value)


def job_name(value: object) -> str:
    """A `job` argument, which is $GRADPOOL_JOB by default. Empty if there is no name."""
    name = os.environ.get("GRADPOOL_JOB", "").strip() if value is None else value
    if not isinstance(name, str):
        raise TypeError(f"job must be a string, not {quoted(name)}")
    if len(name) > LONGEST_JOB_NAME or not name.isprintable():
        raise ValueError(
            f"a job's name must be at most {LONGEST_JOB_NAME} printable characters, not "
            f"{quoted(name)}"
        )
    return name
