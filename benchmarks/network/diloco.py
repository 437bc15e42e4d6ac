"""How much of its time a DiLoCo worker waits, on a slow link or beside a slow worker.

The figure is the share of its time outside its passes and inner steps. At 25 Mbit/s it syncs two
fragments in 4 bits, every 20 steps of 0.2 s.
"""

import contextlib
import datetime
import time
from typing import Any

import numpy as np

import gradpool as gp

from ..harness import links
from ..harness.processes import pause, require
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.work import LR, Disagreement, Work

_STEP_SECONDS, _SYNC_EVERY = 0.2, 20
_FOUR_BITS = {"compression": "int4", "pull_compression": "int4"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "streaming": {"sync_every": _SYNC_EVERY, "fragments": 2, "delay": 9, "mix": 0.5, **_FOUR_BITS},
    "clock": {"sync_every": datetime.timedelta(seconds=_SYNC_EVERY * _STEP_SECONDS)},
}


def _waiting(work: Work, rate: str, options: str, slowness: int) -> list[float]:
    """The percentage for the first of two workers. The second is `slowness` times as slow."""
    require("torch")
    with links.network(3, rate) as (home, *hosts), contextlib.ExitStack() as stack:
        address = f"{home.ip}:{links.PORT}"
        server = stack.enter_context(links.start(home, _serve, work, address))
        server.receive()
        workers = [
            stack.enter_context(links.start(host, _work, work, address, options, i, slowness**i))
            for i, host in enumerate(hosts)
        ]
        for worker in workers:
            worker.receive()
        for worker in workers:
            worker.resume()
        percentages = [worker.result() for worker in workers]
        server.resume()
        server.result()
    return percentages[:1]


def _serve(work: Work, address: str) -> None:
    """Serves until it is resumed, and then checks that the model has moved down both gradients."""
    server = gp.ParameterServer(num_nodes=2, optimizer=gp.optim.SGD(1))
    server.initialize({f"weights.{i}": array for i, array in enumerate(work.parameters())})
    with gp.serve(server, address):
        pause()
    for index, (now, *others) in enumerate(
        zip(
            server.snapshot().values(), work.parameters(), *map(work.gradients, (0, 1)), strict=True
        )
    ):
        start, gradients = others[0], np.stack(others[1:], axis=1)
        steps = np.linalg.lstsq(gradients * LR, start - now)[0]
        error = np.linalg.norm(gradients * LR @ steps - (start - now)) / np.linalg.norm(start - now)
        if not (steps > 0).all() or not error < 0.3:
            raise Disagreement(f"tensor {index} moved by {steps} steps, with an error of {error}")


def _work(work: Work, address: str, options: str, worker: int, slowness: int) -> float:
    import torch

    import gradpool.torch

    model = links.sleeping_model(work, worker, _STEP_SECONDS * slowness)
    inner, computing = torch.optim.SGD(model.parameters(), LR), []
    inner.register_step_post_hook(lambda *_: computing.append(time.perf_counter() - step_began))
    with gradpool.torch.DiLoCo(
        model, inner, address, worker, transport="tcp", **_OPTIONS[options]
    ) as optimizer:
        pause()
        began = time.perf_counter()
        for _ in range(-(-work.steps // slowness)):
            step_began = time.perf_counter()
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
        return 100 * (1 - sum(computing) / (time.perf_counter() - began))


_WORK = links.model_work(steps=4 * _SYNC_EVERY)

ROWS = [
    Row(
        "links/diloco",
        "DiLoCo at 25 Mbit/s, 16 MB in 4 bits every 4 s: time not computing",
        Contestant(GRADPOOL, _waiting, _WORK, ("25mbit", "streaming", 1)),
        target=5,
        kind="limit",
        unit="%",
    ),
    Row(
        "links/diloco-unequal",
        "DiLoCo by the clock at 100 Mbit/s, beside a worker three times as slow: the fast one's "
        "time not computing",
        Contestant(GRADPOOL, _waiting, _WORK, ("100mbit", "clock", 3)),
        target=10,
        kind="limit",
        unit="%",
    ),
]
