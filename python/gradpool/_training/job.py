"""A rank's part in a job with fixed ranks, from its start to its close."""

import os
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._base import checks
from .._base.forks import ProcessBound
from .._collective import Communicator, Group, communicator_of
from .options import Options
from .replica import Replica
from .roll_call import RollCall, Team
from .strategies.asynchronous import Asynchronous
from .strategies.choice import GradientSyncStrategy
from .strategies.strategy import Strategy
from .strategies.synchronous import Synchronous

_TIMEOUT = 1800.0  # seconds, as for a Group

_Replica = TypeVar("_Replica", bound=Replica)

_SERVER_STRATEGIES: dict[object, type[Strategy[Any]]] = {
    GradientSyncStrategy.PARAMETER_SERVER: Synchronous,
    GradientSyncStrategy.ASYNCHRONOUS: Asynchronous,
}


class Job(ProcessBound, Generic[_Replica]):
    """Checks that the ranks agree, starts the strategy, and closes both it and a group of its own.

    Args:
        options, group: The wrapper's arguments, not yet checked.
        make_replica: Is given the checked options.
        collective: The strategy for that kind of replica, unless the options call for a server.
        before_start: Called once the ranks agree, and before the model is overwritten.
    """

    _remedy = "train in the process that created the optimizer"

    replica: _Replica
    strategy: Strategy[_Replica]

    def __init__(
        self,
        options: Options,
        make_replica: Callable[[Options], _Replica],
        collective: type[Strategy[_Replica]],
        group: Group | None,
        before_start: Callable[["Job[_Replica]"], None] = lambda job: None,
    ) -> None:
        super().__init__()
        if not isinstance(group, Group | None):
            raise TypeError(f"group must be a gp.Group, not {type(group).__name__}")
        self._closed = False
        self._owns_group = group is None
        communicator = _default_group() if group is None else communicator_of(group)
        self.team = team = Team(communicator, options.meter, elastic=options.elastic)
        try:
            with RollCall(team, "DistributedOptimizer()", everyone=True) as roll:
                self.options = options = options.checked(communicator.hosts)
                self.replica = make_replica(options)
                roll.note = options.summary().encode() + b"\n" + team.identity()
            roll.check_unanimous()
            team.register(note.partition(b"\n")[2] for note in roll.notes.values())
            self.replica.agree(team)
            before_start(self)
            kind = _SERVER_STRATEGIES.get(options.strategy, collective)
            self.strategy = kind(team, self.replica, options)
            self.strategy.start()
        except BaseException:
            self._release(failed=False)  # every rank has raised, so none needs telling
            raise

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which must not be used."""
        return self._inherited

    def check_open(self) -> None:
        if self._closed or self._inherited:
            self._check_process()
            raise checks.ClosedError("this optimizer is closed")

    def state_dict(self) -> dict[str, Any]:
        """Still works after the close."""
        self._check_process()
        return self.strategy.state_dict()

    def close(self, error: BaseException | None) -> None:
        """Ends with a join, unless there is an `error` or the group has already reported one."""
        if self._closed or self._inherited:
            return
        communicator = self.team.communicator
        try:
            if error is None and communicator.usable:
                self.strategy.join(closing=True)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if error is not None and communicator.world_size > 1:
                communicator.abort(error)
            self._release(failed=error is not None)

    def discard(self) -> None:
        """Closes without a word to the other ranks."""
        if not self._closed:
            self._release(failed=True)

    def _release(self, failed: bool) -> None:
        self._closed = True
        self.team.unregister()
        try:
            if hasattr(self, "strategy"):  # which construction may not have reached
                self.strategy.release(failed)
            if hasattr(self, "replica"):
                self.replica.release()
        finally:
            if self._owns_group:
                self.team.communicator.close()


def _default_group() -> Communicator:
    """The ranks of torch.distributed's default group if there is one, or else the launcher's."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return communicator_of(Group())
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:  # which a library may have made for itself on each rank
        return communicator_of(Group())
    if os.environ.get("GRADPOOL_ADDRESS"):
        return communicator_of(Group(rank, size))
    store = dist.PrefixStore("DistributedOptimizer", dist.distributed_c10d._get_default_store())
    return Communicator.from_store(store, rank, size, _TIMEOUT)
