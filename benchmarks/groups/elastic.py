"""An elastic job: the pause when a rank is killed, and what a step costs when none is.

One of three ranks gets SIGKILL just after a step. The pause is a survivor's time from that step to
the next applied one, less an ordinary step's. A batch is lost if its step is never applied. The
step without a failure is on two ranks, against the same job with fixed ranks.
"""

import contextlib
import operator
import os
import signal
import time

import numpy as np

import gradpool as gp

from ..harness.processes import rank, ranks, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import Array, Work, verify
from . import elastic_peer
from .elastic_work import (
    BATCH,
    RANKS,
    VICTIM,
    build,
    cost_of_kill,
    loss,
    train,
    verify_training,
    whole_batches,
)

_LOADER_BATCH, _EPOCHS = 64, 3


def _step_rank(work: Work, elastic: bool) -> list[float]:
    import gradpool.torch

    model, sgd = build(work)
    options = {"elastic": gp.Elastic()} if elastic else {}
    with gradpool.torch.DistributedOptimizer(model, sgd, **options) as optimizer:
        steps = train(work, model, optimizer, optimizer.batches(BATCH * work.all_steps, BATCH))
        seconds = time_steps(lambda: next(steps), work)
    verify_training(work, model, whole_batches(work))
    return seconds


def _kill_rank(work: Work) -> dict[str, float]:
    """The model is checked against every batch, so a lost one fails the row."""
    if os.environ["GRADPOOL_REPLACEMENT"]:  # whose start would take a core from the survivors
        return {}
    import gradpool.torch

    model, sgd = build(work)
    ends = []
    with gradpool.torch.DistributedOptimizer(model, sgd, elastic=gp.Elastic()) as optimizer:
        batches = optimizer.batches(BATCH * work.all_steps, BATCH)
        for _ in train(work, model, optimizer, batches):
            if optimizer.stepped:
                ends.append(time.perf_counter())
            if rank() == VICTIM and optimizer.steps == work.warm_up:
                os.kill(os.getpid(), signal.SIGKILL)
    verify_training(work, model, whole_batches(work))
    return cost_of_kill(work, ends)


class _Decoded:
    """A data set whose rows take about as long to make as a small image to decode."""

    def __init__(self, work: Work) -> None:
        self._count, self._width = _LOADER_BATCH * work.steps, work.shapes[0][1]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Array:
        pixels = np.random.default_rng(row).standard_normal((32, self._width), np.float32)
        return np.asarray(pixels.mean(0))


def _epoch_rank(work: Work, elastic: bool) -> list[float]:
    """Each epoch's seconds, with the start of its workers."""
    import torch

    import gradpool.torch

    (model, optimizer), data, seconds = build(work), _Decoded(work), []
    with contextlib.ExitStack() as stack:
        if elastic:
            optimizer = gradpool.torch.DistributedOptimizer(model, optimizer, elastic=gp.Elastic())
            stack.enter_context(optimizer)
            loader = optimizer.loader(data, _LOADER_BATCH, epochs=_EPOCHS, num_workers=4)
        else:
            loader = torch.utils.data.DataLoader(data, _LOADER_BATCH, True, num_workers=4)  # type: ignore[arg-type]
        for _ in range(_EPOCHS):
            began, total = time.perf_counter(), 0
            for rows in loader:
                optimizer.zero_grad()
                loss(model, rows).backward()
                optimizer.step()
                total += rows.double().sum(0).numpy()
            seconds.append(time.perf_counter() - began)
    verify([np.asarray(total)], (1, [sum(data[row].astype(float) for row in range(len(data)))]))
    return seconds


def _epoch(work: Work, elastic: bool) -> list[float]:
    require("torch")
    return run(_epoch_rank, work, elastic, launcher=[*ranks(1), *["--elastic"] * elastic])


def _step(work: Work, elastic: bool) -> list[float]:
    require("torch")
    return run(_step_rank, work, elastic, launcher=[*ranks(2), *["--elastic"] * elastic])


def _kill_one(work: Work) -> dict[str, float]:
    require("torch")
    return run(_kill_rank, work, launcher=[*ranks(RANKS), "--elastic"])


_WORK = Work(((1024, 1024),) * 5, steps=60)
_KILL_WORK = Work(_WORK.shapes, steps=20)
_KILL = Contestant(GRADPOOL, _kill_one, _KILL_WORK)
_TORCHFT = (
    Contestant("torchft at its defaults", elastic_peer.kill_one, _KILL_WORK, (None,)),
    Contestant("torchft tuned", elastic_peer.kill_one, _KILL_WORK, (500,)),
)

ROWS = [
    Row(
        "elastic/pause",
        "Pause when one of 3 ranks is killed, 21 MB",
        _KILL,
        _TORCHFT,
        target=0.5,
        kind="limit",
        figure=operator.itemgetter("pause"),
    ),
    Row(
        "elastic/batches-lost",
        "Batches lost to that kill",
        _KILL,
        _TORCHFT,
        target=0,
        kind="limit",
        unit="",
        figure=operator.itemgetter("lost"),
    ),
    Row(
        "elastic/step",
        "Elastic training step, 21 MB, no failure",
        Contestant(GRADPOOL, _step, _WORK, (True,)),
        (Contestant(f"{GRADPOOL}, fixed ranks", _step, _WORK, (False,)),),
        target=1.05,
        kind="cost",
    ),
    Row(
        "elastic/loader",
        "An epoch through loader with 4 workers, 21 MB, no failure",
        Contestant(GRADPOOL, _epoch, _WORK, (True,)),
        (Contestant("a plain DataLoader", _epoch, _WORK, (False,)),),
        target=1.05,
        kind="cost",
    ),
]
