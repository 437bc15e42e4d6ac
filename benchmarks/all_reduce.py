"""The mean over ranks, in place. Each contestant is given one flat array, the best case of all."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

import gradpool as gp

from .processes import mpi_ranks, rank, ranks, rendezvous, require, run
from .rows import GRADPOOL, Contestant, Row
from .timing import time_steps
from .work import KB, MB, Array, Work, verify_mean


@contextlib.contextmanager
def process_group(size: int, backend: str = "gloo") -> Iterator[None]:
    import torch.distributed as dist

    dist.init_process_group(backend, rendezvous(), rank=rank(), world_size=size)
    yield
    dist.destroy_process_group()


def _gradpool(work: Work, size: int, transport: str = "auto") -> list[float]:
    return run(_gradpool_rank, work, size, transport, launcher=ranks(size))


def _gradpool_rank(work: Work, size: int, transport: str) -> list[float]:
    [array] = work.gradients(rank())
    with gp.Group(transport=transport) as group:
        return _time(work, size, array, lambda: group.all_reduce(array))


def _gloo(work: Work, size: int) -> list[float]:
    require("torch")
    return run(_gloo_rank, work, size, launcher=ranks(size))


def _gloo_rank(work: Work, size: int) -> list[float]:
    """A sum in place, then a scaling in place."""
    import torch

    [array] = work.gradients(rank())
    tensor = torch.from_numpy(array)

    def mean() -> None:
        torch.distributed.all_reduce(tensor)
        tensor.mul_(1 / size)

    with process_group(size):
        return _time(work, size, array, mean)


def _mpi(work: Work, size: int) -> list[float]:
    return run(_mpi_rank, work, size, launcher=mpi_ranks(size))


def _mpi_rank(work: Work, size: int) -> list[float]:
    """The buffer interface with `IN_PLACE`, which pickles and copies nothing, then a scaling."""
    from mpi4py import MPI

    [array] = work.gradients(rank())
    share = np.float32(1 / size)

    def mean() -> None:
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)
        np.multiply(array, share, out=array)

    return _time(work, size, array, mean)


def _time(work: Work, size: int, array: Array, mean: Callable[[], object]) -> list[float]:
    seconds = time_steps(mean, work)
    # The ranks have been equal since the first step, so the check needs a step of its own.
    inputs = [work.gradients(index) for index in range(size)]
    np.copyto(array, inputs[rank()][0])
    mean()
    verify_mean([array], inputs)
    return seconds


def _rows(
    name: str, title: str, work: Work, size: int, gloo: float, mpi: float | None
) -> Iterator[Row]:
    ours = Contestant(GRADPOOL, _gradpool, work, (size,))
    for suffix, peer, target in (
        ("gloo", Contestant("Gloo", _gloo, work, (size,)), gloo),
        ("mpi", Contestant("Open MPI", _mpi, work, (size,)), mpi),
    ):
        yield Row(f"all-reduce/{name}-{suffix}", f"All-reduce, {title}", ours, (peer,), target)


_LARGE = Work.of(100 * MB, steps=15)

ROWS = [
    *_rows("100mb", "100 MB", _LARGE, 2, gloo=3, mpi=2),
    *_rows("4mb", "4 MB", Work.of(4 * MB, steps=200), 2, gloo=6, mpi=1),
    *_rows("4kb", "4 KB", Work.of(4 * KB, steps=2000), 2, gloo=6, mpi=None),
    Row(
        "all-reduce/100mb-tcp",
        "All-reduce, 100 MB over TCP",
        Contestant(GRADPOOL, _gradpool, _LARGE, (2, "tcp")),
        (Contestant("Gloo", _gloo, _LARGE, (2,)),),
        1,
    ),
    *_rows("4-ranks", "100 MB, 4 ranks", Work.of(100 * MB, steps=9), 4, gloo=2, mpi=None),
]
