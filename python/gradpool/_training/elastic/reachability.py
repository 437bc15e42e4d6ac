"""A rank's side of the check that a newcomer and its job can dial each other.

A generation that cannot form holds every member up until it times out. So the server first has
them probe each other's ports, while training goes on. See _server/net/vetting.py.
"""

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from ..._base import forks
from ..._base.job_thread import JobThread
from ..._protocol.elastic import RankAddress

_PROBE_SECONDS = 3.5  # in which TCP sends three requests, in case some are lost
_RETRY_SECONDS = 0.1  # the other rank listens only once the server has told it to


class OwnPort:
    """Reserves the port at which this rank's group will listen, and answers probes there.

    Attributes:
        number: The port, which the system has chosen if it was given as 0.
        lent: Whether the group may be listening there.
    """

    def __init__(self, number: int) -> None:
        self.lent = False
        self._listener: socket.socket | None = None
        # It never listens, so it keeps the port from others but not from this rank's listeners.
        self._reservation = forks.close_in_children(socket.socket())
        try:
            self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._reservation.bind(("", number))
        except OSError as error:
            self._reservation.close()
            raise OSError(error.errno, f"cannot use port {number}: {error.strerror}") from None
        self.number: int = self._reservation.getsockname()[1]

    def answer(self, probed: bool) -> None:
        """Listens only while it is `probed`. It reads nothing, and hangs up on all who come."""
        if self.lent or not probed:
            return self._stop_listening()
        with contextlib.suppress(OSError):
            if self._listener is None:
                both = socket.has_dualstack_ipv6()
                family = socket.AF_INET6 if both else socket.AF_INET
                sock = socket.create_server(("", self.number), family=family, dualstack_ipv6=both)
                sock.setblocking(False)
                self._listener = forks.close_in_children(sock)
            while True:
                self._listener.accept()[0].close()

    def lend(self) -> None:
        self.lent = True
        self._stop_listening()

    def close(self) -> None:
        self._stop_listening()
        self._reservation.close()

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None


class Probes:
    """Tries the ports that the server names, each on a thread."""

    def __init__(self) -> None:
        self._probes: dict[tuple[str, RankAddress], Future[str]] = {}

    def follow(
        self, wanted: Mapping[str, RankAddress], servers_host: str, finished: Callable[[], None]
    ) -> None:
        """Starts the probes that are new, and forgets those that are no longer wanted."""
        self._probes = {key: self._probes[key] for key in wanted.items() if key in self._probes}
        for id, address in wanted.items() - self._probes.keys():
            probe = functools.partial(_probe, address.host or servers_host, address.port)
            future = self._probes[id, address] = JobThread("gradpool-probe").submit(probe)
            future.add_done_callback(lambda _: finished())

    def results(self) -> dict[str, str]:
        """By the rank's id, why it could not be reached, or "" if it could."""
        return {id: future.result() for (id, _), future in self._probes.items() if future.done()}


def _probe(host: str, port: int) -> str:
    end, problem = time.monotonic() + _PROBE_SECONDS, ""
    while (left := end - time.monotonic()) > 0:
        try:
            socket.create_connection((host, port), left).close()
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or "no answer"
            time.sleep(_RETRY_SECONDS)
        else:
            return ""
    return problem[:256]
