"""The one way in which a step is timed."""

import time
from collections.abc import Callable

from .work import Work


def time_steps(step: Callable[[], object], work: Work) -> list[float]:
    """Takes `work.all_steps` steps back to back; the seconds of each one after the warm-up."""
    seconds = []
    for _ in range(work.all_steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return seconds[work.warm_up :]
