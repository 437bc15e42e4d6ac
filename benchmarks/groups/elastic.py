"""An elastic job: the pause when a rank is killed, and what a step costs when none is.

One of three ranks gets SIGKILL just after a step. The pause is a survivor's time from that step to
the next applied one, less an ordinary step's. A batch is lost if its step is never applied. The
step without a failure is on two ranks, against the same job with fixed ranks.
"""

import operator
import os
import signal
import time

import gradpool as gp

from ..harness.processes import rank, ranks, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import Work
from . import elastic_peer
from .elastic_work import (
    BATCH,
    RANKS,
    VICTIM,
    build,
    cost_of_kill,
    train,
    verify_training,
    whole_batches,
)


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
]
