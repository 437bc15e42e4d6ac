"""The listening side: accepts, authenticates, and gives each connection a thread."""

import contextlib
import ipaddress
import logging
import secrets
import select
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable

from .._base import forks, limits
from ..errors import GradpoolError
from .address import Address
from .connection import Broken, Connection
from .deadline import Expired
from .handshake import Credentials, LocalOffer, admit

_log = logging.getLogger("gradpool.transport")


class Listener:
    """Listens on a TCP address and, on Linux, on an abstract Unix socket, which leaves no file.

    Binds at construction and accepts from `start` on. `handler` is called on the connection's own
    thread once the peer has authenticated, and owns the connection from then on.
    """

    def __init__(
        self,
        address: Address,
        service: str,
        credentials: Credentials,
        handler: Callable[[Connection], None],
        *,
        insecure: bool = False,
    ) -> None:
        if credentials.tls is not None and credentials.tls.protocol == ssl.PROTOCOL_TLS_CLIENT:
            raise ValueError(
                "tls is a client's context; listen with "
                "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and its load_cert_chain()"
            )
        self._service = service
        self._credentials = credentials
        self._handler = handler
        self._lock = threading.Lock()
        self._strangers: dict[Connection, None] = {}  # in their handshake, oldest first
        self._threads: set[threading.Thread] = set()
        self._closed = False
        self._offer: LocalOffer | None = None
        self._acceptor = threading.Thread(target=self._accept, name="gradpool-accept", daemon=True)

        with contextlib.ExitStack() as opened:
            tcp = opened.enter_context(_bind(address, bool(credentials.token) or insecure))
            self.address = Address(address.host, tcp.getsockname()[1])
            self._sockets = [tcp]
            if sys.platform == "linux":
                name = f"gradpool-{secrets.token_hex(16)}".encode()
                self._offer = LocalOffer(name, secrets.token_bytes(32))
                self._sockets.append(opened.enter_context(socket.socket(socket.AF_UNIX)))
                self._sockets[-1].bind(b"\0" + name)
            for sock in self._sockets:
                sock.listen(limits.CONNECTIONS)
                sock.setblocking(False)
            self._wake, self._woken = socket.socketpair()
            opened.pop_all()
        for sock in (*self._sockets, self._wake, self._woken):
            forks.close_in_children(sock)

    def start(self) -> None:
        self._acceptor.start()

    def close(self) -> None:
        """Stops accepting and ends the handshakes in progress. Handlers run on."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for connection in self._strangers:
                connection.interrupt()
        self._wake.send(b"\0")
        if self._acceptor.is_alive():
            self._acceptor.join()
        for sock in (*self._sockets, self._wake, self._woken):
            sock.close()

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
            if len(self._strangers) >= limits.UNAUTHENTICATED:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.interrupt()
            try:
                thread.start()
            except BaseException:
                connection.close()
                raise
            self._strangers[connection] = None
            self._threads.add(thread)

    def _serve(self, connection: Connection) -> None:
        try:
            if self._authenticate(connection):
                self._handler(connection)
        finally:
            with self._lock:
                self._threads.discard(threading.current_thread())

    def _authenticate(self, connection: Connection) -> bool:
        admitted = False
        try:
            if connection.is_local and self._offer is not None:
                admit(connection, self._service, self._offer.credentials(self._credentials), None)
            else:
                admit(connection, self._service, self._credentials, self._offer)
            admitted = True
        except GradpoolError as error:
            _log.warning("refused %s: %s", connection.peer, error)
        except (Broken, Expired) as error:
            level = logging.WARNING if isinstance(error.__cause__, ssl.SSLError) else logging.DEBUG
            _log.log(level, "no handshake from %s: %s", connection.peer, str(error) or "too slow")
        finally:
            with self._lock:
                self._strangers.pop(connection, None)
            if not admitted:
                connection.close()
        return admitted


def _bind(address: Address, may_be_public: bool) -> socket.socket:
    try:
        family, target = address.resolve()[0]
        if not may_be_public and not ipaddress.ip_address(target[0]).is_loopback:
            raise ValueError(
                f"{address} is beyond loopback, where anyone could read and change the model; "
                "set a token ($GRADPOOL_TOKEN or token=), or pass insecure=True"
            )
        with contextlib.ExitStack() as opened:
            sock = opened.enter_context(socket.socket(family, socket.SOCK_STREAM))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for restarts
            sock.bind(target)
            sock.listen()
            opened.pop_all()
        return sock
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None
