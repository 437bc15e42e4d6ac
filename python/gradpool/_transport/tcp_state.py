"""What Linux knows about the sending side of a TCP connection, and how it paces it."""

import contextlib
import ipaddress
import socket
import struct
from typing import NamedTuple

# tcpi_state, tcpi_probes, tcpi_unacked, tcpi_notsent_bytes and tcpi_snd_wnd of struct tcp_info.
_TCP_INFO = struct.Struct("B2xB20xI116xI80xI")
_ESTABLISHED = 1


class TcpState(NamedTuple):
    established: bool
    unanswered_probes: int
    in_flight: int  # segments that the peer's kernel has yet to acknowledge
    unsent: int  # bytes that wait for room in the peer's window
    window: int  # that room; before Linux 5.4, which does not say, never 0

    @classmethod
    def of(cls, sock: socket.socket) -> "TcpState":
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, *counts = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\1"))
        return cls(state == _ESTABLISHED, *counts)

    @property
    def outstanding(self) -> bool:
        return bool(self.in_flight or self.unsent)

    @property
    def peer_is_not_reading(self) -> bool:
        """Whether the peer's kernel answers, but its process has let the window fill up."""
        # A peer that is short of memory can close its window on data that is already in flight.
        blocked = not self.window if self.in_flight else bool(self.unsent)
        return blocked and self.unanswered_probes < 2


def ask_for_bbr(sock: socket.socket) -> None:
    """Asks for BBR on a connected socket that leaves loopback. Many machines deny it.

    Cubic takes every lost packet for congestion, and so uses a twentieth of a long, lossy link.
    """
    with contextlib.suppress(AttributeError, OSError):
        if not ipaddress.ip_address(sock.getpeername()[0].removeprefix("::ffff:")).is_loopback:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
