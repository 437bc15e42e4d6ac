"""The machine's limit for a row that memory bounds: a bare loop that moves the same bytes.

It has every advantage: it is compiled for this processor, its arrays lie on cache lines and in huge
pages, and it runs with prefetching and without, of which the faster counts.
"""

import ctypes
import functools
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradpool._native import num_threads

from .processes import Unavailable, run
from .rows import Contestant
from .timing import Seconds, time_each, time_steps
from .work import Sweep, Work

_LINE = 64
FRESH = "*"  # an array that each step allocates, as a result that is returned must be


class Pass(NamedTuple):
    """One sweep through some arrays of the work's size. A letter names each."""

    reads: str = ""
    updates: str = ""  # read, and written in place
    writes: str = ""


def bare_loop(sweep: Sweep, *passes: Pass, threads: int | None = None) -> Contestant:
    """A step of these passes, by default on as many threads as gradpool would use."""
    return Contestant("a bare loop", _measure, sweep, (passes, threads), is_bound=True)


def _measure(sweep: Sweep, passes: tuple[Pass, ...], threads: int | None) -> Seconds:
    if shutil.which("c++") is None:
        raise Unavailable("no C++ compiler")
    return run(time_each, sweep, _time, passes, threads)


def _time(work: Work, passes: tuple[Pass, ...], threads: int | None) -> list[float]:
    lines = work.nbytes // _LINE
    names = set("".join(map("".join, passes))) - {FRESH}
    kept = {name: np.full(_LINE * (lines + 1), 0, np.uint8) for name in names}

    def step(prefetch: bool) -> None:
        arrays = kept | {FRESH: np.empty(_LINE * (lines + 1), np.uint8)}
        for each in passes:
            starts = [-(-arrays[name].ctypes.data // _LINE) * _LINE for name in "".join(each)]
            pointers = (ctypes.c_void_p * len(starts))(*starts)
            _compiled(*map(len, each))(pointers, lines, threads or num_threads(), prefetch)

    both = (time_steps(functools.partial(step, prefetch), work) for prefetch in (False, True))
    return min(both, key=statistics.median)


@functools.cache
def _compiled(reads: int, updates: int, writes: int) -> Callable[..., None]:
    library = Path(tempfile.gettempdir(), f"limit-{reads}-{updates}-{writes}.so")
    options = "-std=c++20 -O3 -march=native -shared -fPIC -pthread"
    options += f" -DREADS={reads} -DUPDATES={updates} -DWRITES={writes}"
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", *options.split(), source, "-o", library], check=True)
    function = ctypes.CDLL(library).run_pass
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_bool
    function.restype = None
    return function
