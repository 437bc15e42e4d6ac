"""The connecting side: retries until a listener answers, then prefers its Unix socket."""

import errno
import logging
import os
import random
import select
import socket
import ssl
import time
from typing import Any

from .._base.wording import quoted
from ..errors import ServerUnavailableError
from .address import Address
from .connection import Broken, Connection
from .deadline import Deadline, Expired
from .handshake import Credentials, LocalOffer, introduce

_log = logging.getLogger("gradpool.transport")

_SILENT_SECONDS = 10.0  # after which a wrong address is likelier than a slow start
_ATTEMPT_SECONDS = 10.0  # an attempt whose packets vanished should not use up the whole deadline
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
    if credentials.tls is not None and credentials.tls.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError("tls is a server's context; connect with ssl.create_default_context()")
    began, pause, reason, warned = time.monotonic(), 0.005, "no answer", False
    try:
        while True:
            try:
                return _attempt(address, service, credentials, transport, deadline)
            except Broken as error:
                reason = str(error)
            except Expired:
                reason = "no answer"
            if not warned and time.monotonic() - began > _SILENT_SECONDS:
                _log.warning("still trying to reach a %s at %s: %s", service, address, reason)
                warned = True
            time.sleep(min(pause * _jitter.uniform(0.5, 1), deadline.slice()))
            deadline.slice()
            pause = min(2 * pause, 1.0)
    except Expired:
        raise ServerUnavailableError(
            f"no gradpool {service} at {address} within {time.monotonic() - began:.1f} s: {reason}"
        ) from None


def _attempt(
    address: Address, service: str, credentials: Credentials, transport: str, deadline: Deadline
) -> Connection:
    def opened(
        family: socket.AddressFamily, target: Any, proof: Credentials
    ) -> tuple[Connection, LocalOffer | None]:
        limit = deadline.within(_ATTEMPT_SECONDS)
        connection = _connect(family, target, str(address), limit)
        try:
            return connection, introduce(connection, service, proof, address.host, limit)
        except BaseException:
            connection.close()
            raise

    try:
        *others, last = address.resolve()
    except OSError as error:
        raise Broken(str(error)) from error
    for family, target in others:
        try:
            remote, offer = opened(family, target, credentials)
            break
        except (Broken, Expired):
            pass
    else:
        remote, offer = opened(*last, credentials)
    if transport == "tcp":
        return remote

    keep_remote = False
    try:
        try:
            if offer is not None:
                return opened(socket.AF_UNIX, b"\0" + offer.name, offer.credentials(credentials))[0]
        except Broken as error:
            if not isinstance(error.__cause__, ConnectionRefusedError | FileNotFoundError):
                raise
        if transport == "shm":
            if remote.readable():
                raise Broken("the connection was closed")
            raise ValueError(
                f"transport='shm' needs Linux and {address} on this host; use 'auto' or 'tcp'"
            )
        keep_remote = True
        return remote
    finally:
        if not keep_remote:
            remote.close()


def _connect(
    family: socket.AddressFamily, target: Any, peer: str, deadline: Deadline
) -> Connection:
    try:
        connection = Connection(socket.socket(family, socket.SOCK_STREAM), peer)
    except OSError as error:
        raise Broken(str(error)) from error
    try:
        code = connection.socket.connect_ex(target)
        if code == errno.EINPROGRESS:
            connection.wait(select.POLLOUT, deadline)
            code = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # On loopback, TCP can connect a socket to itself while nothing listens on the port.
        if not code and not connection.is_local and connection.socket.getsockname() == target:
            code = errno.ECONNREFUSED
        if code:
            raise Broken(os.strerror(code)) from OSError(code, os.strerror(code))
    except BaseException:
        connection.close()
        raise
    return connection
