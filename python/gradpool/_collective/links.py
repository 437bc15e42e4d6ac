"""The connections between each pair of ranks.

A pair on one host has a Unix socket, which brings each the other's mailbox. Any other pair has two
TCP connections: one for tensors, and one that stays idle so that keepalive probes it and a goodbye
never waits behind half a message.
"""

import dataclasses
import os
import ssl

from .._native import Region
from .._transport import Address, Connection, Credentials, Deadline, dial
from ..errors import ProtocolError
from . import messages
from .messages import SERVICE, Link


@dataclasses.dataclass
class RankLink:
    control: Connection | None = None
    data: Connection | None = None
    mailbox: Region | None = None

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
        """The dialling side, for the rank that owns `mailbox`."""
        self.control = dial(address, SERVICE, credentials, transport, deadline)
        if self.control.is_local:
            messages.send(self.control, Link(rank), deadline, [mailbox.fd])
            messages.receive(self.control, deadline)
            self._attach(self.control)
        else:
            messages.send(self.control, Link(rank), deadline)
            self.data = dial(address, SERVICE, credentials, "tcp", deadline)
            messages.send(self.data, Link(rank, for_data=True), deadline)

    def accept(
        self, rank: int, mailbox: Region, link: Link, connection: Connection, deadline: Deadline
    ) -> None:
        """The listening side. Owns `connection` even if it raises."""
        if (self.data if link.for_data else self.control) is not None:
            connection.close()
            raise ProtocolError(f"rank {link.rank} linked twice")
        if link.for_data:
            self.data = connection
            return
        self.control = connection
        if connection.is_local:
            self._attach(connection)
            messages.send(connection, Link(rank), deadline, [mailbox.fd])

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


def peer_credentials(own: Credentials, key: bytes, *, listening: bool) -> Credentials:
    """For a link between two ranks, neither of them rank 0.

    Those ranks hold a client's TLS context, which cannot listen, and often no certificate. So their
    link is encrypted without certificates, and authenticated by the listener's random `key`, which
    travelled through rank 0 under the user's TLS. The handshake binds that proof to the session.
    """
    if own.tls is None:
        return Credentials(key + own.token)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if listening else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    # TLS 1.3 has no such suites. Never resuming keeps the channel binding unique.
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    try:
        context.set_ciphers("AECDH-AES256-SHA:@SECLEVEL=0")
    except ssl.SSLError:
        raise ValueError(
            "tls= in a group of more than two ranks needs the cipher suite AECDH-AES256-SHA, "
            f"which {ssl.OPENSSL_VERSION} does not offer here"
        ) from None
    return Credentials(key + own.token, context, bind_session=True)
