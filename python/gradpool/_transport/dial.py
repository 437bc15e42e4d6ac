"""The connecting side: retries until a listener answers, then prefers its Unix socket."""

import contextlib
import errno
import logging
import os
import random
import select
import socket
import ssl
import time
from collections.abc import Iterator, Sequence
from typing import Any

from .._base.long_wait import LongWait
from .._base.wording import quoted
from ..errors import ServerUnavailableError
from .address import Address
from .connection import Broken, Connection, is_shortage
from .credentials import Credentials
from .deadline import Deadline, Expired
from .handshake import LocalOffer, NoTls, ask_why_no_tls, introduce

_log = logging.getLogger("gradpool.transport")

_SILENT_SECONDS = 10.0  # then a warning is logged: a wrong address is likelier than a slow start
_ATTEMPT_SECONDS = 10.0  # an attempt whose packets vanished should not use up the whole deadline
_SEARCH_SECONDS = 1.5  # for each of several hosts to accept, since a firewall may silence some
_jitter = random.Random()  # our own, so that a retry never disturbs the user's seeded sequence


def check_transport(transport: object) -> str:
    if transport not in ("auto", "shm", "tcp"):
        raise ValueError(f"transport must be 'auto', 'shm' or 'tcp', not {quoted(transport)}")
    return str(transport)


def dial(
    address: Address, service: str, credentials: Credentials, transport: str, deadline: Deadline
) -> Connection:
    """An authenticated connection, which `is_local` if shared memory is wanted and possible.

    Raises ServerUnavailableError at the deadline. A refusal is raised at once.
    """
    return dial_any([address], service, credentials, transport, deadline)[1]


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
    if credentials.context and credentials.context.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError("tls is a server's context; connect with ssl.create_default_context()")
    where = str(addresses[0]) + (" or the job's other hosts" if len(addresses) > 1 else "")
    accept_seconds = _SEARCH_SECONDS if len(addresses) > 1 else _ATTEMPT_SECONDS
    began, pause, reason, warned = time.monotonic(), 0.005, "no answer", False
    long_wait, whom = LongWait(), whom or f"a {service}"
    try:
        while True:
            for address in addresses:
                try:
                    remote, offer = _open_tcp(
                        address, service, credentials, deadline, accept_seconds
                    )
                    if transport != "tcp":
                        remote = _prefer_local(
                            remote, offer, service, credentials, transport, deadline
                        )
                    return address, remote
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
    except Expired:
        raise ServerUnavailableError(
            f"no gradpool {service} at {where} within {time.monotonic() - began:.1f} s: {reason}"
        ) from None


def _open_tcp(
    address: Address,
    service: str,
    credentials: Credentials,
    deadline: Deadline,
    accept_seconds: float,
) -> tuple[Connection, LocalOffer | None]:
    """Connects and shakes hands, trying each IP address that the host has once."""

    def open_at(family: socket.AddressFamily, target: Any) -> tuple[Connection, LocalOffer | None]:
        limit = deadline.within(_ATTEMPT_SECONDS)
        connection = _connect(family, target, str(address), limit.within(accept_seconds))
        with contextlib.suppress(NoTls), _closed_on_error(connection):
            return connection, introduce(connection, service, credentials, address.host, limit)
        with contextlib.closing(_connect(family, target, str(address), limit)) as connection:
            ask_why_no_tls(connection, service, credentials, limit)

    try:
        *others, last = address.resolve()
    except OSError as error:
        raise Broken(str(error)) from error
    for family, target in others:
        with contextlib.suppress(Broken, Expired):
            return open_at(family, target)
    return open_at(*last)


def _prefer_local(
    remote: Connection,
    offer: LocalOffer | None,
    service: str,
    credentials: Credentials,
    transport: str,
    deadline: Deadline,
) -> Connection:
    """Trades a TCP connection for one to the listener's Unix socket, if that can be reached."""
    limit = deadline.within(_ATTEMPT_SECONDS)
    with _closed_on_error(remote):
        if offer is not None and (local := _connect_local(offer, remote.peer, limit)) is not None:
            with _closed_on_error(local):
                introduce(local, service, offer.credentials(credentials), "", limit)
            remote.close()
            return local
        if transport == "shm":
            if remote.readable():  # the listener has just closed, and its Unix socket with it
                raise Broken("the connection was closed")
            raise ValueError(
                f"transport='shm' needs Linux and {remote.peer} on this host, with Unix sockets "
                "allowed on both sides; use 'auto' or 'tcp'"
            )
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
