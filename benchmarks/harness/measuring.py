"""Runs the rows' contestants in turn, several times over."""

import os
from collections.abc import Iterator, Sequence
from unittest import mock

import gradpool as gp

from .processes import JobFailed, Unavailable
from .results import Result, Runs, judge
from .rows import Contestant, Row
from .work import Sweep


def run_rows(rows: Sequence[Row], *, scale: float, peers: bool, repeats: int) -> Iterator[Result]:
    """Measures and judges the rows. A contestant that several rows share is run for all of them."""
    done: dict[Contestant, Runs] = {}
    for row in rows:
        if row.subject not in done:
            heat = _heat(row, rows)
            contestants = list(dict.fromkeys(c for each in heat for c in each.contestants))
            count = repeats if any(each.is_timed for each in heat) else 1
            done |= _interleave(contestants, count, scale, peers)
        yield judge(row, [done[contestant] for contestant in row.contestants], scale)


def _heat(first: Row, rows: Sequence[Row]) -> list[Row]:
    """`first`, and every row that shared contestants tie to it."""
    heat = [first]
    for member in heat:
        heat += [r for r in rows if r not in heat and set(r.contestants) & set(member.contestants)]
    return heat


def _interleave(
    contestants: list[Contestant], repeats: int, scale: float, peers: bool
) -> dict[Contestant, Runs]:
    """Goes through the contestants forwards, then backwards, and so on.

    A machine that slows down or speeds up meanwhile then favours none of them.
    """
    runs = {c: Runs(absent=None if peers or c.is_gradpool else "skipped") for c in contestants}
    for repeat in range(repeats):
        for contestant in contestants[:: -1 if repeat % 2 else 1]:
            own = runs[contestant]
            if own.absent or own.error:
                continue
            try:
                own.repeats.append(_measure(contestant, scale))
            except Unavailable as reason:
                own.absent = str(reason)
            except JobFailed as error:
                own.error = str(error)
    return runs


def _measure(contestant: Contestant, scale: float) -> list[object]:
    """What the contestant returned for each of its works."""
    if contestant.simd and gp.simd_level() != "avx512":
        raise Unavailable("no AVX-512")
    with mock.patch.dict(os.environ, {"GRADPOOL_SIMD": contestant.simd} if contestant.simd else {}):
        raw = contestant.measure(contestant.work.scaled(scale), *contestant.options)
    return raw if isinstance(contestant.work, Sweep) else [raw]
