"""What a wrapper knows of the backward passes since its last step, whoever takes the steps."""

import dataclasses

import torch

from ..._training.weight import RankWeight
from .gradients import HeldGradients, LocalGradients


@dataclasses.dataclass
class Passes:
    """It outlasts the drivers, of which an elastic job has one for each generation.

    Attributes:
        muted: Whether the program is inside `no_sync()`.
        grown: By id, the parameters whose gradients the running pass has added to.
        missed: The names of parameters whose gradients came while they had no hooks.
    """

    weight: RankWeight = dataclasses.field(default_factory=RankWeight)
    held: HeldGradients = dataclasses.field(default_factory=HeldGradients)
    local: LocalGradients = dataclasses.field(default_factory=LocalGradients)
    muted: bool = False
    grown: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    missed: list[str] = dataclasses.field(default_factory=list)

    def forget(self, cleared: list[torch.Tensor]) -> None:
        self.held.forget(cleared)
        self.local.forget(cleared)

    def end_step(self) -> None:
        self.held.release()
        self.local.clear()
        self.grown.clear()
