"""DiLoCo and elastic jobs for Hugging Face's Trainer."""

import copy
import inspect
import math
import signal
import threading
from typing import Any, Self

from ._base.extras import needs
from ._client.remote_model import ServerOrClient

with needs("huggingface", "gradpool.huggingface"):
    import torch
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers.optimization import GreedyLR

    from ._callbacks.elastic_trainer import ElasticTrainer
    from ._callbacks.epochs import (
        check_plateau,
        ending_missed_epoch,
        is_users,
        say_job_has_ended,
        skipping_ahead,
    )
    from ._callbacks.follower import Follower
    from ._callbacks.lone_accelerate import hide_elastic_launcher
    from .torch import DiLoCo

hide_elastic_launcher()

__all__ = ["DiLoCoCallback", "ElasticTrainer"]


class DiLoCoCallback(transformers.TrainerCallback):
    """Makes a Trainer's job, with all its ranks, one DiLoCo worker.

    It joins when training begins, moves the Trainer's step, epoch and schedule to the job's
    position, reports the loss, and closes when training ends. A step is one of the optimizer's.
    From then on it is the first of the callbacks, so the others see each step's sync.

    Trainer tells no callback of an error. Train inside `with callback:` to leave the job then too.

    A joiner has your callbacks called as each missed epoch begins and ends, and what they write
    into the weights is undone. One that joins a job which has ended trains nothing, and logs that.
    One whose scheduler follows a metric is refused if it has missed more than its `patience`.
    Worker 0 keeps the script's seeds. It uses Trainer's private counters, as of transformers 5.27.

    Args:
        server, worker_id, diloco_options: As for `gradpool.torch.DiLoCo`, which needs `sync_every`.
    """

    def __init__(
        self, server: ServerOrClient, worker_id: int | None = None, **diloco_options: Any
    ) -> None:
        self._follower = Follower(server, worker_id, diloco_options)
        self._trainer: Any = None
        self._loss_before: torch.Tensor | float = 0.0  # the Trainer's running sum, before this step
        self._too_late = False  # whether the job had ended when this worker joined
        self._final_buffers: dict[str, torch.Tensor] = {}  # if so, those that the job ended with
        self._preempted = False
        self._epoch_steps = 0  # 0 for data without a length
        self._epoch = 0  # the job's, as far as the other callbacks have heard
        self._skipped = False  # whether the Trainer's own count of epochs is behind the job's

    @property
    def diloco(self) -> DiLoCo | None:
        """The worker's wrapper, once training has begun."""
        return self._follower.diloco

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._follower.abandon(error)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer = trainer = _calling_trainer()
        if (
            trainer.is_deepspeed_enabled
            or trainer.is_fsdp_enabled
            or trainer.is_fsdp_xla_enabled
            or any(hasattr(p, "device_mesh") for p in trainer.model.parameters())
        ):
            raise ValueError(
                "DiLoCoCallback needs the whole model on every rank, so it cannot be used with "
                "DeepSpeed, FSDP or tensor parallelism"
            )
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        handler = trainer.callback_handler
        handler.callbacks = [self, *(each for each in handler.callbacks if each is not self)]
        self._preempted = self._skipped = False
        if args.enable_jit_checkpoint:
            self._notice_sigterm()
        self._epoch_steps = self._epoch = 0
        if transformers.trainer_utils.has_length(loader := kwargs["train_dataloader"]):
            self._epoch_steps = max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
            self._epoch = state.global_step // self._epoch_steps
        steps = self._follower.join(
            trainer.model,
            [optimizer],
            state.global_step,
            args.world_size,
            preempted=lambda: self._preempted,
        )
        with self._follower.abandoning_on_error():
            self._move_to(steps, state, control)
        self._too_late = not self._follower.active
        if self._too_late:
            say_job_has_ended(steps)
            # The forward pass of Trainer's one step moves running statistics.
            buffers = trainer.model.named_buffers()
            self._final_buffers = {name: each.to("cpu", copy=True) for name, each in buffers}

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._skipped and self._epoch_steps and not self._too_late:
            with self._follower.keeping_model():
                while self._epoch < state.global_step // self._epoch_steps:
                    self._miss_epoch(args, state, control, kwargs)
            state.epoch = float(self._epoch)
        self._follower.order.seed_samplers(kwargs["train_dataloader"], self._epoch)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loss_before = self._trainer._tr_loss.clone()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._too_late:  # Trainer takes one step before it looks whether to stop
            self._trainer.model.zero_grad(set_to_none=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._too_late:
            state.global_step -= 1
            buffers, self._final_buffers = self._final_buffers, {}
            self._trainer.model.load_state_dict(buffers, strict=False)
        else:
            loss = self._trainer._tr_loss - self._loss_before
            self._move_to(self._follower.count_step(loss), state, control)
        if self._too_late and self._epoch_steps:
            state.epoch = state.global_step / self._epoch_steps
        elif self._skipped and self._epoch_steps:
            state.epoch = min(state.global_step / self._epoch_steps, self._epoch + 1.0)
            control.should_epoch_stop |= state.epoch == self._epoch + 1

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch += 1
        if self._too_late:
            self._trainer._tr_loss.zero_()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The summary is logged before load_best_model_at_end loads a model, which would be drift.
        if "train_runtime" in kwargs["logs"]:
            self._follower.close()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follower.close()
        self._trainer = None

    def _notice_sigterm(self) -> None:
        """Trainer's handler saves and stops some seconds later, and tells no callback why."""
        trainers: Any = signal.getsignal(signal.SIGTERM)

        def notice(number: int, frame: Any) -> None:
            self._preempted = True
            trainers(number, frame)

        if callable(trainers) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, notice)  # until Trainer restores the one before its own

    def _miss_epoch(self, args: Any, state: Any, control: Any, kwargs: dict[str, Any]) -> None:
        """Tells the program's own callbacks that an epoch has begun, and that it has ended."""
        then, others = copy.copy(state), self._trainer.callback_handler.callbacks
        then.epoch, then.global_step = float(self._epoch), self._epoch * self._epoch_steps
        for hook in filter(is_users, (each.on_epoch_begin for each in others)):
            hook(args, then, copy.copy(control), **kwargs)
        then.epoch, then.global_step = then.epoch + 1, then.global_step + self._epoch_steps
        for hook in filter(is_users, (each.on_epoch_end for each in others)):
            with ending_missed_epoch(hook, self._epoch):
                hook(args, then, copy.copy(control), **kwargs)
        self._epoch += 1

    def _move_to(self, steps: int, state: Any, control: Any) -> None:
        """Skips the steps that the job took without this worker, and closes at the job's end."""
        trainer, scheduler = self._trainer, self._trainer.lr_scheduler
        if (skipped := steps - state.global_step) > 0:
            if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR):
                with skipping_ahead():
                    for _ in range(state.global_step, min(steps, state.max_steps)):
                        scheduler.step()
            elif not state.global_step and steps < state.max_steps:
                by_epoch = trainer.args.eval_strategy == "epoch"
                check_plateau(
                    scheduler, steps // ((self._epoch_steps if by_epoch else state.eval_steps) or 1)
                )
            state.global_step, self._skipped = steps, True
            # Trainer divides its sums of losses by the steps since these two.
            trainer._globalstep_last_logged += skipped
            trainer._initial_global_step += skipped
        if state.global_step >= state.max_steps:
            control.should_training_stop = True
            self._follower.close()  # now, so that the last evaluation and checkpoint see the result


def _calling_trainer() -> Any:
    """The Trainer that is calling a callback, which it passes neither itself nor its loss."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), transformers.Trainer):
            return caller
        frame = frame.f_back
    raise TypeError("this DiLoCoCallback works only among the callbacks of a transformers.Trainer")
