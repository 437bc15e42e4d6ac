"""What Linux knows about the sending side of a TCP connection, and how it paces it."""

import contextlib
import ipaddress
import socket
import ssl
import struct
import sys
from typing import NamedTuple

# What a call on a non-blocking socket raises in place of waiting.
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

# Of struct tcp_info: state, probes, snd_mss, unacked, rtt, snd_ssthresh, snd_cwnd, notsent_bytes,
# min_rtt and snd_wnd.
_TCP_INFO = struct.Struct("B2xB12xI4xI40xI4xII60xII76xI")
_FAR_SECONDS = 0.004  # a round trip in which one connection's 4 MiB come to under 10 Gbit/s
_ESTABLISHED = 1


class TcpState(NamedTuple):
    established: bool
    unanswered_probes: int
    segment: int  # the bytes in a full one
    in_flight: int  # segments that the peer's kernel has yet to acknowledge
    rtt: float  # in seconds, smoothed
    congestion_window: int  # in bytes
    slow_start: bool  # whether that window still doubles with each round trip
    least_rtt: float
    unsent: int  # bytes that wait for room in the peer's window
    window: int  # that room; before Linux 5.4, which does not say, never 0

    @classmethod
    def of(cls, sock: socket.socket) -> "TcpState":
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, probes, segment, in_flight, rtt_us, ssthresh, cwnd, unsent, least_us, window = (
            _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\1"))
        )
        return cls(
            established=state == _ESTABLISHED,
            unanswered_probes=probes,
            segment=segment,
            in_flight=in_flight,
            rtt=max(rtt_us, 1) / 1e6,
            congestion_window=cwnd * segment,
            slow_start=cwnd < ssthresh,
            least_rtt=least_us / 1e6,
            unsent=unsent,
            window=window,
        )

    @property
    def is_far(self) -> bool:
        return self.least_rtt >= _FAR_SECONDS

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
    """Asks for BBR on a connected socket whose peer is far. Many machines deny it.

    Cubic takes every lost packet for congestion, and so uses a twentieth of a long, lossy link. On
    a LAN it is the faster of the two, since BBR's pacing takes processor time.
    """
    with contextlib.suppress(AttributeError, OSError):
        if peer_is_far(sock):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")


def uses_bbr(sock: socket.socket) -> bool:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr")


def least_round_trip(sock: socket.socket) -> float:
    """In seconds, or 0 where the kernel does not tell. Only Linux does."""
    with contextlib.suppress(OSError):
        return TcpState.of(sock).least_rtt if sys.platform == "linux" else 0.0
    return 0.0


def peer_is_far(sock: socket.socket) -> bool:
    """Whether a connected socket's round trip is longer than a LAN's."""
    with contextlib.suppress(OSError):
        return _leaves_host(sock) and least_round_trip(sock) >= _FAR_SECONDS
    return False


def _leaves_host(sock: socket.socket) -> bool:
    peer = sock.getpeername()[0]
    is_loopback = ipaddress.ip_address(peer.removeprefix("::ffff:")).is_loopback
    return not is_loopback and peer != sock.getsockname()[0]
