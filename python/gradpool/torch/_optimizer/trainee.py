"""What an elastic job needs of a torch model and its optimizer, beyond a step."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from ..._collective import Group
from ..._training.job import Job
from .._model.module import ModuleReplica
from .._wrapping import sharing as _sharing
from .._wrapping.wrapper import check_optimizer
from .driver import Driver
from .passes import Passes

TorchJob: TypeAlias = Job[ModuleReplica, Driver]


class ModuleTrainee:
    """A `Trainee`. `make_job` is given a group, and a function to call before the job starts."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        make_job: Callable[[Group, Callable[[TorchJob], None]], TorchJob],
        passes: Passes,
    ) -> None:
        check_optimizer(optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                "elastic= cannot take LBFGS: it changes the model several times within one step, "
                "so a step that loses a rank could not be undone"
            )
        self._optimizer = optimizer
        self._make_job = make_job
        self._passes = passes
        self.construction = _sharing.construction(optimizer)

    def start_job(
        self, group: Group, prepare: Callable[[TorchJob], None], last: TorchJob | None
    ) -> TorchJob:
        return self._make_job(group, prepare)  # the optimizer itself holds the state

    def keep_state(self) -> Callable[[], object]:
        state = self._optimizer.state
        kept = dict(state)  # enough, since a job's start replaces each entry whole

        def put_back() -> None:
            state.clear()
            state.update(kept)

        return put_back

    def follow(self, job: TorchJob, last: TorchJob) -> None:
        pass

    def drop_step(self) -> None:
        self._passes.end_step()

    def hyperparameters(self) -> bytes:
        return _sharing.hyperparameters(self._optimizer)

    def take_hyperparameters(self, encoded: bytes) -> None:
        _sharing.take_hyperparameters(self._optimizer, encoded)
