"""The stream to another rank, on which each round of a collective sends one message either way."""

import select
import ssl

from .. import errors
from .._native import Exchange
from .._transport import Connection

_HEADER = Exchange.HEADER_BYTES


class RankStream:
    """Moves a round's bytes over a connection's socket, or its lanes, without blocking."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank = rank
        self.awaited: dict[int, int] = {}  # poll events by descriptor; none once the round is done
        self._socket, self._lanes = connection.socket, connection.lanes
        self._outgoing: list[memoryview] = []
        self._inbox = memoryview(b"")
        self._filled = self._expected = 0  # of the inbox

    def begin(self, outgoing: list[memoryview], inbox: memoryview) -> None:
        self._outgoing, self._inbox, self._filled, self._expected = outgoing, inbox, 0, _HEADER

    def advance(self) -> None:
        """Moves what it can, and sets `awaited`."""
        lanes = self._lanes
        while (events := self._move()) and lanes is not None and lanes.poll(events, 0):
            pass
        if events and lanes is not None:
            self.awaited = lanes.awaited(events)
        else:
            self.awaited = {self._socket.fileno(): events} if events else {}

    def _move(self) -> int:
        """Returns the events that it has to wait for."""
        events = 0
        for move, event in ((self._send, select.POLLOUT), (self._receive, select.POLLIN)):
            try:
                move()
            except BlockingIOError:
                events |= event
            except ssl.SSLWantReadError:
                events |= select.POLLIN
            except ssl.SSLWantWriteError:
                events |= select.POLLOUT
        return events

    def _send(self) -> None:
        outgoing, sock = self._outgoing, self._socket
        while outgoing:
            if self._lanes is not None:
                sent = self._lanes.send(outgoing[0], sum(map(len, outgoing)))
            elif isinstance(sock, ssl.SSLSocket):
                sent = sock.send(outgoing[0])
            else:
                sent = sock.sendmsg(outgoing)
            while outgoing and sent >= len(outgoing[0]):
                sent -= len(outgoing.pop(0))
            if sent:
                outgoing[0] = outgoing[0][sent:]

    def _receive(self) -> None:
        """Never takes more than this message: the next round's may be right behind it."""
        inbox, source = self._inbox, self._lanes or self._socket
        while self._filled < self._expected:
            if not (count := source.recv_into(inbox[self._filled : self._expected])):
                raise EOFError
            self._filled += count
            if self._filled == _HEADER:
                self._expected += int.from_bytes(inbox[:4], "little")
                if self._expected > len(inbox):
                    raise errors.ProtocolError(f"rank {self.rank} sent more than a round holds")
