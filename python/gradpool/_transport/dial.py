"""The connecting side: retries until a listener answers, then prefers its Unix socket."""

import contextlib
import errno
import functools
import logging
import os
import random
import select
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._base.long_wait import LongWait
from .._base.wording import quoted
from ..errors import GradpoolError, ServerUnavailableError
from .address import Address
from .connection import Broken, Connection, is_shortage
from .credentials import Credentials
from .deadline import Cancelled, Deadline, Expired
from .handshake import LocalOffer, NoTls, Purpose, Unanswered, ask_why_no_tls, introduce
from .lanes import Lanes
from .tcp_state import peer_is_far

_log = logging.getLogger("gradpool.transport")

_SILENT_SECONDS = 10.0  # then a warning is logged: a wrong address is likelier than a slow start
_ATTEMPT_SECONDS = 10.0  # an attempt whose packets vanished should not use up the whole deadline
_SEARCH_SECONDS = 1.5  # for each of several hosts to accept, since a firewall may silence some
_jitter = random.Random()  # our own, so that a retry never disturbs the user's seeded sequence

_Place = tuple[socket.AddressFamily, Any]  # one of the socket addresses that an `Address` has
_Opening = bytes | Callable[[socket.socket], bytes]  # the latter makes it, once that is connected


def check_transport(transport: object) -> str:
    if transport not in ("auto", "shm", "tcp"):
        raise ValueError(f"transport must be 'auto', 'shm' or 'tcp', not {quoted(transport)}")
    return str(transport)


def dial(
    address: Address,
    service: str,
    credentials: Credentials,
    transport: str,
    deadline: Deadline,
    opening: _Opening = b"",
    lanes: bool = False,
) -> Connection:
    """An authenticated connection, which `is_local` if shared memory is wanted and possible.

    Raises ServerUnavailableError at the deadline. A refusal is raised at once.

    Args:
        opening: A short first message that holds no secret, and can go with the proof to save a
            round trip. It is never sent twice: once it has gone, a failure raises Broken.
        lanes: Whether a long link may take several sockets, which leaves `socket` of no use.
    """
    caller = _Caller(service, credentials, transport, deadline, opening, lanes)
    return caller.reach([address], f"a {service}")[1]


def dial_any(
    addresses: Sequence[Address],
    service: str,
    credentials: Credentials,
    transport: str,
    deadline: Deadline,
    whom: str = "",
) -> tuple[Address, Connection]:
    """As `dial`, for a listener that is at one of several addresses. Also returns which.

    `whom` names the listener in the log, more closely than `service` does.
    """
    caller = _Caller(service, credentials, transport, deadline)
    return caller.reach(addresses, whom or f"a {service}")


