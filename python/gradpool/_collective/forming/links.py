"""The connections between each pair of ranks.

A pair on one host has a Unix socket, through which each gets the other's mailbox: the shared memory
in which a rank leaves its part of a collective. Any other pair has two TCP connections. One carries
tensors. The other stays idle, so keepalive probes it and a goodbye never waits behind a tensor.
"""

import dataclasses
import math
import os
import socket

from ..._native import Region
from ..._transport import Address, Connection, Credentials, Deadline, dial
from ...errors import ProtocolError
from .. import messages
from ..messages import SERVICE, LinkRequest

LOOPBACK = "127.0.0.1"


@dataclasses.dataclass
class RankLink:
    """This rank's way to one other: `control`, and either `data` or that rank's `mailbox`."""

    control: Connection | None = None
    data: Connection | None = None
    mailbox: Region | None = None
    ip: str = LOOPBACK  # where that rank is, as seen from here

    @property
    def linked(self) -> bool:
        return self.control is not None and (self.data or self.mailbox) is not None

    def connect(
        self,
        rank: int,
        mailbox: Region,
        address: Address,
        credentials: Credentials,
        transport: str,
        deadline: Deadline,
    ) -> None:
        """Makes the link by dialling. `rank` and `mailbox` are this process's own."""
        self.control = dial(address, SERVICE, credentials, transport, deadline)
        if self.control.is_local:
            messages.send(self.control, LinkRequest(rank), deadline, [mailbox.fd])
            messages.receive(self.control, deadline)
            self._attach(self.control)
        else:
            self.ip = address.host
            messages.send(self.control, LinkRequest(rank), deadline)
            self.data = dial(address, SERVICE, credentials, "tcp", deadline)
            messages.send(self.data, LinkRequest(rank, for_data=True), deadline)

    def accept(
        self,
        rank: int,
        mailbox: Region,
        request: LinkRequest,
        connection: Connection,
        deadline: Deadline,
    ) -> None:
        """Takes a connection that the other rank dialled, and owns it even if this raises."""
        if (self.data if request.for_data else self.control) is not None:
            connection.close()
            raise ProtocolError(f"rank {request.rank} linked twice")
        if request.for_data:
            self.data, self.ip = connection, connection.peer.rpartition(":")[0].strip("[]")
            return
        self.control = connection
        if connection.is_local:
            self._attach(connection)
            messages.send(connection, LinkRequest(rank), deadline, [mailbox.fd])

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
        for connection in (self.control, self.data):
            if connection is not None:
                connection.close()
        self.mailbox = None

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
