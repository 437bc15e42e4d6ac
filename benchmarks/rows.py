"""What a row is, and how its contestants are measured and judged."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from .processes import JobFailed, Unavailable
from .work import Work

GRADPOOL = "gradpool"


@dataclasses.dataclass(frozen=True)
class Contestant:
    """gradpool or a peer, on some work.

    `measure(work, *options)` starts its jobs, which check their own results, and ends them.
    """

    name: str
    measure: Callable[..., Any]
    work: Work
    options: tuple[Any, ...] = ()

    @property
    def is_gradpool(self) -> bool:
        return self.name.startswith(GRADPOOL)


@dataclasses.dataclass(frozen=True)
class Row:
    """One line of the table: gradpool beside its peers, of which the best counts.

    A peer may be gradpool itself, on other work.

    `kind` says what `target` bounds: "gain" is at least peer / gradpool, "cost" at most
    gradpool / peer, and "limit" at most gradpool's own figure.
    """

    name: str  # "group/row"
    title: str
    subject: Contestant
    peers: tuple[Contestant, ...] = ()
    target: float | None = None
    kind: Literal["gain", "cost", "limit"] = "gain"
    unit: str = "s"
    figure: Callable[[Any], float] = statistics.median  # of what `measure` returned


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One contestant's figure for a row, or why it has none."""

    name: str
    value: float | None = None
    raw: Any = None
    absent: str | None = None  # why it was not measured
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """A row once it is measured and judged."""

    name: str
    title: str
    unit: str
    kind: str
    target: float | None
    gradpool: Measurement
    peers: list[Measurement]
    ratio: float | None
    verdict: Literal["met", "missed", "no target", "not measured", "FAILED"]


def run_rows(rows: Iterable[Row], *, scale: float, peers: bool) -> Iterator[Result]:
    """Measures the rows, one contestant at a time. One that several rows share is run once."""
    done: dict[Contestant, Measurement] = {}

    def measured(contestant: Contestant, row: Row) -> Measurement:
        if not (peers or contestant.is_gradpool):
            return Measurement(contestant.name, absent="skipped")
        if contestant not in done:
            done[contestant] = _measure(contestant, scale)
        found = done[contestant]
        if found.raw is None:
            return found
        return dataclasses.replace(found, value=float(row.figure(found.raw)))

    for row in rows:
        yield judge(row, measured(row.subject, row), [measured(peer, row) for peer in row.peers])


def judge(row: Row, ours: Measurement, peers: list[Measurement]) -> Result:
    best = min((peer.value for peer in peers if peer.value is not None), default=None)
    ratio = None
    if ours.value and best:
        ratio = best / ours.value if row.kind == "gain" else ours.value / best
    figure = ours.value if row.kind == "limit" else ratio

    verdict: Any
    if any(each.error for each in (ours, *peers)):
        ratio, verdict = None, "FAILED"
    elif row.target is None:
        verdict = "no target"
    elif figure is None:
        verdict = "not measured"
    elif figure < row.target if row.kind == "gain" else figure > row.target:
        verdict = "missed"
    else:  # a peer that is absent might have been the best
        verdict = "not measured" if any(peer.absent for peer in peers) else "met"
    return Result(row.name, row.title, row.unit, row.kind, row.target, ours, peers, ratio, verdict)


def _measure(contestant: Contestant, scale: float) -> Measurement:
    try:
        raw = contestant.measure(contestant.work.scaled(scale), *contestant.options)
    except Unavailable as reason:
        return Measurement(contestant.name, absent=str(reason))
    except JobFailed as error:
        return Measurement(contestant.name, error=str(error))
    return Measurement(contestant.name, raw=raw)
