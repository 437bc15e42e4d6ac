"""A server whose workers each have a slow link: a synchronous step, and simultaneous uploads."""

import time

import gradpool as gp

from ..harness.links import PORT, model_work, network, run_on, start
from ..harness.processes import pause
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.work import LR, MB, Array, Work, verify

_RATE, _BYTES_A_SECOND = "200mbit", 25e6


def _times(work: Work, workers: int, pulls: bool) -> list[float]:
    """The slowest worker's time for each step. The server's own link is not limited."""
    with (
        network(1 + workers, [None, *[_RATE] * workers]) as (host, *others),
        start(host, _serve, work, workers, f"{host.ip}:{PORT}") as server,
    ):
        each = run_on(others, _work, work, server.receive(), workers, pulls)
        server.resume()
        server.result()
    return [max(step) for step in zip(*each, strict=True)]


def _serve(work: Work, workers: int, address: str) -> None:
    server = gp.ParameterServer(num_nodes=workers, optimizer=gp.optim.SGD(LR))
    server.initialize(work.parameters())
    with gp.serve(server, address):
        pause(address)
    _verify(list(server.snapshot().values()), work, workers)


def _work(worker: int, work: Work, address: str, workers: int, pulls: bool) -> list[float]:
    """Times each step, after an empty one that brings the workers together."""
    gradients, times = work.gradients(worker), []
    with gp.ParameterServerClient(address, worker, transport="tcp") as client:
        model = client.push_pull({}) if pulls else {}
        if not pulls:
            client.push_gradients({})
        for _ in range(work.steps):
            client.pull_parameters([])  # waits for the round
            began = time.perf_counter()
            client.push_pull(gradients, out=model) if pulls else client.push_gradients(gradients)
            times.append(time.perf_counter() - began)
    if pulls:
        _verify(list(model.values()), work, workers)
    return times


def _verify(model: list[Array], work: Work, workers: int) -> None:
    steps = [(-LR * work.steps / workers, work.gradients(worker)) for worker in range(workers)]
    verify(model, (1, work.parameters()), *steps)


def _one_way(work: Work) -> list[float]:
    """From the link's nominal rate, which leaves out the 4% that headers take."""
    return [sum(array.nbytes for array in work.parameters()) / _BYTES_A_SECOND]


_STEP, _UPLOAD = model_work(steps=7), Work.of(100 * MB, steps=1)

ROWS = [
    Row(
        "links/server-step",
        "Synchronous step of 16 MB, 3 workers at 200 Mbit/s",
        Contestant(GRADPOOL, _times, _STEP, (3, True)),
        (Contestant("the model's one-way time", _one_way, _STEP, is_bound=True),),
        target=0.8,
    ),
    Row(
        "links/uploads",
        "Six workers upload 100 MB at once, at 200 Mbit/s each",
        Contestant(GRADPOOL, _times, _UPLOAD, (6, False)),
        (Contestant(f"{GRADPOOL}, one worker", _times, _UPLOAD, (1, False)),),
        target=1.2,
        kind="cost",
    ),
]
