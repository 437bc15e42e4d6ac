"""The connections that a server has now. None outlives it, so they are no part of its state."""

import dataclasses

from .._protocol.messages import Hello
from ..errors import GradpoolError
from .machine.decide import OVERTAKEN
from .machine.state import Counters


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


@dataclasses.dataclass(slots=True, eq=False)
class ClientConnection:
    """One connection of a client. Only its newest is `current`, and can change anything."""

    hello: Hello
    current: bool = True
    traffic: Traffic = dataclasses.field(default_factory=Traffic)

    def check_current(self) -> None:
        if not self.current:
            raise GradpoolError(OVERTAKEN)


class Connections:
    """Not thread-safe."""

    def __init__(self) -> None:
        self.newest: dict[bytes, ClientConnection] = {}  # by client
        self._open: set[ClientConnection] = set()
        self._ended = Traffic()

    def open(self, hello: Hello, last_ended: int) -> ClientConnection:
        """`last_ended` is the number of the client's last connection that has ended."""
        previous = self.newest.get(hello.instance)
        if hello.attempt < (last_ended if previous is None else previous.hello.attempt):
            raise GradpoolError("this connection came after a later one from the same client")
        if previous is not None:
            previous.current = False
        self.newest[hello.instance] = connection = ClientConnection(hello)
        self._open.add(connection)
        return connection

    def close(self, connection: ClientConnection) -> bool:
        """Returns whether that leaves its client without a connection."""
        if connection in self._open:
            self._open.remove(connection)
            self._ended.add(connection.traffic)
        if not connection.current:
            return False
        connection.current = False
        del self.newest[connection.hello.instance]
        return True

    def traffic(self, earlier_runs: Counters) -> Traffic:
        total = Traffic(earlier_runs.bytes_received, earlier_runs.bytes_sent, earlier_runs.pulls)
        for each in self._ended, *(connection.traffic for connection in self._open):
            total.add(each)
        return total
