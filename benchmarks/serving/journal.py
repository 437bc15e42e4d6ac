"""What a journal costs. Its files lie under build/, since /tmp may be in memory.

A journalled step is set against a plain one plus a write and an `fsync` of the push. The figure is
the mean, so that it includes the checkpoints.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import gradpool as gp

from ..harness.processes import ROOT, Job, pause, ranks, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import KB, LR, MB, MOMENTUM, Work, verify_sgd
from .load import push_in_bursts
from .server import serving


def _folder() -> tempfile.TemporaryDirectory[str]:
    (ROOT / "build").mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=ROOT / "build")


@contextlib.contextmanager
def _serving_journalled(work: Work) -> Iterator[tuple[str, str]]:
    """A server's address and checkpoint. The server is killed at the end."""
    with _folder() as folder, Job(_serve, work, path := os.path.join(folder, "model")) as job:
        yield job.receive(), path


def _serve(work: Work, path: str) -> None:
    server = gp.ParameterServer(optimizer=gp.optim.SGD(LR, momentum=MOMENTUM))
    server.initialize(work.parameters())
    with gp.serve(server, checkpoint=path, journal=True) as endpoint:
        pause(endpoint.address)


def _journalled_step(work: Work) -> list[float]:
    with _serving_journalled(work) as (address, path):
        seconds = run(_step, work, address, None)
        run(_verify_files, work, path)
    return seconds


def _verify_files(work: Work, path: str) -> None:
    verify_sgd(gp.ParameterServer.load(path).snapshot().values(), work, work.all_steps)


def _step_and_synced_write(work: Work) -> list[float]:
    with _folder() as folder, serving(work) as (_, address):
        return run(_step, work, address, os.path.join(folder, "pushes"))


def _step(work: Work, address: str, log: str | None) -> list[float]:
    """A server step, after appending the push to `log` and syncing it if that is given."""
    gradients, parameters = work.gradients(), work.parameters()
    with gp.ParameterServerClient(address, 0) as client, open(log or os.devnull, "wb") as file:

        def step() -> None:
            if log is not None:
                file.writelines(array.data for array in gradients)
                file.flush()
                os.fsync(file.fileno())
            client.push_pull(gradients, out=parameters)

        seconds = time_steps(step, work)
    verify_sgd(parameters, work, work.all_steps)
    return seconds


def _seconds_a_push(work: Work, workers: int) -> list[float]:
    with _serving_journalled(work) as (address, _):
        return [1 / rate for rate in run(push_in_bursts, work, address, launcher=ranks(workers))]


def mean(seconds: list[float]) -> float:
    """Not the median, which would leave out the steps that a checkpoint slows."""
    return sum(seconds) / len(seconds)


_STEP, _PUSHES = Work.of(20 * MB, steps=64), Work.of(4 * KB, steps=640)

ROWS = [
    Row(
        "journal/20mb",
        "Journalled server step, 20 MB, checkpoints included",
        Contestant(GRADPOOL, _journalled_step, _STEP),
        (Contestant("gradpool, plus a synced write", _step_and_synced_write, _STEP),),
        1.3,
        "cost",
        figure=mean,
    ),
    Row(
        "journal/16-workers",
        "Journalled pushes of 4 KB from 16 workers: the time a push",
        Contestant(GRADPOOL, _seconds_a_push, _PUSHES, (16,)),
        (Contestant("gradpool, 1 worker", _seconds_a_push, _PUSHES, (1,)),),
        1,
    ),
]
