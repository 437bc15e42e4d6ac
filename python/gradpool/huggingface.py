"""DiLoCo for Hugging Face's Trainer."""

import inspect
from typing import Any, Self

from ._base.extras import needs
from ._training.server_access import ServerOrClient

with needs("huggingface", "gradpool.huggingface"):
    import torch
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers.optimization import GreedyLR

    from ._callbacks.follower import Follower, skipping_ahead
    from .torch import DiLoCo

__all__ = ["DiLoCoCallback"]


class DiLoCoCallback(transformers.TrainerCallback):
    """Makes a Trainer's job, with all its ranks, one DiLoCo worker.

    It joins when training begins, moves the Trainer's step count and schedule to the job's
    position, reports the loss, and closes when training ends. A step is one of the optimizer's.

    Trainer tells no callback of an error. Train inside `with callback:` to leave the job then too.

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
        steps = self._follower.join(trainer.model, [optimizer], state.global_step, args.world_size)
        self._move_to(steps, state, control)
        self._too_late = not self._follower.active
        if self._too_late:  # the forward pass of Trainer's one step moves running statistics
            buffers = trainer.model.named_buffers()
            self._final_buffers = {name: each.to("cpu", copy=True) for name, each in buffers}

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

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._too_late:
            self._trainer._tr_loss.zero_()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The summary is logged before load_best_model_at_end loads a model, which would be drift.
        if "train_runtime" in kwargs["logs"]:
            self._follower.close()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follower.close()
        self._trainer = None

    def _move_to(self, steps: int, state: Any, control: Any) -> None:
        """Skips the steps that the job took without this worker, and closes at the job's end."""
        trainer, scheduler = self._trainer, self._trainer.lr_scheduler
        if (skipped := steps - state.global_step) > 0:
            if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR):
                with skipping_ahead():
                    for _ in range(state.global_step, min(steps, state.max_steps)):
                        scheduler.step()
            state.global_step = steps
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
