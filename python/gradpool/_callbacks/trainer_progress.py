"""What a Trainer knows of its run beside the model, as one object for an elastic job's `carry`."""

import json
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

_OF_THE_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_OF_THE_TRAINER = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


class TrainerProgress:
    """It travels as JSON, which is how Trainer saves the same values.

    Attributes:
        jobs_max_steps: Those of the Trainer whose progress was last loaded.
    """

    def __init__(self, trainer: Any) -> None:
        """Begins the sums that Trainer's own loop would have."""
        self._trainer, state = trainer, trainer.state
        trainer._tr_loss = torch.zeros((), device=trainer.args.device)
        trainer._total_loss_scalar = 0.0
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        self.jobs_max_steps = trainer.state.max_steps

    def state_dict(self) -> str:
        trainer = self._trainer
        progress = {
            "state": {name: getattr(trainer.state, name) for name in _OF_THE_STATE},
            "trainer": {name: getattr(trainer, name) for name in _OF_THE_TRAINER},
            "callbacks": {name: each.state()["attributes"] for name, each in self._callbacks()},
            "unlogged_loss": trainer._tr_loss.item(),
            "unlogged_flos": trainer.current_flos,
            "max_steps": trainer.state.max_steps,
        }
        return json.dumps(progress, default=lambda array: array.tolist())

    def load_state_dict(self, state: str, /) -> None:
        trainer, progress = self._trainer, json.loads(state)
        vars(trainer.state).update((name, progress["state"][name]) for name in _OF_THE_STATE)
        vars(trainer).update((name, progress["trainer"][name]) for name in _OF_THE_TRAINER)
        for name, callback in self._callbacks():
            vars(callback).update(progress["callbacks"].get(name, {}))
        trainer._tr_loss.fill_(progress["unlogged_loss"])
        trainer.current_flos, self.jobs_max_steps = progress["unlogged_flos"], progress["max_steps"]

    def _callbacks(self) -> list[tuple[str, Any]]:
        """Those that have a state, such as early stopping's patience."""
        every = self._trainer.callback_handler.callbacks
        stateful = (each for each in every if isinstance(each, ExportableState))
        return [(f"{number} {type(each).__name__}", each) for number, each in enumerate(stateful)]
