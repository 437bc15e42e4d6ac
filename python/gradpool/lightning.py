"""DiLoCo for Lightning's Trainer."""

import math
from collections.abc import Mapping
from typing import Any

from ._base.extras import needs
from ._client.user_warnings import warn
from ._training.server_access import ServerOrClient

with needs("lightning", "gradpool.lightning"):
    import lightning.pytorch as pl
    import torch
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
    from lightning.pytorch.utilities.exceptions import SIGTERMException
    from lightning.pytorch.utilities.types import LRSchedulerConfig

    from ._callbacks.follower import Follower, skipping_ahead
    from .torch import DiLoCo

__all__ = ["DiLoCoCallback"]


class DiLoCoCallback(pl.Callback):
    """Makes a Lightning Trainer's job, with all its ranks, one DiLoCo worker.

    It joins when training starts, moves the Trainer's step, epoch and schedules to the job's
    position, reports the loss, and closes when training ends. Steps are those of `global_step`.

    Args:
        server, worker_id, diloco_options: As for `gradpool.torch.DiLoCo`, which needs `sync_every`.
    """

    def __init__(
        self, server: ServerOrClient, worker_id: int | None = None, **diloco_options: Any
    ) -> None:
        self._follower = Follower(server, worker_id, diloco_options)
        self._counted = 0  # the `global_step` that the follower knows of
        self._losses: list[torch.Tensor] = []  # of the batches since then
        self._skipped_ahead = False  # whether the epoch and the batch have yet to follow the step

    @property
    def diloco(self) -> DiLoCo | None:
        """The worker's wrapper, once training has started."""
        return self._follower.diloco

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise ValueError(
                "DiLoCoCallback needs the whole model on every rank, so it cannot be used with "
                f"{type(trainer.strategy).__name__}"
            )
        self._losses, self._skipped_ahead = [], False
        steps = self._follower.join(
            pl_module, trainer.optimizers, trainer.global_step, trainer.world_size
        )
        self._move_to(steps, trainer)
        if trainer.should_stop:  # which `min_epochs` overrules until the epoch has followed
            _follow_with_epoch(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Only now, since Lightning resets these counts as an epoch starts.
        if self._skipped_ahead and (length := _steps_per_epoch(trainer)):
            _follow_with_epoch(trainer)
            steps = trainer.global_step % length
            _skip_batches(trainer, steps * trainer.accumulate_grad_batches - batch_idx)
        self._skipped_ahead = False

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor):  # which Lightning has divided by the accumulation
            self._losses.append(loss.detach().float().mean() * trainer.accumulate_grad_batches)
        if trainer.global_step > self._counted:
            mean = torch.stack(self._losses).mean() if self._losses else None
            self._losses = []
            for _ in range(self._counted, trainer.global_step):  # several, if optimized manually
                steps = self._follower.count_step(mean)
            self._move_to(steps, trainer)
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if 0 < trainer.max_steps <= trainer.global_step or (last_epoch and trainer.is_last_batch):
            self._follower.close()  # now, so that the last validation and checkpoint see the result

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._follower.close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        try:
            # Lightning raises this between two batches, so the steps so far are good.
            if isinstance(exception, SIGTERMException) and self.diloco and self._follower.active:
                self.diloco.leave()
        finally:
            self._follower.abandon(exception)

    def _move_to(self, steps: int, trainer: pl.Trainer) -> None:
        """Skips the steps that the job took without this worker."""
        if (skipped := steps - trainer.global_step) > 0:
            loop, length = trainer.fit_loop.epoch_loop, _steps_per_epoch(trainer)
            ends = [trainer.max_steps, (trainer.max_epochs or -1) * length]
            if any(0 < end <= steps for end in ends):
                trainer.should_stop = True
            else:
                _advance_schedules(trainer, steps, length)
            if trainer.lightning_module.automatic_optimization:
                loop.automatic_optimization.optim_progress.optimizer.step.increment_by(skipped)
            else:
                loop.manual_optimization.optim_step_progress.increment_by(skipped)
            loop._batches_that_stepped += skipped  # the step that loggers are given
            self._skipped_ahead = True
        self._counted = trainer.global_step


def _steps_per_epoch(trainer: pl.Trainer) -> int:
    """0 if that cannot be known: for data without a length, or under manual optimization."""
    batches = trainer.num_training_batches
    if math.isinf(batches) or not trainer.lightning_module.automatic_optimization:
        return 0
    return math.ceil(batches / trainer.accumulate_grad_batches)


def _follow_with_epoch(trainer: pl.Trainer) -> None:
    """Moves to the epoch that `global_step` lies in, if that can be known."""
    if length := _steps_per_epoch(trainer):
        epoch = trainer.global_step // length
        trainer.fit_loop.epoch_progress.increment_by(epoch - trainer.current_epoch)


def _skip_batches(trainer: pl.Trainer, count: int) -> None:
    """Moves the batch's place in its epoch. That is backwards for an earlier batch of a later one.

    The fetcher has a count of its own, from which Lightning learns that a batch is the last.
    """
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    fetched = fetcher.fetched + count
    if count < 0:  # the data that is left might not last to the epoch's end
        iter(fetcher)
    fetcher.fetched, fetcher.done = fetched, fetched >= trainer.num_training_batches
    trainer.fit_loop.epoch_loop.batch_progress.increment_by(count, fetcher.done)


def _advance_schedules(trainer: pl.Trainer, steps: int, steps_per_epoch: int) -> None:
    """Steps each scheduler as often as Lightning would have between `global_step` and `steps`."""
    module = trainer.lightning_module
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau:
            continue
        if not module.automatic_optimization or (
            config.interval == "epoch" and not steps_per_epoch
        ):
            warn(
                f"this worker skips to step {steps} of the job, but its "
                f"{type(config.scheduler).__name__} cannot follow, since the callback cannot tell "
                "how often it is stepped; compute the rate from trainer.global_step"
            )
            continue
        with skipping_ahead():
            for step in range(trainer.global_step, steps):
                if _is_due(trainer, config, step, steps_per_epoch):
                    module.lr_scheduler_step(config.scheduler, None)


def _is_due(
    trainer: pl.Trainer, config: LRSchedulerConfig, step: int, steps_per_epoch: int
) -> bool:
    """Whether Lightning steps a scheduler after the optimizer step that has this index.

    For the interval "step", its `frequency` counts the epoch's batches, not the optimizer's steps.
    """
    if config.interval == "epoch":
        return (step + 1) % (config.frequency * steps_per_epoch) == 0
    in_epoch = step % steps_per_epoch if steps_per_epoch else step
    batches = min((in_epoch + 1) * trainer.accumulate_grad_batches, trainer.num_training_batches)
    return batches % config.frequency == 0
