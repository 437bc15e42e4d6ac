"""A pair's TCP streams, on which each round of a collective sends one message either way."""

import select
import socket
import ssl

from .. import errors
from .._native import Exchange

_HEADER = Exchange.HEADER_BYTES
_STRIPE_BYTES = 16 << 10  # a TLS record, and about what a connection sends in its first round trip


class Streams:
    """The non-blocking sockets to one rank, used as a single stream of bytes.

    Its stripes go to the sockets in turn. Both ends count the bytes, so a stripe needs no header.
    """

    def __init__(self, rank: int, sockets: list[socket.socket]) -> None:
        self.rank = rank
        self.awaited: dict[int, int] = {}  # poll events by descriptor; none once the round is done
        self._sockets = sockets
        self._stripe = _STRIPE_BYTES if len(sockets) > 1 else 1 << 62
        self._gathers = len(sockets) == 1 and not isinstance(sockets[0], ssl.SSLSocket)
        self._sent = self._received = 0  # in all rounds
        self._outgoing: list[memoryview] = []
        self._inbox = memoryview(b"")
        self._filled = self._expected = 0  # of the inbox

    def begin(self, outgoing: list[memoryview], inbox: memoryview) -> None:
        self._outgoing, self._inbox, self._filled, self._expected = outgoing, inbox, 0, _HEADER

    def advance(self) -> None:
        """Moves what it can without blocking, and sets `awaited`."""
        awaited = self.awaited = {}
        for move, event in ((self._send, select.POLLOUT), (self._receive, select.POLLIN)):
            try:
                move()
                continue
            except BlockingIOError:
                wanted = event
            except ssl.SSLWantReadError:
                wanted = select.POLLIN
            except ssl.SSLWantWriteError:
                wanted = select.POLLOUT
            position = self._sent if event == select.POLLOUT else self._received
            fd = self._sockets[position // self._stripe % len(self._sockets)].fileno()
            awaited[fd] = awaited.get(fd, 0) | wanted

    def _send(self) -> None:
        outgoing, sockets, stripe = self._outgoing, self._sockets, self._stripe
        while outgoing:
            if self._gathers:
                sent = sockets[0].sendmsg(outgoing)
            else:
                turn, offset = divmod(self._sent, stripe)
                sent = sockets[turn % len(sockets)].send(outgoing[0][: stripe - offset])
            self._sent += sent
            while outgoing and sent >= len(outgoing[0]):
                sent -= len(outgoing.pop(0))
            if sent:
                outgoing[0] = outgoing[0][sent:]

    def _receive(self) -> None:
        """Never reads past this message: the next round's may be right behind it."""
        inbox, sockets, stripe = self._inbox, self._sockets, self._stripe
        while (filled := self._filled) < self._expected:
            turn, offset = divmod(self._received, stripe)
            end = min(self._expected, filled + stripe - offset)
            if not (count := sockets[turn % len(sockets)].recv_into(inbox[filled:end])):
                raise EOFError
            self._received += count
            self._filled += count
            if self._filled == _HEADER:
                self._expected += int.from_bytes(inbox[:4], "little")
                if self._expected > len(inbox):
                    raise errors.ProtocolError(f"rank {self.rank} sent more than a round holds")
