"""Decides who belongs to the rounds, as clients connect, leave and vanish."""

import itertools
import logging
from time import monotonic
from typing import Literal

from .._protocol.messages import Hello
from . import records
from .clients import ClientConnection
from .round_closer import RoundCloser
from .state import ServerState
from .state_lock import StateLock

_log = logging.getLogger("gradpool.server")

_CLAIM_SECONDS = 60.0  # for a worker to connect under the id that it was given


class Members:
    """Thread-safe, but for `make_room`, which is for use inside a change."""

    def __init__(self, state: ServerState, lock: StateLock, closer: RoundCloser) -> None:
        self._state = state
        self._lock = lock
        self._closer = closer
        self._outage = False  # the server itself is ending the connections
        # The ids that are given out but not yet used: to which client, and until when.
        self._claimed: dict[int, tuple[bytes, float]] = {}

    def connect(self, hello: Hello) -> ClientConnection:
        node = (
            None if hello.node is None else self._state.settings.check_node(hello.node, "worker_id")
        )
        self._closer.tick(may_run_rule=False)
        state = self._state
        connection = self._lock.read(state.clients.connect, hello)

        def decide() -> None:
            if node is not None and state.clients.owns_node(connection):
                self.make_room()
                self._claimed.pop(node, None)
                worker = state.workers.by_id.get(node)
                last = None if worker is None else worker.last_push
                # A client that has left is a member again only if it has contributed since.
                member = hello.left is None or (
                    last is not None and last[0] == hello.instance and last[1] > hello.left
                )
                _log.info("worker %d %s", node, "reconnected" if hello.run else "connected")
                self._change_member(node, "joined" if member else "left")

        self._lock.change_soon(decide)
        self._closer.flush()
        return connection

    def is_optional(self, node: int | None) -> bool:
        """Whether rounds that would wait for a node, were it to connect, may go on without it."""
        settings, rounds = self._state.settings, self._state.rounds
        if settings.num_nodes is None:
            return settings.quorum is None
        spared = settings.min_updates_per_round is not None and node in rounds.lost
        return spared or node in rounds.left

    def claim_id(self, instance: bytes, preferred: int | None = None) -> int:
        """An id for a new worker: one never seen, or with `num_nodes`, that of one who has gone.

        The `preferred` one is given if nobody is using it. A client that asks again, as after a
        lost reply, gets the same.
        """

        def choose() -> int:
            state, now = self._state, monotonic()
            for earlier, (client, until) in self._claimed.items():
                if client == instance and until > now:
                    return earlier
            count, known = state.settings.num_nodes, state.workers.by_id
            self._claimed = {node: claim for node, claim in self._claimed.items() if claim[1] > now}
            ids = itertools.count() if count is None else range(count)
            node = next((n for n in ids if n not in known and n not in self._claimed), None)
            if preferred is not None and 0 <= preferred < (count or 2**31):
                in_use = preferred in self._claimed or state.clients.is_connected(preferred)
                node = node if in_use else preferred
            if node is None:
                gone = [
                    # One whose connection has only just dropped may be about to return.
                    (worker.dropped_at is not None and state.rounds.is_member(n), n)
                    for n, worker in known.items()
                    if n in ids and not worker.connected and n not in self._claimed
                ]
                if not gone:
                    raise ValueError(
                        f"all {count} worker ids are taken; start the server with more workers, or "
                        "with --quorum all"
                    )
                node = min(gone)[1]
            if state.journal is not None and node not in known:  # so a restart has seen it too
                self._change_member(node, "closed")
            self._claimed[node] = instance, now + _CLAIM_SECONDS
            return node

        self._closer.tick(may_run_rule=False)
        return self._lock.change(choose)

    def disconnect(self, connection: ClientConnection, dropped: bool) -> None:
        self._lock.change_soon(lambda: self._disconnect(connection, dropped))

    def abandon(self, connection: ClientConnection) -> None:
        """Disconnects as dropped, at the next `tick`. Takes no lock, so a finalizer may call it."""
        self._lock.postponed.append(lambda: self._disconnect(connection, dropped=True))

    def begin_outage(self) -> None:
        """Connections that break from now on were cut by the server, so nobody is lost by it."""
        self._outage = True

    def end_outage(self) -> None:
        """Gives the workers that the server has cut off, or a restart has, time to come back."""

        def expect() -> None:
            self._outage = False
            self._state.expect_workers_back(monotonic())
            self._closer.look_again()

        self._lock.read(expect)

    def _disconnect(self, connection: ClientConnection, dropped: bool) -> None:
        node = connection.node
        if self._state.clients.disconnect(connection, for_good=not dropped) and node is not None:
            _log.info("worker %d %s", node, "dropped" if dropped else "disconnected")
            if not (dropped and self._outage):
                self._change_member(node, "dropped" if dropped else "closed")

    def set_member(self, connection: ClientConnection, member: bool) -> None:
        def decide() -> None:
            node, current = connection.node, connection.client.connection is connection
            if node is not None and current and self._state.clients.owns_node(connection):
                _log.info("worker %d %s", node, "joined again" if member else "left")
                self._change_member(node, "joined" if member else "left")

        self._closer.tick()
        self._lock.change_soon(decide)
        self._closer.flush()

    def excuse(self, connection: ClientConnection) -> None:
        """Lets a round that has begun close without this node."""

        def decide() -> None:
            node, rounds = connection.node, self._state.rounds
            owns = connection.client.connection is connection and self._state.clients.owns_node(
                connection
            )
            if node is not None and owns and rounds.pending and node not in rounds.contributors:
                _log.warning("worker %d's push reached only other shards; going on without", node)
                self._change_member(node, "excused")

        self._lock.change_soon(decide)
        self._closer.flush()

    def _change_member(
        self, node: int, change: Literal["joined", "left", "closed", "dropped", "excused"]
    ) -> None:
        if change in ("left", "dropped", "excused"):
            self._closer.look_again()
        self._state.apply(records.MemberChanged(node, change, monotonic()))
        if change in ("left", "excused"):
            self._closer.settle()

    def make_room(self) -> None:
        """Forgets the nodes that are long gone, if there are many. Call it before adding one."""
        state, rounds = self._state, self._state.rounds

        def is_present(node: int) -> bool:
            in_round = node in rounds.contributors or rounds.is_member(node)
            return in_round or state.clients.is_connected(node)

        if (
            len(state.workers.by_id) >= state.workers.crowded_at
            and not self._state.settings.num_nodes
        ):
            state.apply(records.Forgotten(state.workers.long_gone(is_present)))
