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

_RANKS, _RATE = 2, "200mbit"
_BUCKET_MB = (0.5, 1)  # one and two blocks a bucket; larger ones overlap less
# Relative to one rank's whole move. Without error feedback, int4 would be off by 0.14.
_TOLERANCE = {"int4": 0.05, "fp16": 0.005}


def _step(work: Work, how: str, compute: float, bucket_mb: float | None = None) -> list[float]:
    require("torch")
    with links.network(_RANKS, _RATE) as hosts, tempfile.TemporaryDirectory() as folder:
        address, store = f"{hosts[0].ip}:{links.PORT}", Path(folder, "store").as_uri()
        return links.run_on(hosts, _rank, work, how, compute, bucket_mb, address, store)[0]


def _best_ddp(work: Work, how: str, compute: float) -> list[float]:
    return min((_step(work, how, compute, size) for size in _BUCKET_MB), key=statistics.median)


def _rank(
    rank: int, work: Work, how: str, compute: float, bucket_mb: float, address: str, store: str
) -> list[float]:
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    import gradpool.torch

    model = links.sleeping_model(work, rank, compute)
    sgd = torch.optim.SGD(model.parameters(), LR)
    with gp.Group(rank, _RANKS, address, host=str(rank)) as group:
        if how in ("wrapper", "int4"):
            options = {"group": group, "compression": "int4" if how == "int4" else None}
            with gradpool.torch.DistributedOptimizer(model, sgd, **options) as optimizer:
                seconds = _time(work, model, optimizer)
        else:
            dist.init_process_group("gloo", store, rank=rank, world_size=_RANKS)
            ddp = torch.nn.parallel.DistributedDataParallel(
                model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
            )
            if how == "hook":
                ddp.register_comm_hook(group, gradpool.torch.all_reduce_hook)
            elif how == "fp16":
                ddp.register_comm_hook(None, fp16_compress_hook)
            seconds = _time(work, ddp, sgd)
            group.barrier()
            dist.destroy_process_group()
    share = -LR * work.all_steps / _RANKS
    moves = [(share, work.gradients(worker)) for worker in range(_RANKS)]
    moved = [
        p.detach().numpy() - a for p, a in zip(model.parameters(), work.parameters(), strict=True)
    ]
    verify(moved, *moves, tolerance=_TOLERANCE.get(how, 1e-4))
    return seconds


def _time(work: Work, model: Any, optimizer: Any) -> list[float]:
    def step() -> None:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

    return time_steps(step, work)


_WORK = links.model_work(steps=4)
_WRAPPER = Contestant(GRADPOOL, _step, _WORK, ("wrapper", 1.0))
_TUNED = Contestant("DDP at its best bucket size", _best_ddp, _WORK, ("ddp", 1.0))
_TITLE = "Training step at 200 Mbit/s, 16 MB and 1 s of compute"
_INT4 = Contestant(GRADPOOL, _step, _WORK, ("int4", 0.2))
_INT4_TITLE = "Training step in `int4` at 200 Mbit/s, 16 MB and 0.2 s of compute"

ROWS = [
    Row("links/step-tuned", _TITLE, _WRAPPER, (_TUNED,), 0.98),
    Row(
        "links/step-defaults",
        _TITLE,
        _WRAPPER,
        (Contestant("DDP at its defaults", _step, _WORK, ("ddp", 1.0)),),
        1.4,
    ),
    Row(
        "links/hook",
        "DDP step at 200 Mbit/s with `all_reduce_hook`",
        Contestant(GRADPOOL, _step, _WORK, ("hook", 1.0, _BUCKET_MB[0])),
        (_TUNED,),
        0.95,
    ),
    Row(
        "links/step-int4",
        _INT4_TITLE,
        _INT4,
        (Contestant(_TUNED.name, _best_ddp, _WORK, ("ddp", 0.2)),),
        2.5,
    ),
    Row(
        "links/step-int4-fp16",
        _INT4_TITLE,
        _INT4,
        (Contestant("DDP with its fp16 hook", _best_ddp, _WORK, ("fp16", 0.2)),),
        1.4,
    ),
]
