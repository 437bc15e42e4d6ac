"""Moves a Lightning Trainer through steps that it did not take, as its own loops would have."""

import math
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks

from .epochs import cannot_follow, check_plateau, ending_missed_epoch, is_users, skipping_ahead

# Lightning's callbacks that act as a given epoch starts, and need nothing of the ones before.
_REPLAYED = callbacks.GradientAccumulationScheduler, callbacks.BaseFinetuning


def last_epoch(trainer: pl.Trainer) -> float:
    """The last that trains. Weight averaging may add one more, only for batch normalisation."""
    if not trainer.max_epochs or trainer.max_epochs < 0:
        return math.inf
    averaging = _among(trainer, callbacks.StochasticWeightAveraging)
    return min([trainer.max_epochs - 1, *(each.swa_end for each in averaging)])


def finish_if_past_end(trainer: pl.Trainer, steps: int) -> bool:
    """Stops the trainer at step `steps`, if the job is sure to have ended by then."""
    by_steps, last = 0 < trainer.max_steps <= steps, last_epoch(trainer)
    by_epochs = _knows_epochs(trainer) and last < math.inf and steps >= _most_steps(trainer)
    if not (by_steps or by_epochs):
        return False
    if by_epochs:
        _check_epoch_can_be_missed(trainer, int(last))
        trainer.fit_loop.epoch_progress.increment_by(int(last) + 1 - trainer.current_epoch)
    trainer.should_stop = True
    _count_steps(trainer, steps - trainer.global_step)
    return True


def skip_to(trainer: pl.Trainer, steps: int, batch_idx: int, fresh: bool) -> bool:
    """Makes the batch that is starting the first of step `steps`. Returns False if there is none.

    Args:
        fresh: Whether the trainer has neither stepped nor resumed.
    """
    _check_schedules(trainer)
    for optimizer in trainer.optimizers:  # Lightning goes by the old `batch_idx` to do so
        optimizer.zero_grad()
    if not trainer.lightning_module.automatic_optimization:
        _count_steps(trainer, steps - trainer.global_step)
        return True
    batches, place, skipper = trainer.num_training_batches, batch_idx, _Skipper(trainer, fresh)
    while True:
        while trainer.global_step < steps and place < batches:
            accumulated = trainer.accumulate_grad_batches
            place = int(min(place - place % accumulated + accumulated, batches))
            _count_steps(trainer, 1)
            skipper.step_schedulers("step", place)  # whose `frequency` counts an epoch's batches
        if place < batches:
            _skip_batches(trainer, place - batch_idx)
            return True
        if trainer.current_epoch >= last_epoch(trainer):
            _count_steps(trainer, steps - trainer.global_step)
            return False
        skipper.next_epoch()
        place = 0


class _Skipper:
    def __init__(self, trainer: pl.Trainer, fresh: bool) -> None:
        self._trainer, self._module, self._fresh = trainer, trainer.lightning_module, fresh

    def step_schedulers(self, interval: str, count: int) -> None:
        trainer = self._trainer
        for config in trainer.lr_scheduler_configs:
            if config.interval != interval or count % config.frequency:
                continue
            if not config.reduce_on_plateau:
                with skipping_ahead():
                    self._module.lr_scheduler_step(config.scheduler, None)
            elif self._fresh:
                missed = count if interval == "epoch" else trainer.global_step
                check_plateau(config.scheduler, missed // config.frequency)

    def next_epoch(self) -> None:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        _check_epoch_can_be_missed(trainer, epoch + 1)
        self.step_schedulers("epoch", epoch + 1)
        for hook, arguments in self._hooks("on_train_epoch_end"):
            with ending_missed_epoch(hook, epoch):
                hook(*arguments)
        trainer.fit_loop.epoch_progress.increment_by(1)
        for hook, arguments in self._hooks("on_train_epoch_start", _REPLAYED):
            hook(*arguments)

    def _hooks(
        self, name: str, also: tuple[type, ...] = ()
    ) -> list[tuple[Callable[..., None], tuple[Any, ...]]]:
        hooks: list[tuple[Callable[..., None], tuple[Any, ...]]] = [
            (getattr(each, name), (self._trainer, self._module))
            for each in _among(self._trainer, pl.Callback)
            if isinstance(each, also) or is_users(getattr(each, name))
        ]
        return [*hooks, (getattr(self._module, name), ())]


def _among(trainer: pl.Trainer, kind: Any) -> list[Any]:
    return [each for each in vars(trainer)["callbacks"] if isinstance(each, kind)]


def _knows_epochs(trainer: pl.Trainer) -> bool:
    """Whether a step's epoch can be computed."""
    sized = not math.isinf(trainer.num_training_batches)
    return sized and trainer.lightning_module.automatic_optimization


def _most_steps(trainer: pl.Trainer) -> int:
    """The steps of all epochs, or more if the program's own hooks may change the accumulation."""
    holders = [*_among(trainer, pl.Callback), trainer.lightning_module]
    unknown = any(is_users(each.on_train_epoch_start) for each in holders)
    schedules = _among(trainer, callbacks.GradientAccumulationScheduler)

    def accumulated(epoch: int) -> int:
        if schedules:
            return int(schedules[-1].get_accumulate_grad_batches(epoch))
        return trainer.accumulate_grad_batches

    return sum(
        math.ceil(trainer.num_training_batches / (1 if unknown else accumulated(epoch)))
        for epoch in range(int(last_epoch(trainer)) + 1)
    )


def _check_schedules(trainer: pl.Trainer) -> None:
    """Raises if something goes by counts that cannot be known."""
    if _knows_epochs(trainer):
        return
    manual = not trainer.lightning_module.automatic_optimization
    cause = "under manual optimization" if manual else "for data without a length"
    acting = *_REPLAYED, callbacks.StochasticWeightAveraging, callbacks.ModelPruning
    for each in (
        *(c.scheduler for c in trainer.lr_scheduler_configs if manual or c.interval == "epoch"),
        *_among(trainer, acting),
        *(c for c in _among(trainer, pl.Callback) if is_users(c.on_train_epoch_start)),
    ):
        raise cannot_follow(f"how often its {type(each).__name__} has acted is unknown {cause}")


def _check_epoch_can_be_missed(trainer: pl.Trainer, epoch: int) -> None:
    averaging = _among(trainer, callbacks.StochasticWeightAveraging)
    for each in (
        *(each for each in averaging if epoch >= each.swa_start),
        *_among(trainer, callbacks.ModelPruning),
    ):
        raise cannot_follow(f"its {type(each).__name__} needs the weights of earlier epochs")


def _count_steps(trainer: pl.Trainer, count: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.increment_by(count)
    else:
        loop.manual_optimization.optim_step_progress.increment_by(count)
    loop._batches_that_stepped += count  # the step that loggers are given


def _skip_batches(trainer: pl.Trainer, count: int) -> None:
    """Moves the batch's place in its epoch. That is backwards for an earlier batch of a later one.

    The fetcher has a count of its own, from which Lightning learns that a batch is the last.
    """
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    if math.isinf(trainer.num_training_batches):
        trainer.fit_loop.epoch_loop.batch_progress.increment_by(count, fetcher.done)
        return
    fetched = fetcher.fetched + count
    if count < 0:  # the data that is left might not last to the epoch's end
        iter(fetcher)
    fetcher.fetched, fetcher.done = fetched, fetched >= trainer.num_training_batches
    trainer.fit_loop.epoch_loop.batch_progress.increment_by(count, fetcher.done)
