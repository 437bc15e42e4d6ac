"""The listening side: accepts, authenticates, and gives each connection a thread."""

import contextlib
import dataclasses
import io
import ipaddress
import logging
import os
import secrets
import select
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .._base import forks, limits
from ..errors import GradpoolError
from . import throwaway
from .address import Address
from .connection import Broken, Connection, is_shortage
from .credentials import Credentials
from .deadline import Expired
from .handshake import LocalOffer, admit
from .lanes import Tickets
from .tokens import Claims

_log = logging.getLogger("gradpool.transport")


class Listener:
    """Listens on a TCP address and, on Linux, on an abstract Unix socket, which leaves no file.

    Where Unix sockets are denied it does without, and its peers stay on TCP.

    Binds at construction and accepts from `start` on. `handler` is called on the connection's own
    thread once the peer has authenticated as `connection.principal`, and owns the connection from
    then on. Derived tokens are admitted only if there is a `check_claims`, and it does not raise.

    Attributes:
        address: The one that was given, with the port that was chosen.
        loopback_only: Whether no other machine can connect.
    """

    def __init__(
        self,
        address: Address,
        service: str,
        credentials: Credentials,
        handler: Callable[[Connection], None],
        *,
        insecure: bool = False,
        check_claims: Callable[[Claims], None] | None = None,
    ) -> None:
        if credentials.context and credentials.context.protocol == ssl.PROTOCOL_TLS_CLIENT:
            raise ValueError(
                "tls is a client's context; listen with "
                "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and its load_cert_chain()"
            )
        self._service = service
        insecure = insecure or credentials.insecure
        self._credentials = dataclasses.replace(credentials, insecure=insecure)
        self._identity = throwaway.generate() if credentials.token_encrypts else None
        self._handler = handler
        self._check_claims = check_claims
        self._tickets = Tickets() if sys.platform == "linux" else None
        self._lock = threading.Lock()
        self._unauthenticated: dict[Connection, None] = {}  # in their handshake, oldest first
        self._threads: set[threading.Thread] = set()
        self._closed = False
        self._offer: LocalOffer | None = None
        self._acceptor = threading.Thread(target=self._accept, name="gradpool-accept", daemon=True)

        with contextlib.ExitStack() as opened:
            tcp = opened.enter_context(_bind(address, bool(credentials.token) or insecure))
            self.address = Address(address.host, tcp.getsockname()[1])
            self.loopback_only = ipaddress.ip_address(tcp.getsockname()[0]).is_loopback
            self._sockets = [tcp]
            offer = LocalOffer(
                f"gradpool-{secrets.token_hex(16)}".encode(), secrets.token_bytes(32)
            )
            if (local := _bind_local(offer.name)) is not None:
                self._sockets.append(opened.enter_context(local))
                self._offer = offer
            # Writing to this pipe wakes the acceptor. A socketpair would be a Unix socket too.
            woken, wake = os.pipe()
            self._woken, self._wake = io.FileIO(woken, "r"), io.FileIO(wake, "w")
            opened.pop_all()
        for sock in self._sockets:
            sock.setblocking(False)
            forks.close_in_children(sock)

    def start(self) -> None:
        self._acceptor.start()

    def close(self) -> None:
        """Stops accepting and ends the handshakes in progress. Handlers run on."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for connection in self._unauthenticated:
                connection.interrupt()
        self._wake.write(b"\0")
        if self._acceptor.is_alive():
            self._acceptor.join()
        for sock in self._sockets:
            sock.close()
        self._wake.close()
        self._woken.close()

    def join(self, seconds: float) -> None:
        """Waits for the handlers to return."""
        end = time.monotonic() + seconds
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(max(end - time.monotonic(), 0))

    def _accept(self) -> None:
        listening = {sock.fileno(): sock for sock in self._sockets}
        poller = select.poll()
        for fd in (*listening, self._woken.fileno()):
            poller.register(fd, select.POLLIN)
        failing = False
        while True:
            for fd, _ in poller.poll():
                if self._closed:
                    return
                try:
                    self._take(listening[fd])
                    failing = False
                except (BlockingIOError, ConnectionError):
                    pass
                except (OSError, MemoryError, RuntimeError) as error:
                    # Out of descriptors, memory or threads. Callers wait in the backlog meanwhile.
                    if not failing:
                        _log.warning("cannot accept connections for now: %s", error)
                    failing = True
                    time.sleep(0.05)

    def _take(self, listening: socket.socket) -> None:
        """Accepts one connection and starts its thread, within the limits on both."""
        sock, origin = listening.accept()
        local = sock.family == socket.AF_UNIX
        connection = Connection(sock, "this host" if local else str(Address(*origin[:2])))
        thread = threading.Thread(
            target=self._serve, args=(connection,), name="gradpool-connection", daemon=True
        )
        with self._lock:
            if len(self._threads) >= limits.CONNECTIONS or self._closed:
                _log.warning("refused %s: too many connections, or closing", connection.peer)
                connection.close()
                return
            if len(self._unauthenticated) >= limits.UNAUTHENTICATED:
                oldest = next(iter(self._unauthenticated))
                del self._unauthenticated[oldest]
                oldest.interrupt()
            try:
                thread.start()
            except BaseException:
                connection.close()
                raise
            self._unauthenticated[connection] = None
            self._threads.add(thread)

    def _serve(self, connection: Connection) -> None:
        try:
            if self._authenticate(connection):
                self._handler(connection)
        finally:
            with self._lock:
                self._threads.discard(threading.current_thread())

    def _authenticate(self, connection: Connection) -> bool:
        """Runs the handshake. If it fails, logs why and closes the connection.

        Returns whether the connection is for the handler, which a lane is not.
        """
        admitted, principal, tickets = False, None, None if connection.is_local else self._tickets
        try:
            credentials, offer, identity = self._credentials, self._offer, self._identity
            if connection.is_local and offer is not None:
                credentials, offer, identity = offer.credentials(credentials), None, None
            principal = admit(
                connection, self._service, credentials, offer, identity, self._check_claims, tickets
            )
            connection.principal = principal or connection.principal
            admitted = True
        except GradpoolError as error:
            _log.warning("refused %s: %s", connection.peer, error)
        except (Broken, Expired) as error:
            # A client that finds the server at another of its addresses hangs up in mid-handshake.
            failed = isinstance(error.__cause__, ssl.SSLError) and "EOF" not in str(error.__cause__)
            level = logging.WARNING if failed else logging.DEBUG
            _log.log(level, "no handshake from %s: %s", connection.peer, str(error) or "too slow")
        finally:
            with self._lock:
                self._unauthenticated.pop(connection, None)
            if not admitted:
                connection.close()
        return principal is not None


def _bind(address: Address, may_be_public: bool) -> socket.socket:
    """A listening TCP socket. Only if it `may_be_public` can other machines reach it."""
    try:
        family, target = address.resolve()[0]
        if not ipaddress.ip_address(target[0]).is_loopback:
            if not may_be_public:
                raise ValueError(
                    f"{address} is beyond loopback, where anyone could read and change the model; "
                    "set a token ($GRADPOOL_TOKEN or token=), or pass insecure=True"
                )
        elif may_be_public and address.names_a_machine:
            # Debian and Ubuntu map a machine's own name to 127.0.1.1. The others know it by an
            # address that it cannot look up, so it listens on every interface.
            target = ("", address.port)
        return _listening(family, target)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None


def _bind_local(name: bytes) -> socket.socket | None:
    """A listening abstract Unix socket, or None where this process may not have one."""
    if sys.platform != "linux":
        return None
    try:
        return _listening(socket.AF_UNIX, b"\0" + name)
    except OSError as error:
        if is_shortage(error):
            raise
        _log.info("no Unix socket, so peers on this host will use TCP: %s", error)
        return None


def _listening(family: socket.AddressFamily, target: Any) -> socket.socket:
    with contextlib.ExitStack() as opened:
        sock = opened.enter_context(socket.socket(family, socket.SOCK_STREAM))
        if family != socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for restarts
        sock.bind(target)
        sock.listen(limits.CONNECTIONS)
        opened.pop_all()
    return sock
