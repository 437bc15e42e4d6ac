"""The mean over ranks, in place. Each contestant is given one flat array, the best case of all.

There are two ranks, unless the row says four.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

import gradpool as gp

from ..harness.limit import Pass, bare_loop
from ..harness.processes import mpi_ranks, rank, ranks, rendezvous, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import Seconds, time_steps
from ..harness.work import Array, Sweep, verify_mean

_Rank: TypeAlias = Callable[..., Seconds]


@contextlib.contextmanager
def process_group(size: int, backend: str = "gloo") -> Iterator[None]:
    import torch.distributed as dist

    dist.init_process_group(backend, rendezvous(), rank=rank(), world_size=size)
    yield
    dist.destroy_process_group()


def _on_ranks(sweep: Sweep, function: _Rank, size: int, *options: object) -> Seconds:
    require("torch")
    launcher = mpi_ranks(size) if function is _mpi else ranks(size)
    return run(function, sweep, size, *options, launcher=launcher)


def _gradpool(sweep: Sweep, size: int, transport: str = "auto") -> Seconds:
    with gp.Group(transport=transport) as group:
        return _time(sweep, size, lambda array: lambda: group.all_reduce(array))


def _gloo(sweep: Sweep, size: int) -> Seconds:
    """A sum in place, then a scaling in place."""
    import torch

    def mean_of(array: Array) -> Callable[[], None]:
        tensor = torch.from_numpy(array)

        def mean() -> None:
            torch.distributed.all_reduce(tensor)
            tensor.mul_(1 / size)

        return mean

    with process_group(size):
        return _time(sweep, size, mean_of)


def _mpi(sweep: Sweep, size: int) -> Seconds:
    """The buffer interface with `IN_PLACE`, which pickles and copies nothing, then a scaling."""
    from mpi4py import MPI

    share = np.float32(1 / size)

    def mean_of(array: Array) -> Callable[[], None]:
        def mean() -> None:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)
            np.multiply(array, share, out=array)

        return mean

    return _time(sweep, size, mean_of)


def _time(sweep: Sweep, size: int, mean_of: Callable[[Array], Callable[[], object]]) -> Seconds:
    """`mean_of(array)` returns the call that is timed."""
    seconds = []
    for work in sweep:
        inputs = [work.gradients(index) for index in range(size)]
        [array] = work.gradients(rank())
        mean = mean_of(array)
        seconds.append(time_steps(mean, work))
        # The ranks have been equal since the first step, so the check needs a step of its own.
        np.copyto(array, inputs[rank()][0])
        mean()
        verify_mean([array], inputs)
    return seconds


def _rows(
    name: str, title: str, sweep: Sweep, size: int, gloo: float, mpi: float | None
) -> list[Row]:
    ours = Contestant(GRADPOOL, _on_ranks, sweep, (_gradpool, size))
    return [
        Row(f"all-reduce/{name}-{suffix}", f"All-reduce, {title}", ours, (peer,), target)
        for suffix, peer, target in (
            ("gloo", Contestant("Gloo", _on_ranks, sweep, (_gloo, size)), gloo),
            ("mpi", Contestant("Open MPI", _on_ranks, sweep, (_mpi, size)), mpi),
        )
    ]


def _small(steps: int) -> list[Row]:
    return _rows("4kb", "about 4 KB", Sweep.of(877, 1000, 2**10, steps=steps), 2, gloo=60, mpi=1.2)


# 26,214,400 floats are four of DistributedDataParallel's buckets.
_LENGTHS = (23_456_789, 25_000_000, 26_214_400)
_LARGE = Sweep.alternating(*_LENGTHS, 18_000_001, 27_000_000, 30_000_000, 2**25, steps=9)
_FEW = Sweep.alternating(*_LENGTHS, steps=7)
_GLOO, _MPI = (
    dataclasses.replace(row, floor=bare_loop(_LARGE, Pass(updates="ab"), threads=2))
    for row in _rows("100mb", "about 100 MB", _LARGE, 2, gloo=7, mpi=5)
)
_EVERY_LARGE = Sweep.of(*sorted(work.elements for work in _LARGE), steps=25)

ROWS = [
    _GLOO,
    _MPI,
    dataclasses.replace(_GLOO, name="all-reduce/100mb").beside_avx2(),
    Row(
        "all-reduce/slow-sizes",
        "All-reduce from 72 to 134 MB: the slowest size beside the fastest",
        Contestant(GRADPOOL, _on_ranks, _EVERY_LARGE, (_gradpool, 2)),
        target=0.75,
        kind="evenness",
        unit="B/s",
    ),
    *_rows("4mb", "about 4 MB", Sweep.of(876_543, 10**6, 2**20, steps=100), 2, gloo=8, mpi=1.5),
    _small(steps=1000)[0],
    # Against Open MPI a step takes microseconds. It takes many to outlast a neighbour's burst.
    _small(steps=100_000)[1],
    Row(
        "all-reduce/100mb-tcp",
        "All-reduce, about 100 MB over TCP",
        Contestant(GRADPOOL, _on_ranks, _FEW, (_gradpool, 2, "tcp")),
        (Contestant("Gloo", _on_ranks, _FEW, (_gloo, 2)),),
        1.5,
    ),
    *_rows("4-ranks", "100 MB, 4 ranks", Sweep.alternating(25_000_000, steps=9), 4, 2, None),
]
