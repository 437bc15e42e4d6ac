"""The one way in which a step is timed."""

import time
from collections.abc import Callable
from typing import TypeAlias

from .work import Sweep, Work

Seconds: TypeAlias = list[list[float]]  # of each step, for each work of a sweep


def time_steps(step: Callable[[], object], work: Work) -> list[float]:
    """Takes `work.all_steps` steps back to back; the seconds of each one after the warm-up."""
    seconds = []
    for _ in range(work.all_steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return seconds[work.warm_up :]


def time_each(sweep: Sweep, measure: Callable[..., list[float]], *options: object) -> Seconds:
    return [measure(work, *options) for work in sweep]
