"""What a worker says about itself: where its time goes, and the numbers that it reports."""

import math
import numbers
import socket
from collections.abc import Mapping
from typing import Annotated, Any, SupportsFloat, TypeAlias

import msgspec

from .._base.stopwatch import Stopwatch
from .._base.wording import quoted

MOST_REPORTED = 16
LONGEST_REPORT_NAME = 64
LONGEST_HOST = 255

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
Host = Annotated[str, msgspec.Meta(max_length=LONGEST_HOST)]
Numbers: TypeAlias = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=LONGEST_REPORT_NAME)], float],
    msgspec.Meta(max_length=MOST_REPORTED),
]
Report: TypeAlias = Mapping[str, SupportsFloat]  # as a user gives it


class Pulse(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Comes with some pushes, a goodbye or a rank's report, and changes only the statistics."""

    spent: tuple[Seconds, Seconds, Seconds]  # so far
    host: Host
    report: Numbers


class Meter(Stopwatch):
    """One worker's stopwatch and report.

    Attributes:
        report: The latest number of each name. It is replaced, never changed.
    """

    __slots__ = ("host", "report")

    def __init__(self) -> None:
        super().__init__()
        self.report: dict[str, float] = {}
        self.host = socket.gethostname().encode(errors="replace").decode()[:LONGEST_HOST]

    def note(self, report: object) -> None:
        """Takes a user's `report`, or raises."""
        new = {name: float(value) for name, value in checked_report(report).items()}
        self.report = updated(self.report, new)

    def pulse(self) -> Pulse:
        return Pulse(self.read(), self.host, self.report)


def updated(report: dict[str, float], new: dict[str, float]) -> dict[str, float]:
    """A copy with the `new` numbers, and without the oldest names if there are too many."""
    both = report | new
    for name in [name for name in report if name not in new][: max(len(both) - MOST_REPORTED, 0)]:
        del both[name]
    return both


def finite(report: Mapping[str, float]) -> dict[str, float | None]:
    """A report as JSON can hold it."""
    return {name: value if math.isfinite(value) else None for name, value in report.items()}


def checked_report(report: object) -> dict[str, SupportsFloat]:
    """A copy of a user's `report`. Torch's tensors stay tensors, since reading waits for a GPU."""
    if not isinstance(report, Mapping):
        raise TypeError(f"report must be a dict such as {{'loss': loss}}, not {quoted(report)}")
    if len(report) > MOST_REPORTED:
        raise ValueError(f"report has {len(report)} entries; it may have {MOST_REPORTED}")
    for name in report:
        if not isinstance(name, str):
            raise TypeError(f"a name in report must be a string, not {quoted(name)}")
        if not 0 < len(name) <= LONGEST_REPORT_NAME or not name.isprintable():
            raise ValueError(
                f"a name in report must be 1 to {LONGEST_REPORT_NAME} printable characters, not "
                f"{quoted(name)}"
            )
    return {name: _number(name, value) for name, value in report.items()}


def _number(name: str, value: Any) -> SupportsFloat:
    number = value
    if math.prod(getattr(value, "shape", [0])) == 1:
        if hasattr(value, "detach") and not value.is_complex():
            copy: SupportsFloat = value.detach().clone()
            return copy
        number = value.item()
    if not isinstance(number, numbers.Real):
        raise TypeError(f"report[{quoted(name)}] must be a number, not {quoted(value)}")
    return float(number)
