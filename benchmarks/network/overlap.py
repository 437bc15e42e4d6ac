"""A training step of two hosts on a slow link, which can be hidden behind the backward pass.

DDP's best bucket size is the faster of 0.5 and 1 MB.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import gradpool as gp

from ..harness import links
from ..harness.processes import require
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import LR, Work, verify

_RANKS, _RATE, _COMPUTE_SECONDS = 2, "200mbit", 1.0
_BUCKET_MB = (0.5, 1)  # one and two blocks a bucket; larger ones overlap less


def _step(work: Work, how: str, bucket_mb: float | None = None) -> list[float]:
    require("torch")
    with links.network(_RANKS, _RATE) as hosts, tempfile.TemporaryDirectory() as folder:
        address, store = f"{hosts[0].ip}:{links.PORT}", Path(folder, "store").as_uri()
        return links.run_on(hosts, _rank, work, how, bucket_mb, address, store)[0]


def _best_ddp(work: Work) -> list[float]:
    return min((_step(work, "ddp", size) for size in _BUCKET_MB), key=statistics.median)


def _rank(
    rank: int, work: Work, how: str, bucket_mb: float | None, address: str, store: str
) -> list[float]:
    import torch
    import torch.distributed as dist

    import gradpool.torch

    model = links.sleeping_model(work, rank, _COMPUTE_SECONDS)
    sgd = torch.optim.SGD(model.parameters(), LR)
    with gp.Group(rank, _RANKS, address, host=str(rank)) as group:
        if how == "wrapper":
            with gradpool.torch.DistributedOptimizer(model, sgd, group=group) as optimizer:
                seconds = _time(work, model, optimizer)
        else:
            dist.init_process_group("gloo", store, rank=rank, world_size=_RANKS)
            ddp = torch.nn.parallel.DistributedDataParallel(
                model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
            )
            if how == "hook":
                ddp.register_comm_hook(group, gradpool.torch.all_reduce_hook)
            seconds = _time(work, ddp, sgd)
            group.barrier()
            dist.destroy_process_group()
    share = -LR * work.all_steps / _RANKS
    moves = [(share, work.gradients(worker)) for worker in range(_RANKS)]
    verify([p.detach().numpy() for p in model.parameters()], (1, work.parameters()), *moves)
    return seconds


def _time(work: Work, model: Any, optimizer: Any) -> list[float]:
    def step() -> None:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

    return time_steps(step, work)


_WORK = links.model_work(steps=4)
_WRAPPER = Contestant(GRADPOOL, _step, _WORK, ("wrapper",))
_TUNED = Contestant("DDP at its best bucket size", _best_ddp, _WORK)
_TITLE = "Training step at 200 Mbit/s, 16 MB and 1 s of compute"

ROWS = [
    Row("links/step-tuned", _TITLE, _WRAPPER, (_TUNED,), 0.98),
    Row(
        "links/step-defaults",
        _TITLE,
        _WRAPPER,
        (Contestant("DDP at its defaults", _step, _WORK, ("ddp",)),),
        1.4,
    ),
    Row(
        "links/hook",
        "DDP step at 200 Mbit/s with `all_reduce_hook`",
        Contestant(GRADPOOL, _step, _WORK, ("hook", _BUCKET_MB[0])),
        (_TUNED,),
        0.95,
    ),
]
