"""DiLoCo for Lightning's Trainer."""

from collections.abc import Mapping
from typing import Any

from ._base.extras import needs
from ._client.remote_model import ServerOrClient

with needs("lightning", "gradpool.lightning"):
    import lightning.pytorch as pl
    import torch
    from lightning.pytorch.callbacks import WeightAveraging
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from ._callbacks import lightning_skip
    from ._callbacks.epochs import say_job_has_ended
    from ._callbacks.follower import Follower
    from .torch import DiLoCo

__all__ = ["DiLoCoCallback"]


class DiLoCoCallback(pl.Callback):
    """Makes a Lightning Trainer's job, with all its ranks, one DiLoCo worker.

    It joins when training starts, moves the Trainer's step, epoch and schedules to the job's
    position, reports the loss, and closes when training ends. Steps are those of `global_step`.
    From then on it is the first of the callbacks, so the others see each step's sync.

    A joiner has your hooks, `GradientAccumulationScheduler` and `BaseFinetuning` called as each
    missed epoch begins and ends. What they write into the weights is undone, and an error at an
    epoch's end is only logged. One that joins a job which has ended trains nothing, and logs that.
    Worker 0 keeps the script's seeds. It uses Lightning's private counters, as of version 2.6.

    A joiner that cannot be brought to the job's position is refused, and must resume from another
    worker's checkpoint. That is one with a scheduler that follows a metric and has missed more than
    its `patience`; one that has missed an epoch of `StochasticWeightAveraging` or `ModelPruning`;
    and one with a scheduler or a callback that goes by epochs, under manual optimization or with
    data that has no length. End such a job by `max_steps`.

    Args:
        server, worker_id, diloco_options: As for `gradpool.torch.DiLoCo`, which needs `sync_every`.
    """

    def __init__(
        self, server: ServerOrClient, worker_id: int | None = None, **diloco_options: Any
    ) -> None:
        self._follower = Follower(server, worker_id, diloco_options)
        self._counted = 0  # the `global_step` that the follower knows of
        self._losses: list[torch.Tensor] = []  # of the batches since then
        self._jobs_steps = 0  # which the next batch skips to, if the trainer is behind
        self._first_epoch = True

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
        others = [each for each in vars(trainer)["callbacks"] if each is not self]
        vars(trainer)["callbacks"] = [self, *others]
        self._losses, self._first_epoch = [], True
        steps = self._follower.join(
            pl_module,
            trainer.optimizers,
            trainer.global_step,
            trainer.world_size,
            preempted=lambda: trainer.received_sigterm,
        )
        for each in others:  # an average begins as a copy of the model from before the join
            average = each._average_model if isinstance(each, WeightAveraging) else None
            if average is not None and not average.n_averaged:
                average.module.load_state_dict(pl_module.state_dict())
        self._order_data(trainer)
        self._follow(steps, trainer)
        if not self._follower.active:
            say_job_has_ended(steps)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._order_data(trainer)
        if trainer.current_epoch > lightning_skip.last_epoch(trainer):
            self._follower.close()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._first_epoch = False
        # Only now, since Lightning resets its counts and calls its hooks as an epoch starts.
        if self._jobs_steps > trainer.global_step:
            with self._follower.keeping_model():
                fresh = not trainer.global_step
                goes_on = lightning_skip.skip_to(trainer, self._jobs_steps, batch_idx, fresh)
            self._counted = trainer.global_step
            if not goes_on:
                if fresh:
                    say_job_has_ended(self._jobs_steps)
                self._follower.close()
                raise StopIteration  # which ends the epoch, as Lightning itself does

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
            self._follow(steps, trainer)
        last_epoch = trainer.current_epoch == lightning_skip.last_epoch(trainer)
        if 0 < trainer.max_steps <= trainer.global_step or (last_epoch and trainer.is_last_batch):
            self._follower.close()  # now, so that the last validation and checkpoint see the result

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._follower.close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SIGTERMException):  # raised between batches, so the steps are good
            self._follower.leave()
        else:
            self._follower.abandon(exception)

    def _follow(self, steps: int, trainer: pl.Trainer) -> None:
        """Takes note of the job's position, and stops at once if that is past its end."""
        self._jobs_steps = steps
        if steps > trainer.global_step and lightning_skip.finish_if_past_end(trainer, steps):
            self._follower.close()
        self._counted = trainer.global_step

    def _order_data(self, trainer: pl.Trainer) -> None:
        loop, order = trainer.fit_loop, self._follower.order
        assert loop._combined_loader is not None and loop._data_fetcher is not None
        loaders = loop._combined_loader.flattened
        changed = [order.seed_samplers(loader, trainer.current_epoch) for loader in loaders]
        # Lightning begins to read before training starts. A stateful loader must keep its place.
        resumed = trainer.global_step and any(hasattr(each, "state_dict") for each in loaders)
        if self._first_epoch and any(changed) and not resumed:
            iter(loop._data_fetcher)
