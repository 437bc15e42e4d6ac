"""DiLoCo for a framework that steps, saves and loads its own optimizers."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._client.remote_model import ServerOrClient
from ..torch import DiLoCo


class FollowingDiLoCo(DiLoCo):
    """Its `step()` is called after the framework's, and only does what is due of the syncs.

    A sync that is waiting for its round leaves the job once `preempted()` is true.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        server: ServerOrClient,
        worker_id: int | None,
        preferred_id: int | None,
        preempted: Callable[[], bool],
        **options: Any,
    ) -> None:
        self._preferred_id = preferred_id
        super().__init__(model, _AlreadyStepped(optimizers), server, worker_id, **options)
        self._preempted = preempted
        if self._syncer is not None:
            weak = weakref.proxy(self)  # since the syncer is kept until this is collected
            self._syncer.while_waiting = lambda: weak._leave_if_preempted()

    @property
    def ended(self) -> bool:
        return self._now.ended

    def before_step(self) -> None:
        """To be called before each of the framework's steps."""
        if not self.ended:
            self._begin_step()

    def _leave_if_preempted(self) -> None:
        if self._preempted():
            self.leave()


class _AlreadyStepped(torch.optim.Optimizer):
    """Shows DiLoCo the groups of optimizers that someone else steps, saves and loads."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.parts = list(optimizers)
        torch.optim.Optimizer.__setstate__(self, {"defaults": {}, "state": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.parts for group in each.param_groups]

    def step(self, closure: Any = None) -> Any:
        return None

    step.hooked = True  # type: ignore[attr-defined]  # the global hooks ran with the real step

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
