"""Parameter server: every rank pushes its gradients, the server steps once, and every rank pulls.

Ranks wait for each other in the group rather than on the server. So a contribution is pushed only
once all are known to be good, and a rank that dies is named at once.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import msgspec

from ..._base.job_thread import JobThread
from ..._protocol.messages import Done, SkipRound
from ..._protocol.settings import Settings
from ..._transport import Deadline
from ..._transport.deadline import SLICE
from ...errors import ServerRestartedError, StaleUpdateError
from ..gradients import RankGradients, all_push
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

        if team.communicator.mesh.plan.long and all_push(ready.notes, team.size):
            return self._push_and_pull_at_once(own, scope)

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

    def _push_and_pull_at_once(self, own: RankGradients, scope: Deadline) -> None:
        """The step over long links, where it is worth a round trip to wait on the server instead.

        A rank whose push is refused must then free the others: it asks the server to go on without
        it until they answer the roll call.
        """
        indices, pushed = own.synced.indices, RollCall(self.team, "a push")
        try:
            with contextlib.ExitStack() as until_all_answer, pushed, self._watching:
                try:
                    pushed.note = self._push(own, scope, and_pull=True)
                finally:
                    if not pushed.note:
                        until_all_answer.enter_context(self._skipping_rounds(scope))
        finally:
            if not all(pushed.notes.values()):
                with RollCall(self.team, "a pull"), self._watching:
                    self._pull(indices, scope)

    @contextlib.contextmanager
    def _skipping_rounds(self, scope: Deadline) -> Iterator[None]:
        """Meanwhile, a round that the other ranks begin does not wait for this one."""
        done, thread = threading.Event(), JobThread("gradpool-skip")

        def skip() -> None:
            while not done.wait(SLICE):
                self._remote.ask(SkipRound(), Done, scope)

        thread.submit(skip)  # if it fails, the others are told that this rank is lost
        try:
            yield
        finally:
            done.set()
            thread.stop()

    def _push(self, own: RankGradients, scope: Deadline, *, and_pull: bool = False) -> bytes:
        """Returns this rank's note, which is empty if the push did not count.

        Unless it has pulled too, that has the version that it awaits and the one the server has.
        """
        options: dict[str, Any] = {
            "weight": own.weight,
            "groups": own.optimizers,
            "staleness": self.options.staleness,
            "checked": True,
        }
        try:
            if and_pull:
                out = self.replica.bind_target(own.synced.indices, while_pushing=True)
                self._remote.push_pull(own.tensors, out, scope, **options)
                self.replica.mark_unedited(own.synced.indices)
                return b"pulled"
            accepted = self._remote.push(own.tensors, scope, **options)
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
