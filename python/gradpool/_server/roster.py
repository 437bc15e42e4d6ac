"""Which clients are connected, which of them speaks for each node, and what each has done."""

import collections
import dataclasses
import math
from itertools import islice
from typing import Literal, TypeVar

from .._protocol.messages import Accepted, Done, Hello, PushId
from .._protocol.stats import WorkerStats
from ..errors import GradpoolError
from .contribution import Contribution
from .rounds import Rounds

_Outcome = TypeVar("_Outcome", Accepted, Done)

_REMEMBERED_CLIENTS = 65536  # that vanished without a goodbye, and might yet resend
_REPORTED_NODES = 4096


@dataclasses.dataclass(slots=True)
class Traffic:
    """Each connection has its own, which only its thread writes, so counting takes no lock."""

    received: int = 0
    sent: int = 0
    pulls: int = 0

    def add(self, other: "Traffic") -> None:
        self.received += other.received
        self.sent += other.sent
        self.pulls += other.pulls


@dataclasses.dataclass(slots=True)
class Client:
    """One client instance, across its connections."""

    instance: bytes
    attempt: int = 0
    applied: int = 0  # its last sequence number that took effect
    outcome: Accepted | Done | None = None  # the reply to that request
    refused: int = 0  # the sequence number of its last contribution to be counted as refused
    seat: "Seat | None" = None


@dataclasses.dataclass(slots=True, eq=False)
class Seat:
    """One connection of a client. Only the newest can change anything."""

    client: Client
    node: int | None
    traffic: Traffic = dataclasses.field(default_factory=Traffic)

    def replay(self, sequence: int, kind: type[_Outcome]) -> _Outcome | None:
        """The reply to a request that has taken effect already."""
        client = self.client
        if client.seat is self:
            if sequence > client.applied:
                return None
            if sequence == client.applied and isinstance(client.outcome, kind):
                return client.outcome
        raise GradpoolError("this request came after a later one from the same client")

    def record(self, sequence: int, outcome: Accepted | Done) -> None:
        self.client.applied, self.client.outcome = sequence, outcome


@dataclasses.dataclass(slots=True)
class Node:
    owner: Client | None = None  # the newest client with this id
    claim: float = -math.inf  # a returning client created later than this takes the id over
    weight: float = 1.0
    updates: int = 0
    holding: int = 0  # the version that holds or will hold its last contribution
    mark: PushId | None = None
    last_update: float | None = None
    last_staleness: int | None = None

    @property
    def connected(self) -> bool:
        return self.owner is not None and self.owner.seat is not None


class Roster:
    """Not thread-safe, but for reading `nodes`."""

    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.accepted = 0
        self.rejected = 0
        self.staleness: dict[int, int] = collections.defaultdict(int)
        self._clients: dict[bytes, Client] = {}
        self._vanished: dict[bytes, None] = {}  # oldest first
        self._seats: set[Seat] = set()
        self._past = Traffic()

    def node(self, node_id: int) -> Node:
        return self.nodes.get(node_id) or self.nodes.setdefault(node_id, Node())

    def weight(self, node_id: int) -> float:
        return self.nodes[node_id].weight if node_id in self.nodes else 1.0

    def seat(self, hello: Hello) -> Seat:
        """A new client takes its id over. One that returns has it only if nobody has since.

        After a restart, only their clocks tell which of two returning clients is the newer.
        """
        instance, node_id, returning = hello.instance, hello.node, hello.run is not None
        client = self._clients.setdefault(instance, Client(instance))
        if hello.attempt < client.attempt:
            raise GradpoolError("this connection came after a later one from the same client")
        client.attempt = hello.attempt
        self._vanished.pop(instance, None)
        client.seat = seat = Seat(client, node_id)
        self._seats.add(seat)
        if node_id is not None:
            node = self.node(node_id)
            if not returning:
                node.owner, node.claim = client, math.inf
            elif node.owner is not None and node.owner.instance == instance:
                node.owner = client
            elif hello.created > node.claim:
                node.owner, node.claim = client, hello.created
        return seat

    def unseat(self, seat: Seat, for_good: bool) -> bool:
        """Returns whether that was the connection of a node."""
        if seat not in self._seats:
            return False
        self._seats.remove(seat)
        self._past.add(seat.traffic)
        client = seat.client
        if client.seat is not seat:
            return False
        client.seat = None
        if for_good or not (client.applied or client.refused):
            del self._clients[client.instance]
        else:
            self._vanished[client.instance] = None
            if len(self._vanished) > _REMEMBERED_CLIENTS:
                oldest = next(iter(self._vanished))
                del self._vanished[oldest], self._clients[oldest]
        return self.speaks_for_node(seat)

    def speaks_for_node(self, seat: Seat) -> bool:
        return seat.node is not None and self.nodes[seat.node].owner is seat.client

    def belongs(self, seat: Seat, left: int | None) -> bool:
        """Whether a connecting node is a member: it has not left, or has contributed since."""
        if left is None or seat.node is None:
            return True
        mark = self.nodes[seat.node].mark
        return mark is not None and mark[0] == seat.client.instance and mark[1] > left

    def count(self, contribution: Contribution, holding: int, staleness: int, now: float) -> None:
        """Counts once, however often it is called for one contribution."""
        node = self.node(contribution.node)
        if node.holding == holding:
            return
        node.updates += 1
        node.holding, node.mark = holding, contribution.mark
        node.last_update, node.last_staleness = now, staleness
        self.accepted += 1
        self.staleness[staleness] += 1

    def active(self) -> int:
        return sum(seat.client.seat is seat and self.speaks_for_node(seat) for seat in self._seats)

    def traffic(self) -> Traffic:
        total = dataclasses.replace(self._past)
        for seat in self._seats:
            total.add(seat.traffic)
        return total

    def workers(self, rounds: Rounds[Contribution], now: float) -> list[WorkerStats]:
        def report(node_id: int, node: Node) -> WorkerStats:
            state: Literal["connected", "disconnected", "left", "lost"]
            state = "connected" if node.connected else "disconnected"
            if node_id in rounds.left or node_id in rounds.lost:
                state = "left" if node_id in rounds.left else "lost"
            return WorkerStats(
                worker_id=node_id,
                state=state,
                updates=node.updates,
                seconds_since_update=None if node.last_update is None else now - node.last_update,
                last_staleness=node.last_staleness,
            )

        newest = sorted(islice(reversed(self.nodes), _REPORTED_NODES))
        return [report(node_id, self.nodes[node_id]) for node_id in newest]
