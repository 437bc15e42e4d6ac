"""An asynchronous server under load. These rows have no peer."""

import statistics

import numpy as np

import gradpool as gp

from ..harness.processes import Job, rank, ranks, report, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import LR, MB, Work, verify, verify_sgd
from .server import serving

_BURSTS = 5


def _throughput(work: Work, workers: int) -> list[float]:
    with serving(work) as (_, address):
        return run(push_in_bursts, work, address, launcher=ranks(workers))


def push_in_bursts(work: Work, address: str) -> list[float]:
    """The pushes a second of each burst, in which the workers share `work.steps` pushes."""
    gradients = work.gradients()
    with gp.Group() as group, gp.ParameterServerClient(address, rank()) as client:
        share = max(1, work.steps // group.world_size)
        bursts = Work(work.shapes, _BURSTS)

        def burst() -> None:
            for _ in range(share):
                client.push_gradients(gradients)
            group.barrier()

        seconds = time_steps(burst, bursts)
        pushes = share * group.world_size
        verify_sgd(client.pull_parameters().values(), work, pushes * bursts.all_steps)
    return [pushes / each for each in seconds]


def _pull_latency(work: Work) -> list[float]:
    with (
        serving(work, optimizer=gp.optim.SGD(LR)) as (_, address),
        Job(_push_forever, work, address, launcher=ranks(2)) as writers,
    ):
        writers.receive()
        return run(_pull, work, address)


def _push_forever(work: Work, address: str) -> None:
    gradients = work.gradients()
    with gp.Group() as group, gp.ParameterServerClient(address, rank()) as client:
        client.push_gradients(gradients)
        group.barrier()
        report(None)
        while True:
            client.push_gradients(gradients)


def _pull(work: Work, address: str) -> list[float]:
    parameters = work.parameters()
    with gp.ParameterServerClient(address) as client:
        seconds = time_steps(lambda: client.pull_parameters(out=parameters), work)
        version = client.get_local_version()
        client.pull_parameters(min_version=version + 1)  # shows that the writers are still pushing
    # Rounding adds up over so many steps, so the reference takes them in float32 too.
    [expected], [gradient] = work.parameters(), work.gradients()
    change = np.float32(LR) * gradient
    for _ in range(version):
        expected -= change
    verify(parameters, (1, [expected]), tolerance=0.1 / (version + 100))
    return seconds


def _percentile_99(seconds: list[float]) -> float:
    return statistics.quantiles(seconds, n=100, method="inclusive")[-1]


_PULLS = Contestant(GRADPOOL, _pull_latency, Work.of(4 * MB, steps=1000))

ROWS = [
    *(
        Row(
            f"load/pushes-{workers}",
            f"Pushes of 4 MB, {workers} asynchronous worker{'s' * (workers > 1)}",
            Contestant(GRADPOOL, _throughput, Work.of(4 * MB, steps=128), (workers,)),
            unit="/s",
        )
        for workers in (1, 4, 16)
    ),
    Row("load/pull-median", "Pull of 4 MB while 2 workers push: median", _PULLS),
    Row(
        "load/pull-p99",
        "Pull of 4 MB while 2 workers push: 99th percentile",
        _PULLS,
        figure=_percentile_99,
    ),
]
