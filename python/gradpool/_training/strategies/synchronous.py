"""Parameter server: every rank pushes its gradients, the server steps once, and every rank pulls.

Ranks wait for each other in the group rather than on the server. So a contribution is pushed only
once all are known to be good, and a rank that dies is named at once.
"""

from collections.abc import Callable

import msgspec

from ..._protocol.settings import Settings
from ...errors import ServerRestartedError
from ..roll_call import RollCall
from .server_strategy import ServerStrategy
from .strategy import RankGradients


class Synchronous(ServerStrategy):
    def quorum(self) -> int:
        return self.communicator.world_size

    def check_rounds(self, settings: Settings) -> None:
        size = self.communicator.world_size
        if settings.num_nodes not in (None, size) or settings.quorum not in (None, size):
            raise ValueError(
                f"the parameter_server strategy needs rounds of all {size} ranks, but the "
                f"server has num_nodes={settings.num_nodes} and a quorum of "
                f"{settings.quorum or 'all'}; give it num_nodes={size} and the default quorum"
            )

    def step(self, contribute: Callable[[], RankGradients]) -> None:
        communicator, client = self.communicator, self._access.client
        with RollCall(communicator, "step()") as ready:
            own = contribute()
            if (index := own.tensors.first_refused()) is not None:
                raise self.non_finite(communicator.rank, index)
            ready.note = own.proposal()
        self._steps += 1

        try:
            with self._together("a push", everyone=False) as pushed:
                try:
                    groups = own.deciding(ready.notes.values())
                    holding = client.push_gradients(**self._push_arguments(own, groups))
                    pushed.note = msgspec.msgpack.encode((holding, client.get_local_version()))
                except ServerRestartedError:
                    self._recover()
        finally:
            # After a refusal too: what the server accepted from the others cannot be withdrawn.
            if accepted := [msgspec.msgpack.decode(n) for n in pushed.notes.values() if n]:
                holdings, versions = zip(*accepted, strict=True)
                if max(holdings) > max(versions):  # some rank has joined, or was refused
                    self._close_short(leader=min(ready.notes))
                with self._together("a pull", everyone=False):
                    self._pull()

    def _close_short(self, leader: int) -> None:
        with self._together("the closing of a round", everyone=False):
            if self.communicator.rank == leader:
                try:
                    self._access.client.force_aggregation()
                except ServerRestartedError:
                    self._recover()
                    self._access.client.force_aggregation()
