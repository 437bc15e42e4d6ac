"""What a synchronisation strategy is given, and what it must do.

To add one with a server, subclass `ServerStrategy`, and list it in choice.py and job.py. A new way
to average over the group belongs in reducers/.
"""

import abc
from typing import Any, Generic, TypeVar

from ..options import Options
from ..replica import Replica
from ..roll_call import Team

_Replica = TypeVar("_Replica", bound=Replica)


class Strategy(abc.ABC, Generic[_Replica]):
    """Steps a rank's replica, and keeps it together with the others. Constructing it does no I/O.

    A strategy reads the program's input only inside a roll call, so that one rank's mistake cannot
    leave the others waiting.
    """

    def __init__(self, team: Team, replica: _Replica, options: Options) -> None:
        self.team = team
        self.replica = replica
        self.options = options
        self.dropped_steps = 0
        self._steps = 0  # since the last join

    @abc.abstractmethod
    def start(self) -> None:
        """Gives every rank the same model, and the state that rank 0's optimizer already has."""

    @abc.abstractmethod
    def step(self, call: Any, weight: float | None) -> None:
        """Updates the replica. `call` holds the other arguments of the wrapper's step()."""

    @abc.abstractmethod
    def join(self, *, closing: bool = False) -> None:
        """Waits for every rank, and leaves all with the same model and optimizer."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Needs no other rank, and still works after a closing `join` and the `release`."""

    @abc.abstractmethod
    def load_state_dict(self, saved: Any) -> None:
        """Takes up rank 0's `saved` state and its model."""

    @abc.abstractmethod
    def release(self, failed: bool) -> None:
        """Frees what it holds, without waiting. `start` may have failed."""
