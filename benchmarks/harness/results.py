"""Turns what the contestants returned into a row's figures, ratio and verdict."""

import dataclasses
import statistics
from typing import Any, Literal, TypeAlias

from .rows import GRADPOOL, Row
from .work import Sweep

Verdict: TypeAlias = Literal["met", "at the limit", "missed", "no target", "not measured", "FAILED"]


@dataclasses.dataclass
class Runs:
    """What a contestant returned, for each repeat and each size, or why it returned nothing."""

    repeats: list[list[Any]] = dataclasses.field(default_factory=list)
    absent: str | None = None  # why it was not measured
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One contestant's figure at one size, or why it has none."""

    name: str
    value: float | None = None  # the median of `repeats`
    repeats: list[float] = dataclasses.field(default_factory=list)
    absent: str | None = None
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Size:
    """A row's contestants at one of the sizes that it sweeps."""

    label: str
    gradpool: Measurement
    peers: list[Measurement]
    ratio: float | None
    floor: Measurement | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """A row once it is measured and judged. Of a sweep, the size with the median ratio counts."""

    name: str
    title: str
    unit: str
    kind: str
    target: float | None
    gradpool: Measurement
    peers: list[Measurement]
    ratio: float | None
    spread: tuple[float, float] | None  # the least and the greatest ratio of a single repeat
    sizes: list[Size]  # of a sweep, from the worst ratio to the best
    verdict: Verdict
    has_rival: bool = False  # as its row
    floor: Measurement | None = None

    @property
    def share(self) -> float | None:
        """How much of the machine's limit gradpool reaches."""
        return self.floor and _ratio("gain", self.gradpool.value, self.floor.value)

    @property
    def is_loss(self) -> bool:
        """Whether another library is ahead, by enough to show in three digits."""
        return self.has_rival and self.ratio is not None and self.gain(self.ratio) < 0.9995

    def gain(self, ratio: float) -> float:
        """One of this row's ratios as the peer's figure over gradpool's."""
        return ratio if self.kind == "gain" else 1 / ratio


def judge(row: Row, runs: list[Runs], scale: float = 1) -> Result:
    """`runs` has an entry for each of `row.contestants`."""
    work = row.subject.work.scaled(scale)
    labels = [each.label for each in work] if isinstance(work, Sweep) else [""]
    sizes = [_size(row, label, index, runs) for index, label in enumerate(labels)]
    if row.kind == "evenness":
        assert isinstance(work, Sweep)
        sizes = [_slowest_beside_fastest(sizes, work)]
    sizes.sort(key=lambda size: size.ratio or 0, reverse=row.kind == "cost")
    middle = sizes[(len(sizes) - 1) // 2]
    verdict = "FAILED" if any(own.error for own in runs) else _verdict(row, middle)
    ratio = None if verdict == "FAILED" else middle.ratio
    return Result(
        row.name,
        row.title,
        row.unit,
        row.kind,
        row.target,
        middle.gradpool,
        middle.peers,
        ratio,
        _spread(row.kind, middle) if ratio else None,
        sizes if len(sizes) > 1 else [],
        verdict,
        row.has_rival,
        middle.floor,
    )


def best(peers: list[Measurement]) -> Measurement | None:
    """The measured peer with the least figure."""
    measured = [peer for peer in peers if peer.value is not None]
    return min(measured, key=lambda peer: peer.value or 0, default=None)


def _size(row: Row, label: str, index: int, runs: list[Runs]) -> Size:
    ours, *peers = (
        Measurement(contestant.name, absent=own.absent, error=own.error)
        if own.absent or own.error
        else _measurement(contestant.name, [float(row.figure(raw[index])) for raw in own.repeats])
        for contestant, own in zip(row.contestants, runs, strict=True)
    )
    floor = peers.pop() if row.floor else None
    peer = best(peers)
    ratio = _ratio(row.kind, ours.value, peer.value if peer else None)
    return Size(label, ours, peers, ratio, floor)


def _measurement(name: str, repeats: list[float]) -> Measurement:
    return Measurement(name, statistics.median(repeats), repeats)


def _slowest_beside_fastest(sizes: list[Size], sweep: Sweep) -> Size:
    """The two sizes of a sweep with the fewest and the most bytes a second."""
    if sizes[0].gradpool.value is None:
        return sizes[0]
    rates = [
        _measurement(f"{GRADPOOL}, {size.label}", [work.nbytes / s for s in size.gradpool.repeats])
        for size, work in zip(sizes, sweep, strict=True)
    ]
    rates.sort(key=lambda rate: rate.value or 0)
    return Size("", rates[0], [rates[-1]], _ratio("evenness", rates[0].value, rates[-1].value))


def _ratio(kind: str, ours: float | None, theirs: float | None) -> float | None:
    if not (ours and theirs):
        return None
    return theirs / ours if kind == "gain" else ours / theirs


def _spread(kind: str, size: Size) -> tuple[float, float] | None:
    peer = best(size.peers)
    assert peer
    pairs = zip(size.gradpool.repeats, peer.repeats, strict=True)
    ratios = [ratio for pair in pairs if (ratio := _ratio(kind, *pair))]
    return (min(ratios), max(ratios)) if len(ratios) > 1 else None


def _verdict(row: Row, size: Size) -> Verdict:
    """A limit must hold in every repeat. Any other target is for the median."""
    if row.target is None:
        return "no target"
    if row.kind == "limit":
        if not size.gradpool.repeats:
            return "not measured"
        return "met" if max(size.gradpool.repeats) <= row.target else "missed"
    if size.ratio is None:
        return "not measured"
    if size.ratio > row.target if row.kind == "cost" else size.ratio < row.target:
        cost = size.floor and _ratio("cost", size.gradpool.value, size.floor.value)
        return "at the limit" if cost and cost <= 1.1 else "missed"
    # A peer that is absent might have been the best.
    return "not measured" if any(peer.absent for peer in size.peers) else "met"
