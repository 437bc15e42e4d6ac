"""The part of a torch step that depends on who takes it: the wrapped optimizer, or a server."""

import abc
from typing import Any

import torch

from ..._training.reducers.remaking import Call
from ..._training.team import Team
from ..._training.weight import RankWeight
from ...errors import NonFiniteError
from .._model.module import ModuleReplica
from .._wrapping.scaling import Scaling
from .._wrapping.wrapper import Closure
from .contribution import Contributions
from .passes import Passes
from .peers import Peers


class Driver(abc.ABC):
    """Takes the steps of a `DistributedOptimizer`. It is the `Lifecycle` of the wrapper's job.

    Attributes:
        trained: The wrapped optimizer's parameters.
        averageable: The module's parameters that have any elements, by index.
        collective: Whether it averages all the module's gradients, and not only theirs.
        in_backward: Whether it does so when `backward()` ends.
    """

    collective = in_backward = False

    def __init__(
        self,
        team: Team,
        replica: ModuleReplica,
        optimizer: torch.optim.Optimizer,
        passes: Passes,
        peers: Peers,
    ) -> None:
        self.team = team
        self.replica = replica
        self.trained = replica.inventory_of(optimizer)
        self.passes = passes
        self.peers = peers
        self.index_of = {id(parameter): index for index, parameter in replica.parameters.items()}
        self.averageable = {index: p for index, p in replica.parameters.items() if p.numel()}
        self.contributions = Contributions(replica, team.rank, None)
        self._optimizer = optimizer

    @property
    def dropped_steps(self) -> int:
        return 0

    @abc.abstractmethod
    def start(self) -> None:
        """Gives every rank the same model, and the state that rank 0's optimizer already has."""

    @abc.abstractmethod
    def step(self, closure: Closure | None, weight: float | None, scaling: Scaling) -> Any:
        """Takes a step, and returns the closure's loss. Any rank's overflow is a NonFiniteError."""

    @abc.abstractmethod
    def synchronize(self, weight: float | None) -> None:
        """Averages the `.grad`s ahead of the step."""

    @abc.abstractmethod
    def join(self) -> None:
        """Waits for every rank, and leaves all with the same model and optimizer."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...

    def release(self, failed: bool) -> None:
        self.peers.remove(self)
        self.replica.release()

    def finish(self) -> None:  # noqa: B027 (optional)
        pass

    def mirror_state(self) -> None:  # noqa: B027 (optional)
        """Brings the wrapped optimizer's `state` up to date."""

    # Backward passes

    def before_growth(self, parameter: torch.Tensor) -> None:
        weight = self.pass_weight()
        if weight.per_pass and not weight.value():
            self.passes.held.keep_mean(parameter)
        self.passes.held.reopen(parameter, fold=weight.per_pass)
        if id(parameter) not in self.passes.grown:  # as it is if a reentrant pass has come first
            self.passes.local.before_pass(parameter, weight.of_pass)

    def after_growth(self, parameter: torch.Tensor) -> None:
        self.passes.grown[id(parameter)] = parameter

    def end_pass(self) -> bool:
        """Returns whether the pass that has just ended calls for a mean."""
        grown, self.passes.grown = self.passes.grown.values(), {}
        if (scope := self.peers.scope(self)) is not self.averageable:
            grown = {id(p): p for p in grown if self.index_of[id(p)] in scope}.values()
        if any(map(self.averages_now, grown)):
            return True
        self.passes.local.after_pass(grown, self.pass_weight().of_pass)
        return False

    def averages_now(self, parameter: torch.Tensor) -> bool:
        """Whether to average its gradient now, which any of its wrappers' `no_sync()` stops."""
        if not self.in_backward or self.passes.muted:
            return False
        others = self.peers.others(self)
        return not any(each.passes.muted and id(parameter) in each.index_of for each in others)

    def pass_weight(self) -> RankWeight:
        """This wrapper's, or if it was given none, another's, since one batch serves them all."""
        if (own := self.passes.weight).value() is not None:
            return own
        weights = (each.passes.weight for each in self.peers.others(self))
        return next((each for each in weights if each.value() is not None), own)

    def take_part(self, call: Call, weight: float | None) -> None:
        """Takes part in the mean that some rank's pass calls for. `weight` is the `call`'s."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        """Raises if the model or the optimizer has gained a parameter that cannot be shared."""
        self.replica.inventory.check_unchanged()
        self.trained.refresh()


def overflow() -> NonFiniteError:
    return NonFiniteError("GradScaler found a NaN or an infinity in the gradients")
