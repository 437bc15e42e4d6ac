"""An elastic job: the pause when a rank is killed, and what a step costs when none is."""

import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import gradpool as gp

from .processes import rank, ranks, require, run
from .rows import GRADPOOL, Contestant, Row
from .timing import time_steps
from .work import Work, verify

_BATCH = 12


def _build(work: Work) -> tuple[Any, Any]:
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(m, n) for n, m in work.shapes))
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def _train(work: Work, model: Any, optimizer: Any, batches: Iterator[Any]) -> Iterator[None]:
    """Takes one step each time it is advanced."""
    import torch

    shape = _BATCH * work.all_steps, work.shapes[0][1]
    data = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for rows in batches:
        optimizer.zero_grad(set_to_none=False)
        (model(data[rows]) - data[rows]).square().mean().backward()
        optimizer.step()
        yield


def _whole_batches(work: Work) -> Iterator[Any]:
    with gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(), group=gp.Group(0, 1)) as order:
        for rows in order.batches(_BATCH * work.all_steps, _BATCH):
            yield rows
            order.step([None])


def _verify(work: Work, model: Any) -> None:
    """Against plain torch, which takes every batch whole. So a lost batch fails the row."""
    reference, sgd = _build(work)
    list(_train(work, reference, sgd, _whole_batches(work)))
    got, expected = ([p.detach().numpy() for p in each.parameters()] for each in (model, reference))
    verify(got, (1, expected))


def _step_rank(work: Work, elastic: bool) -> list[float]:
    import gradpool.torch

    model, sgd = _build(work)
    options = {"elastic": gp.Elastic()} if elastic else {}
    with gradpool.torch.DistributedOptimizer(model, sgd, **options) as optimizer:
        steps = _train(work, model, optimizer, optimizer.batches(_BATCH * work.all_steps, _BATCH))
        seconds = time_steps(lambda: next(steps), work)
    _verify(work, model)
    return seconds


def _pause_rank(work: Work) -> list[float]:
    """The time from the last step before a kill to the next, less an ordinary step's."""
    if os.environ["GRADPOOL_REPLACEMENT"]:  # whose start would take a core from the survivors
        return []
    import gradpool.torch

    model, sgd = _build(work)
    ends = []
    with gradpool.torch.DistributedOptimizer(model, sgd, elastic=gp.Elastic()) as optimizer:
        batches = optimizer.batches(_BATCH * work.all_steps, _BATCH)
        for _ in _train(work, model, optimizer, batches):
            if optimizer.stepped:
                ends.append(time.perf_counter())
            if rank() == 1 and optimizer.steps == work.warm_up:
                os.kill(os.getpid(), signal.SIGKILL)
    _verify(work, model)
    gaps = np.diff(ends)[work.warm_up - 1 :]
    return [float(gaps[0] - np.median(gaps[1:]))]


def _step(work: Work, elastic: bool) -> list[float]:
    require("torch")
    return run(_step_rank, work, elastic, launcher=[*ranks(2), *["--elastic"] * elastic])


def _pause(work: Work) -> list[float]:
    require("torch")
    return run(_pause_rank, work, launcher=[*ranks(3), "--elastic"])


_WORK = Work(((1024, 1024),) * 5, steps=60)

ROWS = [
    Row(
        "elastic/pause",
        "Pause when one of 3 ranks is killed, 21 MB, no batch lost",
        Contestant(GRADPOOL, _pause, _WORK),
        target=0.5,
        kind="limit",
    ),
    Row(
        "elastic/step",
        "Elastic training step, 21 MB, no failure",
        Contestant(GRADPOOL, _step, _WORK, (True,)),
        (Contestant(f"{GRADPOOL}, fixed ranks", _step, _WORK, (False,)),),
        target=1.05,
        kind="cost",
    ),
]
