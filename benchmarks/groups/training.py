"""A whole training step on two ranks: forward, backward, synchronisation and fused AdamW.

The model is 24 blocks of Linear(1024, 1024), LayerNorm and ReLU, with a batch of 8. DDP runs on
Gloo with `gradient_as_bucket_view`.
"""

from collections.abc import Callable
from typing import Any

import gradpool as gp

from ..harness.processes import rank, ranks, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import Work, verify
from .all_reduce import process_group

_RANKS, _BATCH = 2, 8


def _gradpool_rank(work: Work) -> list[float]:
    import gradpool.torch

    model, adamw = _build(work)
    with gradpool.torch.DistributedOptimizer(model, adamw) as optimizer:
        seconds = _time(work, model, optimizer)
    _verify(work, model)
    return seconds


def _ddp_rank(work: Work, backend: str = "gloo") -> list[float]:
    """Gradients live in DDP's buckets, which are reduced during the backward pass."""
    from torch.nn.parallel import DistributedDataParallel

    model, adamw = _build(work)
    with process_group(_RANKS, backend):
        seconds = _time(work, DistributedDataParallel(model, gradient_as_bucket_view=True), adamw)
    _verify(work, model)
    return seconds


def _backend_rank(work: Work) -> list[float]:
    import gradpool.torch  # noqa: F401 (registers the backend)

    return _ddp_rank(work, "gradpool")


def _bare_rank(work: Work) -> list[float]:
    """Does what a mean needs at the least: waits for the other, and rewrites each gradient once."""
    import torch

    model, adamw = _build(work)
    parameters = list(model.parameters())
    with gp.Group() as group:

        def before_step(*_: object) -> None:
            group.barrier()
            torch._foreach_mul_([each.grad for each in parameters], 1 / _RANKS)

        adamw.register_step_pre_hook(before_step)
        return _time(work, model, adamw)


def _build(work: Work) -> tuple[Any, Any]:
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(m, n), nn.LayerNorm(n), nn.ReLU()) for n, m in work.shapes]
    model = nn.Sequential(*blocks)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def _loss(work: Work, model: Any, worker: int) -> Callable[[], Any]:
    import torch

    generator = torch.Generator().manual_seed(worker)
    inputs, targets = torch.randn(2, _BATCH, work.shapes[0][1], generator=generator)
    return lambda: torch.nn.functional.mse_loss(model(inputs), targets)


def _time(work: Work, model: Any, optimizer: Any) -> list[float]:
    loss = _loss(work, model, rank())

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        loss().backward()
        optimizer.step()

    return time_steps(step, work)


def _verify(work: Work, model: Any) -> None:
    """Against plain torch, which takes both ranks' batches in this one process."""
    reference, optimizer = _build(work)
    losses = [_loss(work, reference, worker) for worker in range(_RANKS)]
    for _ in range(work.all_steps):
        optimizer.zero_grad(set_to_none=False)
        for loss in losses:
            (loss() / _RANKS).backward()
        optimizer.step()
    got, expected = ([p.detach().numpy() for p in each.parameters()] for each in (model, reference))
    verify(got, (1, expected))


def _train(work: Work, function: Callable[[Work], list[float]]) -> list[float]:
    require("torch")
    return run(function, work, launcher=ranks(_RANKS))


_WORK = Work(((1024, 1024),) * 24, steps=15)
_FLOOR = Contestant("a barrier and one pass", _train, _WORK, (_bare_rank,), is_bound=True)

ROWS = [
    Row(
        "training/step",
        "Training step, 25 M parameters",
        Contestant(GRADPOOL, _train, _WORK, (_gradpool_rank,)),
        (Contestant("DDP", _train, _WORK, (_ddp_rank,)),),
        1.6,
        floor=_FLOOR,
    ),
    Row(
        "training/backend",
        "DDP on the gradpool backend, 25 M parameters",
        Contestant(GRADPOOL, _train, _WORK, (_backend_rank,)),
        (Contestant("DDP", _train, _WORK, (_ddp_rank,)),),
        1.3,
        floor=_FLOOR,
    ),
]
