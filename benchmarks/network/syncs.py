"""What a DiLoCo sync costs: its bytes under SparseLoCo, its round trips, and its time."""

import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import gradpool as gp

from ..harness.links import PORT, network, start
from ..harness.processes import pause, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import KB, LR, MB, Array, Disagreement, Work, verify
from ..serving.server import serving

_RTT_MS = 200
_PLAIN = gp.optim.SGD(1)


def _worker(work: Work, number: int) -> tuple[Any, Any]:
    """A model with fixed gradients, and its inner optimizer."""
    import torch

    model = torch.nn.ParameterList(map(torch.from_numpy, work.parameters()))
    for parameter, gradient in zip(model, work.gradients(number), strict=True):
        parameter.grad = torch.from_numpy(gradient)
    return model, torch.optim.SGD(model.parameters(), LR)


def _verify(model: Iterable[Array], work: Work) -> None:
    verify(model, (1, work.parameters()), (-LR * work.all_steps, work.gradients()))


def _bytes(work: Work, compression: gp.SparseLoCo | None, counter: str) -> Any:
    require("torch")
    return run(_count_bytes, work, compression, counter)


def _count_bytes(work: Work, compression: gp.SparseLoCo | None, counter: str) -> list[float]:
    """Of one worker's sync, as a server on TCP counts them. There are two workers."""
    from gradpool.torch import DiLoCo

    server, pairs = gp.ParameterServer(num_nodes=2), [_worker(work, n) for n in range(2)]
    with gp.serve(server) as endpoint, ThreadPoolExecutor(2) as pool:
        options: dict[str, Any] = {"sync_every": 1, "compression": compression, "transport": "tcp"}
        workers = [DiLoCo(*pair, endpoint.address, **options) for pair in pairs]
        before = getattr(server.stats(), counter)
        for _ in range(work.steps):
            list(pool.map(DiLoCo.step, workers))
        moved = getattr(server.stats(), counter) - before
        list(pool.map(DiLoCo.close, workers))
    served = server.snapshot()["0"]
    if not (work.parameters()[0] - served).sum() > 0:
        raise Disagreement("the model has not moved down its gradients")
    if not all(np.array_equal(model[0].detach(), served) for model, _ in pairs):
        raise Disagreement("a worker's model is not the server's")
    return [moved / (2 * work.steps)]


def _round_trips(work: Work, of_start: bool) -> Any:
    require("torch")
    with (
        network(2, None, rtt_ms=[0, _RTT_MS]) as (far, near),
        start(far, _serve, work, f"{far.ip}:{PORT}") as server,
    ):
        with start(near, _time_worker, work, server.receive()) as job:
            starting, syncs = job.result()
        server.resume()
        server.result()
    return [seconds * 1000 / _RTT_MS for seconds in ([starting] if of_start else syncs)]


def _serve(work: Work, address: str) -> None:
    server = gp.ParameterServer(optimizer=_PLAIN)
    with gp.serve(server, address):
        pause(address)
    _verify(server.snapshot().values(), work)


def _time_worker(work: Work, address: str) -> tuple[float, list[float]]:
    """The seconds to start a job, and those of each step with its sync."""
    from gradpool.torch import DiLoCo

    DiLoCo(*_worker(work, 0), gp.ParameterServer(), sync_every=1).close()  # for the lazy imports
    model, inner = _worker(work, 0)
    began = time.perf_counter()
    with DiLoCo(model, inner, address, sync_every=1) as optimizer:
        return time.perf_counter() - began, time_steps(optimizer.step, work)


def _on_one_host(work: Work, function: Any) -> Any:
    require("torch")
    with serving(work, optimizer=_PLAIN) as (_, address):
        return run(function, work, address)


def _sync(work: Work, address: str) -> list[float]:
    from gradpool.torch import DiLoCo

    model, inner = _worker(work, 0)
    with DiLoCo(model, inner, address, sync_every=1) as optimizer:
        seconds = time_steps(optimizer.step, work)
    _verify([parameter.detach().numpy() for parameter in model], work)
    return seconds


def _push_pull(work: Work, address: str) -> list[float]:
    """An inner step, and the least that a sync needs of its server."""
    (_, inner), arrays = _worker(work, 0), work.parameters()
    with gp.ParameterServerClient(address, 0) as client:
        gradients = client.gradient_arrays()
        for target, gradient in zip(gradients.values(), work.gradients(), strict=True):
            target[...] = LR * gradient
        seconds = time_steps(lambda: (inner.step(), client.push_pull(gradients, out=arrays)), work)
    _verify(arrays, work)
    return seconds


_COUNTED, _SMALL = Work.of(4 * MB, steps=4), Work.of(KB, steps=3)
_TIMED = Work.of(MB, steps=10, tensors=100)

ROWS = [
    *(
        Row(
            f"syncs/sparseloco-{way}",
            f"Bytes {way} in a DiLoCo sync of 4 MB under SparseLoCo, with two workers",
            Contestant(GRADPOOL, _bytes, _COUNTED, (gp.SparseLoCo(), counter)),
            (Contestant(f"{GRADPOOL}, uncompressed", _bytes, _COUNTED, (None, counter)),),
            target,
            unit="B",
        )
        for way, counter, target in (("up", "bytes_received", 120), ("down", "bytes_sent", 20))
    ),
    *(
        Row(
            f"syncs/{name}",
            title,
            Contestant(GRADPOOL, _round_trips, _SMALL, (name == "start",)),
            target=target,
            kind="limit",
            unit="",
            figure=lambda counts: round(statistics.median(counts)),
        )
        for name, title, target in (
            ("round-trips", "Round trips in a DiLoCo sync", 1),
            ("start", "Round trips to start a DiLoCo job, with TLS", 10),
        )
    ),
    Row(
        "syncs/one-host",
        "An inner step and a DiLoCo sync of 100 MB, on one host",
        Contestant(GRADPOOL, _on_one_host, _TIMED, (_sync,)),
        (Contestant(f"{GRADPOOL}, a step and a push_pull", _on_one_host, _TIMED, (_push_pull,)),),
        kind="cost",
    ),
]
