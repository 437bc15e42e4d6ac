"""A rank's connection to the server that decides who belongs to its elastic job."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable

import msgspec

from ..._client.channels.failover import ServerAddresses
from ..._protocol import messages
from ..._protocol.elastic import JobView, RankReport
from ..._transport import (
    Address,
    Broken,
    Cancelled,
    Connection,
    Credentials,
    Deadline,
    Expired,
    dial,
)
from ...errors import GradpoolError, ProtocolError

_log = logging.getLogger("gradpool.elastic")

_IDLE_SECONDS = 0.2  # between reports while the rank trains
_URGENT_SECONDS = 0.005  # between the first reports of a rank that waits for a generation
_REDIAL_SECONDS = 0.1
_FAREWELL_SECONDS = 2.0

_decoder = msgspec.msgpack.Decoder(JobView)


class Reporter:
    """Sends reports from a thread, so that they flow while the rank computes. It reconnects.

    The reports have a socket of their own, so they never wait behind tensors on a slow link.

    Args:
        compose: Returns the next report, or None once there will be no more. It is given the IP
            address by which this rank reaches the server.
        receive: Is given each report with its answer. Both are called on the thread.

    Attributes:
        host: That of the server, or of the one among several that last served.
        problem: Why the server cannot be reached now, or None if it can.
    """

    def __init__(
        self,
        address: ServerAddresses,
        credentials: Credentials,
        patience: float,
        compose: Callable[[str], RankReport | None],
        receive: Callable[[RankReport, JobView], None],
    ) -> None:
        self.problem: Exception | None = None
        self.host = address.addresses[0].host
        self._address = address
        self._credentials = credentials
        self._patience = max(patience, 1.0)
        self._longest_pause = min(_IDLE_SECONDS, patience / 4)
        self._pause = _URGENT_SECONDS
        self._compose = compose
        self._receive = receive
        self._wake = threading.Event()
        self._lifetime = Deadline()
        self._thread = threading.Thread(target=self._run, name="gradpool-elastic", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        """Reports at once, and then often for a while."""
        self._pause = _URGENT_SECONDS
        self._wake.set()

    def close(self, *, farewell: bool) -> None:
        """Hangs up. With `farewell`, it first waits briefly for that last report to get through."""
        if farewell:
            self.hurry()
            self._thread.join(_FAREWELL_SECONDS)
        self._lifetime.cancelled = True
        self._wake.set()
        self._thread.join(_FAREWELL_SECONDS)

    def _run(self) -> None:
        with contextlib.suppress(Cancelled):
            while self._compose("") is not None:
                try:
                    connection, sent = self._dial()
                    with contextlib.closing(connection):
                        return self._report(connection, sent)
                except (Broken, Expired, GradpoolError, ValueError, OSError) as error:
                    if self.problem is None:
                        _log.info("no contact with the server at %s: %s", self._address, error)
                    self.problem = error
                self._lifetime.check_cancelled()
                self._wake.wait(_REDIAL_SECONDS)
                self._wake.clear()

    def _dial(self) -> tuple[Connection, RankReport | None]:
        """Also returns the report that has gone with the proof, if it had no generation's key."""
        sent = None

        def opening(sock: socket.socket) -> bytes:
            nonlocal sent
            report = self._compose(sock.getsockname()[0])
            sent = None if report is None or report.generation or report.probed else report
            return b"" if sent is None else msgspec.msgpack.encode(sent)

        def reach(address: Address, limit: Deadline) -> Connection:
            self.host = address.host
            return dial(address, messages.SERVICE, self._credentials, "tcp", limit, opening)

        limit = self._lifetime.within(self._patience)
        return self._address.connect(self._credentials, limit, reach), sent

    def _report(self, connection: Connection, sent: RankReport | None) -> None:
        """Returns once there is nothing more to report."""
        ip = connection.socket.getsockname()[0]
        while (report := sent or self._compose(ip)) is not None:
            # Patient, since hanging up would tell a slow server that this rank had died.
            deadline = self._lifetime.within(3 * self._patience)
            if sent is None:
                connection.send(msgspec.msgpack.encode(report), deadline)
            try:
                view = _decoder.decode(message := connection.receive(deadline))
            except msgspec.DecodeError:
                if isinstance(reply := messages.decode_reply(message), messages.Failure):
                    raise reply.error() from None
                raise ProtocolError(f"unexpected {type(reply).__name__}") from None
            self.problem = sent = None
            self._receive(report, view)
            if report.farewell is not None:
                return
            self._wake.wait(self._pause)
            self._wake.clear()
            self._pause = min(1.3 * self._pause, self._longest_pause)
            self._lifetime.check_cancelled()
