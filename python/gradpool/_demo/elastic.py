"""`gradpool demo --kill`: an elastic job whose rank 0 is killed, and the audit of that job."""

import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from .. import optim
from .._collective import Group
from .._tensors.arrays import Array
from .._training.distributed import DistributedOptimizer
from .._training.elastic.settings import Elastic
from . import network
from .digits import Digits
from .training import EPOCHS, STEPS_PER_EPOCH, adamw_for, report
from .workspace import AppliedShare, Ledger, Workspace

STEPS = EPOCHS * STEPS_PER_EPOCH
KILL_STEP = (STEPS + STEPS_PER_EPOCH) // 2  # the middle of an epoch, in the middle of the job
# Far above float64's rounding, and far below the effect of one batch at the lowest rate.
TOLERANCE = 1e-8
# A watched step takes this long, as a larger model's would: on most ranks, and on the last.
_STEP_SECONDS, _SLOW_STEP_SECONDS = 0.045, 0.08


class Audit(msgspec.Struct):
    """What the kill cost.

    Attributes:
        killed_pid: The process that got SIGKILL.
        survivors: How many ranks finished the job.
        pause_seconds: The longest that a survivor went without a step, at the kill.
        step_seconds: The median time between steps.
        batches: How many were applied.
        miscounted_images: The images, over all epochs, that were not in exactly one applied step.
        weight_gap: The most that any survivor's weight differs from that of one process.
    """

    killed_pid: int
    survivors: int
    pause_seconds: float
    step_seconds: float
    batches: int
    miscounted_images: int
    weight_gap: float

    @property
    def exact(self) -> bool:
        """Whether every batch counted once."""
        return self.batches == STEPS and not self.miscounted_images and self.weight_gap <= TOLERANCE


def train(workspace: Workspace, strategy: str, *, watched: bool = False) -> None:
    """One rank. The first to be rank 0 at `KILL_STEP` dies there, with its share of the batch."""
    training_set, test_set = workspace.data()
    model, shares = _initial(), list[AppliedShare]()
    with DistributedOptimizer(model, optim.AdamW(), strategy, elastic=Elastic()) as opt:
        is_last = opt.rank == opt.world_size - 1
        for rows in _batches(opt, training_set):
            step = opt.steps
            if (step, opt.rank) == (KILL_STEP, 0) and workspace.killed_pid() is None:
                workspace.hand_in(Ledger(os.getpid(), shares, weights=None))
                os.kill(os.getpid(), signal.SIGKILL)
            share = training_set.take(rows)
            if watched:
                time.sleep(_SLOW_STEP_SECONDS if is_last else _STEP_SECONDS)
            _step(opt, model, share, _numbers(model, share, test_set) if watched else None)
            if opt.stepped:
                shares.append(AppliedShare(step, rows.tolist(), time.monotonic()))
                epoch, rest = divmod(step + 1, STEPS_PER_EPOCH)
                if opt.rank == 0 and not rest:
                    workspace.add(report(epoch, model, training_set, test_set))
    workspace.hand_in(Ledger(os.getpid(), shares, _flat(model).tolist()))


def audit(ledgers: Sequence[Ledger], training_set: Digits) -> Audit:
    """Checks the ranks' ledgers against the data, and their weights against one process's."""
    (killed,) = [ledger for ledger in ledgers if ledger.weights is None]
    survivors = [ledger for ledger in ledgers if ledger is not killed]

    shares = [share for ledger in ledgers for share in ledger.shares]
    counts = np.zeros((EPOCHS, len(training_set.labels)), np.int64)
    for share in shares:
        np.add.at(counts[share.step // STEPS_PER_EPOCH], share.rows, 1)

    waits = [
        (share.step, share.ended - before.ended)
        for ledger in survivors
        for before, share in zip(ledger.shares, ledger.shares[1:], strict=False)
    ]
    weights = np.array([ledger.weights for ledger in survivors])
    return Audit(
        killed_pid=killed.pid,
        survivors=len(survivors),
        # A survivor may still be in the step before when rank 0 dies, and then waits there.
        pause_seconds=max(wait for step, wait in waits if step in (KILL_STEP - 1, KILL_STEP)),
        step_seconds=statistics.median(wait for _, wait in waits),
        batches=len({share.step for share in shares}),
        miscounted_images=int(np.count_nonzero(counts != 1)),
        weight_gap=float(np.abs(weights - _one_process(training_set)).max()),
    )


def _one_process(training_set: Digits) -> Array:
    """The weights after training on each whole batch, with no other rank and no kill."""
    model = _initial()
    with Group(0, 1) as group, DistributedOptimizer(model, optim.AdamW(), group=group) as opt:
        for rows in _batches(opt, training_set):
            _step(opt, model, training_set.take(rows))
    return _flat(model)


def _initial() -> dict[str, Array]:
    """The model in float64, so that rounding cannot be mistaken for a lost batch."""
    return {name: array.astype(np.float64) for name, array in network.initial().items()}


def _batches(opt: DistributedOptimizer, training_set: Digits) -> Iterator[Array]:
    count = len(training_set.labels)
    return opt.batches(count, -(-count // STEPS_PER_EPOCH), epochs=EPOCHS)


def _step(
    opt: DistributedOptimizer,
    model: dict[str, Array],
    share: Digits,
    numbers: dict[str, float] | None = None,
) -> None:
    adamw = adamw_for(opt.steps // STEPS_PER_EPOCH + 1)
    opt.step(network.gradients(model, share), optimizer=adamw, report=numbers)


def _numbers(model: dict[str, Array], share: Digits, test_set: Digits) -> dict[str, float]:
    accuracy = network.accuracy(model, test_set)
    return {"loss": network.loss(model, share), "accuracy": accuracy}


def _flat(model: dict[str, Array]) -> Array:
    return np.concatenate([array.ravel() for array in model.values()])
