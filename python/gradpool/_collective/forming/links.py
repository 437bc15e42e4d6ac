"""The connections between two ranks, in one track.

A pair on one host has a Unix socket, through which each gets the other's mailbox: the shared memory
in which a rank leaves its part of a collective. Any other pair has TCP connections. The streams
carry tensors. The control connection stays idle, so keepalive probes it and a goodbye never waits
behind a tensor.
"""

import math
import os
import socket

from ..._native import Region
from ..._transport import Connection, Credentials, Deadline, Lanes
from ...errors import ProtocolError
from .. import messages
from ..messages import LinkRequest

LOOPBACK = "127.0.0.1"


class RankLink:
    """This rank's way to one other: `control`, and either `streams` or that rank's `mailbox`."""

    def __init__(self, own: LinkRequest, own_mailbox: Region, stream_count: int) -> None:
        self.control: Connection | None = None
        self.streams: list[Connection] = []
        self.mailbox: Region | None = None
        self.stream_count = stream_count
        self._own = own
        self._own_mailbox: Region | None = own_mailbox

    @property
    def linked(self) -> bool:
        return self.control is not None and (
            self.mailbox is not None or len(self.streams) == self.stream_count
        )

    @property
    def connections(self) -> list[Connection]:
        return [*filter(None, [self.control]), *self.streams]

    def offer(self, connection: Connection, is_stream: bool, deadline: Deadline) -> None:
        """Takes a connection that this rank has dialled, as a stream or as the control."""
        self._keep(connection, is_stream)
        self._introduce(connection, is_stream, deadline)
        if connection.is_local:
            messages.receive(connection, deadline)
            self._attach(connection)

    def accept(self, connection: Connection, is_stream: bool, deadline: Deadline) -> None:
        """Takes a connection that the other rank has dialled."""
        self._keep(connection, is_stream)
        if connection.is_local:
            self._attach(connection)
            self._introduce(connection, is_stream, deadline)

    def join_streams(self) -> Connection:
        """The first stream, with any others as its lanes. Call it once the link is made."""
        first, *others = self.streams
        if others:
            first.lanes = Lanes(first.socket)
            for each in others:
                first.lanes.add(each.socket)
        return first

    def break_when_silent(self, seconds: float) -> None:
        """Has the kernel end a TCP link whose other end has not answered for about that long."""
        if self.control is not None and not self.control.is_local:
            interval = math.ceil(seconds / 100)  # since Linux sends at most 127 probes
            probes = max(math.ceil(seconds / interval) - 1, 1)
            sock = self.control.socket
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)

    def close(self) -> None:
        for connection in self.connections:
            connection.close()
        self.mailbox = self._own_mailbox = None

    def _keep(self, connection: Connection, is_stream: bool) -> None:
        if not is_stream and self.control is None:
            self.control = connection
        elif is_stream and len(self.streams) < self.stream_count:
            self.streams.append(connection)
        else:
            connection.close()
            raise ProtocolError(f"{connection.peer} made a link twice")

    def _introduce(self, connection: Connection, is_stream: bool, deadline: Deadline) -> None:
        fds = [self._own_mailbox.fd] if connection.is_local and self._own_mailbox else []
        request = LinkRequest(self._own.rank, self._own.track, is_stream)
        messages.send(connection, request, deadline, fds)

    def _attach(self, connection: Connection) -> None:
        [fd] = connection.take_fds(1)
        try:
            self.mailbox = Region.attach(fd, True)
        finally:
            os.close(fd)


def peer_credentials(own: Credentials, key: bytes) -> Credentials:
    """The credentials for a link to a rank that has no certificate of the user's.

    The listener's random `key` serves as a token. It travelled through rank 0, or through an
    elastic job's server, under `own`. The link is encrypted if that one was.
    """
    if own.context is not None:
        return Credentials(key + own.token, tls=True)
    return Credentials(key + own.token, own.tls if own.token else False)
