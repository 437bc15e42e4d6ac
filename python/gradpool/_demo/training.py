"""One worker's training loop, the same under every strategy."""

import math
from collections.abc import Mapping

import numpy as np

from .. import optim
from .._collective import Group
from .._tensors.arrays import Array
from .._training.distributed import DistributedOptimizer
from .._training.strategies.choice import GradientSyncStrategy
from . import network
from .digits import Digits
from .workspace import Report, Workspace

EPOCHS = 30
STEPS_PER_EPOCH = 12
_PEAK_RATE = 0.02


def train(workspace: Workspace, strategy: str, server: str | None = None) -> None:
    training_set, test_set = workspace.data()
    model = network.initial()
    with (
        Group() as group,
        DistributedOptimizer(model, optim.AdamW(), strategy, group=group, server=server) as opt,
    ):
        share = training_set.share(group.rank, group.world_size)
        rng = np.random.default_rng(group.rank)
        # An asynchronous gradient is a step of its own, so it needs a lower rate and no weight.
        alone = opt.strategy is GradientSyncStrategy.ASYNCHRONOUS
        peak = _PEAK_RATE / group.world_size if alone else _PEAK_RATE

        for epoch in range(1, EPOCHS + 1):
            adamw = adamw_for(epoch, peak)
            for batch in share.batches(STEPS_PER_EPOCH, rng):
                weight = None if alone else len(batch.labels)
                opt.step(network.gradients(model, batch), weight=weight, optimizer=adamw)
            # Asynchronous workers that drifted far apart would each end on their own share alone.
            opt.join()
            if group.rank == 0:
                workspace.add(report(epoch, model, training_set, test_set))


def adamw_for(epoch: int, peak: float = _PEAK_RATE) -> optim.AdamW:
    """The optimizer of an epoch, counted from 1. Its rate falls from `peak` along a cosine."""
    return optim.AdamW(peak * math.cos(math.pi / 2 * (epoch - 1) / EPOCHS) ** 2)


def report(epoch: int, model: Mapping[str, Array], training: Digits, test: Digits) -> Report:
    losses = network.loss(model, training), network.loss(model, test)
    return Report(epoch, *losses, network.accuracy(model, test))
