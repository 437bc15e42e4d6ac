"""What a synchronisation strategy is given, and what it must do.

To add one with a server, subclass `ServerStrategy` and list it in choice.py. A new way to average
over the group belongs in `GradientAverager`.
"""

import abc
from collections.abc import Callable

from ..._update.state import State
from ..gradients import RankGradients
from ..options import StrategyOptions
from ..replica import Replica
from ..team import Team


class Strategy(abc.ABC):
    """Steps a rank's replica with a `gp.optim` optimizer, and keeps it together with the others.

    Methods take functions where users' input is involved. A strategy calls them inside a roll call,
    so that one rank's bad input cannot leave the others waiting. `start`, `finish` and `release`
    are those of `Lifecycle`.
    """

    def __init__(self, team: Team, replica: Replica, options: StrategyOptions) -> None:
        self.team = team
        self.replica = replica
        self.options = options
        self.dropped_steps = 0

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def step(self, contribute: Callable[[], RankGradients]) -> None:
        """Updates the replica."""

    @abc.abstractmethod
    def join(self) -> int | None:
        """Waits for every rank, and leaves all with the same parameters and state.

        Returns the rank that has taken the most steps since the last join, or None if all tie.
        """

    @abc.abstractmethod
    def state(self) -> State:
        """A copy of the optimizer state. Needs no other rank."""

    @abc.abstractmethod
    def load(self, read_state: Callable[[], State]) -> None:
        """Takes up rank 0's state and parameters."""

    @abc.abstractmethod
    def finish(self) -> None: ...

    @abc.abstractmethod
    def release(self, failed: bool) -> None: ...
