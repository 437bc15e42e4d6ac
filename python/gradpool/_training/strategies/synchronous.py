"""Parameter server: every rank pushes its gradients, the server steps once, and every rank pulls.

Ranks wait for each other in the group rather than on the server. So a contribution is pushed only
once all are known to be good, and a rank that dies is named at once.
"""

from typing import Any

import msgspec

from ..._protocol.settings import Settings
from ..._transport import Deadline
from ...errors import ServerRestartedError, StaleUpdateError
from ..gradients import RankGradients
from ..roll_call import RollCall
from .server_strategy import ServerStrategy


class Synchronous(ServerStrategy):
    # Whether this is the only rank, and its push closes a round. It then needs no roll calls.
    _closes_own_rounds = False

    def quorum(self) -> int:
        return self.team.size

    def check_rounds(self, settings: Settings) -> None:
        size = self.team.size
        if settings.repeats:
            raise ValueError(
                "the parameter_server strategy cannot use a server with repeats=True, whose pulls "
                "do not wait for their round; use the asynchronous strategy"
            )
        if settings.num_nodes not in (None, size) or settings.quorum not in (None, size):
            raise ValueError(
                f"the parameter_server strategy needs rounds of all {size} ranks, but the "
                f"server has num_nodes={settings.num_nodes} and a quorum of "
                f"{settings.quorum or 'all'}; give it num_nodes={size} and the default quorum"
            )
        self._closes_own_rounds = settings.quorum == 1

    def _step(self, call: Any, weight: float | None) -> None:
        team, replica, watching = self.team, self.replica, self._watching
        if self._closes_own_rounds and team.communicator.usable:
            with watching as scope:
                own = self._contribute(call, weight, scope, check_finite=True)
                self._begin_step(own.synced)
                if own.weight:
                    self._push_pull(own, self.options.staleness, scope, checked=True)
            return
        if self._just_loaded:  # so that no rank compares its model with the server's too early
            with RollCall(team, "the upload of edits"), watching as scope:
                self._upload_late_edits(scope)
        with RollCall(team, "step()") as ready, watching as scope:
            own = self._contribute(call, weight, scope, check_finite=True)
            ready.note = own.proposal()
        own.agree(ready.notes, team.rank, replica.layout, replica.unaveraged)
        self._begin_step(own.synced)

        pushed = RollCall(team, "a push")
        try:
            with pushed, watching:
                # A rank with no weight stays out, or a median would take it for a vote for zero.
                if own.weight:
                    pushed.note = self._push(own, scope)
        finally:
            # After a refusal too: what the server accepted from the others cannot be withdrawn.
            if notes := list(filter(None, pushed.notes.values())):
                awaited, reached = map(max, zip(*map(msgspec.msgpack.decode, notes), strict=True))
                if awaited > reached:  # some rank has joined, had no weight, or was refused
                    with RollCall(team, "the closing of a round"), watching:
                        if team.rank == min(ready.notes):
                            self._force_round(scope)
                with RollCall(team, "a pull"), watching:
                    self._pull(own.synced.indices, scope)

    def _push(self, own: RankGradients, scope: Deadline) -> bytes:
        """Returns this rank's note: the version that it awaits, and the one that the server has."""
        try:
            accepted = self._remote.push(
                own.tensors,
                scope,
                weight=own.weight,
                groups=own.optimizers,
                staleness=self.options.staleness,
                checked=True,
            )
        except ServerRestartedError:
            self._recover(own.synced.indices, scope)
            return b""
        except StaleUpdateError:  # another rank has just handed back a newer model
            self._pull(own.synced.indices, scope)
            return b""
        return msgspec.msgpack.encode((accepted.holding, accepted.version))

    def _no_longer_served(self) -> set[int]:
        # The rank that is copied from has seen every step, so even an unnoticed edit can be kept.
        return set(range(len(self.replica.layout))) - self._synced.members

    def _force_round(self, scope: Deadline) -> None:
        """Closes the round without the ranks that have not pushed."""
        try:
            self._remote.core.force(scope)
        except ServerRestartedError:
            self._recover(self._synced.indices, scope)
            self._remote.core.force(scope)