class _Caller(NamedTuple):
    service: str
    credentials: Credentials
    transport: str
    deadline: Deadline
    opening: _Opening = b""
    lanes: bool = False

    def reach(self, addresses: Sequence[Address], whom: str) -> tuple[Address, Connection]:
        context, deadline = self.credentials.context, self.deadline
        if context and context.protocol == ssl.PROTOCOL_TLS_SERVER:
            raise ValueError("tls is a server's context; connect with ssl.create_default_context()")
        where = str(addresses[0]) + (" or the job's other hosts" if len(addresses) > 1 else "")
        accept_seconds = _SEARCH_SECONDS if len(addresses) > 1 else _ATTEMPT_SECONDS
        began, pause, reason, warned = time.monotonic(), 0.005, "no answer", False
        long_wait = LongWait()
        try:
            while True:
                for address in addresses:
                    try:
                        return address, self._try(address, accept_seconds)
                    except (Broken, Expired) as error:
                        if address == addresses[0]:
                            reason = str(error) or "no answer"
                    deadline.slice()
                waited = time.monotonic() - began
                if long_wait.is_due(waited) or (not warned and waited > _SILENT_SECONDS):
                    _log.warning("still trying to reach %s at %s: %s", whom, where, reason)
                    warned = True
                time.sleep(min(pause * _jitter.uniform(0.5, 1), deadline.slice()))
                deadline.slice()
                pause = min(2 * pause, 1.0)
        except Unanswered as error:
            raise Broken(str(error)) from None
        except Expired:
            raise ServerUnavailableError(
                f"no gradpool {self.service} at {where} within {time.monotonic() - began:.1f} s: "
                f"{reason}"
            ) from None

    def _try(self, address: Address, accept_seconds: float) -> Connection:
        """Tries each IP address that the host has once."""
        try:
            *others, last = address.resolve()
        except OSError as error:
            raise Broken(str(error)) from error
        for place in others:
            with contextlib.suppress(Broken, Expired):
                return self._open(address, place, accept_seconds)
        return self._open(address, last, accept_seconds)

    def _open(self, address: Address, place: _Place, accept_seconds: float) -> Connection:
        """Connects and shakes hands."""
        service, credentials = self.service, self.credentials
        limit = self.deadline.within(_ATTEMPT_SECONDS)
        connection = _connect(*place, str(address), limit.within(accept_seconds))
        far = self.transport != "shm" and peer_is_far(connection.socket)
        stays = far or self.transport == "tcp"  # or else the opening may be for the Unix socket
        with contextlib.suppress(NoTls), _closed_on_error(connection):
            opening = self.opening(connection.socket) if callable(self.opening) else self.opening
            purpose = Purpose(opening if stays else b"", self.lanes and far)
            admitted = introduce(connection, service, credentials, address.host, limit, purpose)
            if not stays:
                return self._prefer_local(connection, admitted.local, opening)
            if purpose.wants_lanes and admitted.ticket is not None:
                join = functools.partial(self._join, address, place, admitted.ticket)
                try:
                    connection.lanes = Lanes(connection.socket, join)
                except OSError as error:
                    raise Unanswered(str(error)) from error
            return connection
        with contextlib.closing(_connect(*place, str(address), limit)) as connection:
            ask_why_no_tls(connection, service, credentials, limit)

    def _join(
        self, address: Address, place: _Place, ticket: bytes, life: Deadline
    ) -> socket.socket:
        """Opens a lane, with the same credentials as its stream's first. Raises OSError."""
        limit, purpose = life.within(_ATTEMPT_SECONDS), Purpose(joins=ticket)
        try:
            with _closed_on_error(lane := _connect(*place, str(address), limit)):
                introduce(lane, self.service, self.credentials, address.host, limit, purpose)
        except (Broken, Cancelled, Expired, GradpoolError, NoTls) as error:
            raise ConnectionError(str(error) or "no answer") from None
        return lane.socket

    def _prefer_local(
        self, remote: Connection, offer: LocalOffer | None, opening: bytes
    ) -> Connection:
        """Trades a TCP connection for one to the listener's Unix socket, if that can be reached."""
        limit = self.deadline.within(_ATTEMPT_SECONDS)
        if offer is not None and (local := _connect_local(offer, remote.peer, limit)) is not None:
            with _closed_on_error(local):
                credentials = offer.credentials(self.credentials)
                introduce(local, self.service, credentials, "", limit, Purpose(opening))
            remote.close()
            return local
        # A derived token is offered no shared memory, and that is no reason to refuse it.
        if self.transport == "shm" and (offer is not None or self.credentials.claims is None):
            if remote.readable():  # the listener has just closed, and its Unix socket with it
                raise Broken("the connection was closed")
            raise ValueError(
                f"transport='shm' needs Linux and {remote.peer} on this host, with Unix sockets "
                "allowed on both sides; use 'auto' or 'tcp'"
            )
        if opening:
            remote.send(opening, limit)
        return remote


def _connect_local(offer: LocalOffer, peer: str, deadline: Deadline) -> Connection | None:
    """None if the socket is on another host, or if a sandbox denies it to this process."""
    try:
        return _connect(socket.AF_UNIX, b"\0" + offer.name, peer, deadline)
    except Broken as error:
        if isinstance(error.__cause__, OSError) and is_shortage(error.__cause__):
            raise
        return None


def _connect(
    family: socket.AddressFamily, target: Any, peer: str, deadline: Deadline
) -> Connection:
    """A connection that has not shaken hands yet. Raises Broken, caused by an OSError."""
    try:
        connection = Connection(socket.socket(family, socket.SOCK_STREAM), peer)
        with _closed_on_error(connection):
            code = connection.socket.connect_ex(target)
            if code == errno.EINPROGRESS:
                connection.wait(select.POLLOUT, deadline)
                code = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            # On loopback, TCP can connect a socket to itself while nothing listens on the port.
            if not code and not connection.is_local and connection.socket.getsockname() == target:
                code = errno.ECONNREFUSED
            if code:
                raise OSError(code, os.strerror(code))
    except OSError as error:
        raise Broken(error.strerror or str(error)) from error
    return connection


@contextlib.contextmanager
def _closed_on_error(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise
