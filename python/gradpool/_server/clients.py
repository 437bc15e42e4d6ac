"""The clients that a server knows: their connections, their last requests, and whose id each has.

A client numbers the requests that change the server, and the server remembers the outcome of the
last one. That is all there is to "exactly once": a resend gets that outcome, and does nothing.
"""

import dataclasses
import math
from typing import TypeAlias, TypeVar

from .._protocol.messages import Accepted, Done, Hello
from ..errors import GradpoolError

_Outcome = TypeVar("_Outcome", Accepted, Done)

_REMEMBERED_CLIENTS = 65536  # that vanished without a goodbye, and might yet resend


@dataclasses.dataclass(slots=True)
class Traffic:
    """Byte and pull counts. Each connection's thread writes its own, so counting takes no lock."""

    received: int = 0
    sent: int = 0
    pulls: int = 0

    def add(self, other: "Traffic") -> None:
        self.received += other.received
        self.sent += other.sent
        self.pulls += other.pulls


@dataclasses.dataclass(slots=True)
class KnownClient:
    """One client object, across its connections."""

    instance: bytes
    attempt: int = 0  # the number of its newest connection
    applied: int = 0  # its last sequence number that took effect
    outcome: Accepted | Done | None = None  # the reply to that request
    refused: int = 0  # the sequence number of its last contribution to be counted as refused
    connection: "ClientConnection | None" = None


@dataclasses.dataclass(slots=True, eq=False)
class ClientConnection:
    """One connection of a client. Only the newest can change anything."""

    client: KnownClient
    node: int | None
    traffic: Traffic = dataclasses.field(default_factory=Traffic)

    def replay(self, sequence: int, kind: type[_Outcome]) -> _Outcome | None:
        """The reply to a request that has taken effect already, or None for a new request."""
        client = self.client
        if client.connection is self:
            if sequence > client.applied:
                return None
            if sequence == client.applied and isinstance(client.outcome, kind):
                return client.outcome
        raise GradpoolError("this request came after a later one from the same client")


Numbered: TypeAlias = tuple[ClientConnection, int]  # a request's connection and sequence number


class ClientTable:
    """Every connected client, and those that may still come back. Not thread-safe."""

    def __init__(self, past: Traffic) -> None:
        self._clients: dict[bytes, KnownClient] = {}
        self._vanished: dict[bytes, None] = {}  # oldest first
        self._connections: set[ClientConnection] = set()
        self.past = past  # the traffic of connections that have ended
        # By node id: the client that has it, and a time. A returning client that was created
        # later than that takes the id over.
        self._owners: dict[int, tuple[KnownClient, float]] = {}

    def connect(self, hello: Hello) -> ClientConnection:
        """A new client takes its id over. One that returns has it only if nobody has since.

        After a restart, only their clocks tell which of two returning clients is the newer.
        """
        instance, node = hello.instance, hello.node
        client = self._clients.setdefault(instance, KnownClient(instance))
        if hello.attempt < client.attempt:
            raise GradpoolError("this connection came after a later one from the same client")
        client.attempt = hello.attempt
        self._vanished.pop(instance, None)
        client.connection = connection = ClientConnection(client, node)
        self._connections.add(connection)
        if node is not None:
            owner, claim = self._owners.get(node, (None, -math.inf))
            if hello.run is None:
                self._owners[node] = client, math.inf
            elif owner is not None and owner.instance == instance:
                self._owners[node] = client, claim
            elif hello.created > claim:
                self._owners[node] = client, hello.created
        return connection

    def disconnect(self, connection: ClientConnection, for_good: bool) -> bool:
        """Returns whether that leaves a node without a connection."""
        if connection not in self._connections:
            return False
        self._connections.remove(connection)
        self.past.add(connection.traffic)
        client = connection.client
        if client.connection is not connection:
            return False
        client.connection = None
        if for_good or not (client.applied or client.refused):
            del self._clients[client.instance]
        else:
            self._note_vanished(client)
        return self.owns_node(connection)

    def _note_vanished(self, client: KnownClient) -> None:
        self._vanished[client.instance] = None
        if len(self._vanished) > _REMEMBERED_CLIENTS:
            oldest = next(iter(self._vanished))
            del self._vanished[oldest], self._clients[oldest]

    def owns_node(self, connection: ClientConnection) -> bool:
        """Whether the connection's client has a node id that no newer client has taken over."""
        node = connection.node
        return node in self._owners and self._owners[node][0] is connection.client

    def is_connected(self, node: int) -> bool:
        return node in self._owners and self._owners[node][0].connection is not None

    def forget(self, node: int) -> None:
        self._owners.pop(node, None)

    def active(self) -> int:
        """How many nodes are connected."""
        return sum(c.client.connection is c and self.owns_node(c) for c in self._connections)

    def traffic(self) -> Traffic:
        total = dataclasses.replace(self.past)
        for connection in self._connections:
            total.add(connection.traffic)
        return total

    # For the journal, which brings the table across a restart.

    def known(self) -> list[KnownClient]:
        """Every client, beginning with those that vanished longest ago."""
        connected = [each for each in self._clients.values() if each.connection is not None]
        return [self._clients[instance] for instance in self._vanished] + connected

    def remember(self, instance: bytes) -> KnownClient:
        """A client from before the restart, which counts as vanished until it returns."""
        if instance not in self._clients:
            self._clients[instance] = KnownClient(instance)
            self._note_vanished(self._clients[instance])
        return self._clients[instance]

    def owner_of(self, node: int) -> tuple[bytes, int | None] | None:
        """The client that has a node id, and its time if a returning client can take the id."""
        if node not in self._owners:
            return None
        client, claim = self._owners[node]
        return client.instance, None if claim == math.inf else int(claim)

    def restore_owner(
        self, node: int, instance: bytes, claim: int | None, *, said_goodbye: bool = False
    ) -> None:
        """The inverse of `owner_of`."""
        self._owners[node] = KnownClient(instance), math.inf if claim is None else claim
        if said_goodbye and instance in self._vanished:
            del self._vanished[instance], self._clients[instance]
