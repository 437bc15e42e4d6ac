"""The training that gradpool and torchft are given in the elastic rows, and its check.

The model is five layers of Linear(1024, 1024) under momentum SGD, and the live ranks share each
batch of 12. The weights are checked against one process on the batches that were applied.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import gradpool as gp

from ..harness.work import Work, verify

BATCH = 12  # which two ranks and three share evenly
RANKS, VICTIM = 3, 1  # of the job in which a rank is killed, as soon as it has warmed up


def build(work: Work) -> tuple[Any, Any]:
    """The model and its optimizer, the same in every process."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(m, n) for n, m in work.shapes))
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def examples(work: Work) -> Any:
    import torch

    shape = BATCH * work.all_steps, work.shapes[0][1]
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def loss(model: Any, inputs: Any) -> Any:
    return (model(inputs) - inputs).square().mean()


def train(work: Work, model: Any, optimizer: Any, batches: Iterable[Any]) -> Iterator[None]:
    """Takes one step each time it is advanced."""
    data = examples(work)
    for rows in batches:
        optimizer.zero_grad(set_to_none=False)
        loss(model, data[rows]).backward()
        optimizer.step()
        yield


def whole_batches(work: Work) -> Iterator[Any]:
    """The examples' indices for each step, in gradpool's order."""
    with gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(), group=gp.Group(0, 1)) as order:
        for rows in order.batches(BATCH * work.all_steps, BATCH):
            yield rows
            order.step([None])


def verify_training(work: Work, model: Any, batches: Iterable[Any]) -> None:
    """Checks the model against plain torch, which takes each of `batches` whole."""
    reference, sgd = build(work)
    list(train(work, reference, sgd, batches))
    got, expected = ([p.detach().numpy() for p in each.parameters()] for each in (model, reference))
    verify(got, (1, expected))


def cost_of_kill(work: Work, ends: Sequence[float]) -> dict[str, float]:
    """The pause and the batches lost, from the times at which a survivor's applied steps ended.

    The pause is the time from the last step before the kill to the next, less an ordinary step's.
    """
    gaps = np.diff(ends)[work.warm_up - 1 :]
    return {"pause": float(gaps[0] - np.median(gaps[1:])), "lost": work.all_steps - len(ends)}
