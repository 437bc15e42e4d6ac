"""Sends and receives frames on one socket: TCP, with or without TLS, or Unix.

A frame is a short message followed by an optional payload of tensor bytes; see frames.pyx. Between
distant hosts the frames pass through lanes.py, which may add more sockets.
"""

import array
import contextlib
import errno
import math
import os
import select
import socket
import ssl
from collections.abc import Callable, Sequence
from time import monotonic

from .. import _native
from .._base import forks, limits
from ..errors import ProtocolError
from . import frames, segments
from .credentials import Principal
from .deadline import Deadline
from .lanes import Lanes
from .tcp_state import WOULD_BLOCK, TcpState, ask_for_bbr

_QUICK_SECONDS = 1e-3  # while the peer answers this fast, a wait spins before it sleeps
_LOCAL_BUFFER_BYTES = 2 << 20
_IOV_MAX = 1024  # the buffers that one sendmsg() takes
_TLS_RECORD_BYTES = 16 << 10
_TLS_BATCH_BYTES = 256 << 10  # the most that is handed to TLS, or taken from it, at a time
_MOST_FDS = 128  # received descriptors that may wait for `take_fds`
_LOOK_SECONDS = 5.0  # how often a long wait asks the kernel why sent data has not arrived
_QUICK_DELIVERY_SECONDS = 0.05


class Broken(Exception):
    """The connection closed, failed or stalled."""


class Stalled(Broken):
    """A frame in progress has stood still for too long. The peer may only be suspended."""


class Connection:
    """One end of a stream of frames. It owns its socket.

    One thread uses it at a time, though any thread may call `interrupt`.

    Each method takes the deadline of its call. With None it waits for a frame to begin for as long
    as the connection lives, and breaks once a frame in progress stalls. After any exception the
    stream may be in mid-frame, and the only thing left to do is close it.
    """

    def __init__(self, sock: socket.socket, peer: str) -> None:
        sock.setblocking(False)
        self.peer = peer
        self.principal = Principal()  # a listener sets it once the client has authenticated
        self.is_local = sock.family == socket.AF_UNIX  # only then can it carry descriptors
        self.closed = False
        self.socket = forks.close_in_children(sock)
        self.lanes: Lanes | None = None  # the handshake sets it, and all then passes through them
        self._encrypted = False
        self._decoder = frames.Decoder(limits.HANDSHAKE_BYTES, 0)
        self._takes_fds = False
        self._fds: list[int] = []
        self._unacknowledged_ms = 0  # see `break_when_unacknowledged`; 0 if it is not in use
        self._tolerating = False  # whether that limit is lifted for now
        self._quick = False
        self._spinner = _native.Spinner()
        if not self.is_local:
            _tune(sock)

    def trust(self) -> None:
        """Lifts the limits that hold until the peer has authenticated, and readies for tensors."""
        self._decoder.message_limit = limits.MESSAGE_BYTES
        self._decoder.payload_limit = 8 * limits.MODEL_BYTES  # a model with its optimizer state
        self._takes_fds = self.is_local
        if not self.is_local:
            return ask_for_bbr(self.socket)
        with contextlib.suppress(OSError):  # so that a step's rows go in one write, with no sleep
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_BUFFER_BYTES)

    def break_when_unacknowledged(self, seconds: int) -> None:
        """Makes the kernel end the connection once sent data goes unacknowledged for that long.

        Keepalive probes only an idle connection, so it misses a link that dies in mid-transfer.
        """
        if not self.is_local and hasattr(socket, "TCP_USER_TIMEOUT"):
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)
                self._unacknowledged_ms = seconds * 1000

    def tolerate_full_window(self) -> bool:
        """Lifts that limit while the peer's kernel is answering, and restores it otherwise.

        The kernel would apply it to a peer that merely does not read, because it is suspended or
        has no memory to spare. Waits call this every few seconds. Returns whether any sent data is
        still outstanding.
        """
        if not self._unacknowledged_ms:
            return False
        try:
            state = TcpState.of(self.socket)
            if state.peer_is_not_reading != self._tolerating:
                self._tolerating = state.peer_is_not_reading
                limit = 0 if self._tolerating else self._unacknowledged_ms
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
            return state.outstanding if self.lanes is None else self.lanes.outstanding
        except OSError:
            return False  # the wait will find out what is wrong

    def await_delivery(self, began: float) -> None:
        """After a slow send, waits until the kernel's buffer has reached the peer too.

        Raises Broken if it never will. It gives up waiting on a peer that does not read.
        """
        pause, now = _QUICK_DELIVERY_SECONDS / 2, monotonic()
        if not self._unacknowledged_ms or now - began < _QUICK_DELIVERY_SECONDS:
            return
        while self.tolerate_full_window() and monotonic() < now + limits.STALL_SECONDS:
            if self._poll(select.POLLIN, pause):
                break
            pause = min(1.5 * pause, 1.0)
        if not TcpState.of(self.socket).established or (self.lanes and self.lanes.failure):
            raise Broken("the connection was closed")

    def outlast_stall(self) -> None:
        """Tells the peer that the connection has ended, and returns once it stirs or is dead."""
        with contextlib.suppress(OSError, Broken):
            socket.socket.shutdown(self.socket, socket.SHUT_WR)
            self.wait(select.POLLIN, None, patient=True)

    def start_tls(self, context: ssl.SSLContext, hostname: str | None, deadline: Deadline) -> bytes:
        """Shakes hands as the client of `hostname`, or as the server if that is None.

        Returns the peer's certificate in DER, which is empty if it showed none.
        """
        try:
            secured = context.wrap_socket(
                self.socket,
                server_side=hostname is None,
                server_hostname=hostname,
                do_handshake_on_connect=False,
            )
        except OSError as error:
            raise Broken(str(error)) from error
        self.socket = forks.close_in_children(secured)
        self._encrypted = True
        while True:
            try:
                secured.do_handshake()
                return secured.getpeercert(binary_form=True) or b""
            except OSError as error:
                self._recover(error, select.POLLIN, deadline)

    def stop_tls(self) -> None:
        """Goes on in plain text. Both ends call it after the same frame."""
        self.socket = forks.close_in_children(socket.socket(fileno=self.socket.detach()))
        self.socket.setblocking(False)
        self._encrypted = False

    def send(
        self,
        message: bytes,
        deadline: Deadline | None,
        payload: Sequence[memoryview] = (),
        fds: Sequence[int] = (),
        passage: segments.Passage | None = None,
        read: Callable[[], None] | None = None,
    ) -> None:
        """Sends a frame. `payload` is flat byte buffers, which are sent without a copy.

        `read` is called to take a frame that arrives while the socket has no room.

        Raises ValueError, having sent nothing, for a message that the peer would refuse as too
        long. The peer could only hang up, which looks like a cut link and invites a resend.
        """
        if len(message) > limits.MESSAGE_BYTES:
            raise too_long(message)
        frame = frames.whole(message, payload) if passage is None else None
        sent = 0
        if frame is not None and not fds and not self._encrypted and self.lanes is None:
            sent = _native.send_now(self.socket.fileno(), frame)  # which keeps the GIL
            if sent == len(frame):
                return
        if passage is not None:
            payload = segments.after(payload, passage.done)
        size = sum(map(len, payload))
        buffers: list[bytes | memoryview] = (
            [frame[sent:]] if frame else [frames.encode(message, size), *payload]
        )
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        first, left = 0, sum(map(len, buffers))
        while True:
            try:
                if self.lanes is not None:
                    sent = self.lanes.send(memoryview(buffers[first])[:_TLS_BATCH_BYTES], left)
                elif self._encrypted:
                    sent = self.socket.send(memoryview(buffers[first])[:_TLS_BATCH_BYTES])
                else:
                    sent = self.socket.sendmsg(buffers[first : first + _IOV_MAX], rights)
            except OSError as error:
                if read is None or not isinstance(error, WOULD_BLOCK):
                    self._recover(error, select.POLLOUT, deadline)
                    continue
                if not self.buffered:
                    self.wait(select.POLLOUT | select.POLLIN, deadline)
                if self.buffered or self.readable():
                    read()
                continue
            left -= sent
            if passage is not None and left < size:
                passage.done = passage.size - left
            if not left:
                return
            rights = []
            while sent >= len(buffers[first]):
                sent -= len(buffers[first])
                first += 1
            buffers[first] = memoryview(buffers[first])[sent:]

    def receive(self, deadline: Deadline | None) -> bytes:
        """The next frame's message. Receive or skip its payload before calling this again."""
        decoder = self._decoder
        while (message := decoder.next_message()) is None:
            decoder.filled(self._read(decoder.space(), deadline, decoder.idle))
        return message

    def receive_exactly(self, deadline: Deadline) -> bytes:
        """As `receive`, but slowly, without reading ahead of the message."""
        while (message := self._decoder.next_message()) is None:
            self._decoder.filled(self._read(self._decoder.space()[:1], deadline))
        return message

    def put_back(self, message: bytes) -> None:
        """Makes a message that came within the handshake the next one to be received."""
        if not self._decoder.idle:
            raise ProtocolError("the peer went on before the handshake had ended")
        frame = frames.encode(message, 0)
        self._decoder.space()[: len(frame)] = frame
        self._decoder.filled(len(frame))

    @property
    def payload_left(self) -> int:
        return self._decoder.payload_left

    def receive_into(
        self,
        buffers: Sequence[memoryview],
        deadline: Deadline | None,
        passage: segments.Passage | None = None,
        write: Callable[[], None] | None = None,
    ) -> None:
        """Fills flat byte buffers with the next part of the payload.

        `write` is called after each read, and may send frames.
        """
        for buffer in buffers if passage is None else segments.after(buffers, passage.done):
            done = self._decoder.take_payload(buffer)
            if done and passage is not None:
                passage.advance(done)
            while done < len(buffer):
                count = self._read(memoryview(buffer)[done:], deadline)
                done += count
                if passage is not None:
                    passage.advance(count)
                if write is not None:
                    write()

    def skip_payload(self, deadline: Deadline | None) -> None:
        scratch = memoryview(bytearray(min(self.payload_left, 1 << 20)))
        while self.payload_left:
            self.receive_into([scratch[: self.payload_left]], deadline)

    def take_fds(self, count: int) -> list[int]:
        """Descriptors that came with the last frame. The caller closes them."""
        if len(self._fds) < count:
            self._close_fds()
            raise OSError(errno.EMFILE, "no descriptor was free to receive shared memory")
        taken, self._fds = self._fds[:count], self._fds[count:]
        return taken

    @property
    def buffered(self) -> bool:
        """Whether part of a frame has been read ahead, which polling the socket does not show."""
        source = self.lanes or self.socket
        holds_more = isinstance(source, Lanes | ssl.SSLSocket) and source.pending() > 0
        return holds_more or not self._decoder.idle

    def readable(self) -> bool:
        """Whether the peer has sent something or hung up."""
        if self.lanes is not None:
            return self.lanes.poll(select.POLLIN, 0)
        return self.socket.fileno() < 0 or _native.readable(self.socket.fileno())

    def writable(self) -> bool:
        """Whether the socket has room for more."""
        return self._poll(select.POLLOUT, 0)

    def wait(self, event: int, deadline: Deadline | None, patient: bool = False) -> None:
        """Waits for a `select.poll` event.

        Without a deadline it gives up after `limits.STALL_SECONDS`, unless it is `patient`.
        """
        most = math.inf if patient or deadline is not None else limits.STALL_SECONDS
        pause: float | None = min(most, _LOOK_SECONDS) if deadline is None else deadline.slice()
        waited, next_look = 0.0, _LOOK_SECONDS
        while not self._poll(event, pause):
            waited += pause or 0.0
            if waited >= most:
                raise Stalled(f"stalled for {most:g} s in the middle of a frame")
            if waited >= next_look:
                next_look = waited + _LOOK_SECONDS
                if not self.tolerate_full_window() and most == math.inf:
                    pause = None  # an idle connection is left to keepalive
            if deadline is not None:
                pause = deadline.slice()

    def interrupt(self) -> None:
        """Ends the connection, waking a thread that waits on it."""
        if self.lanes is not None:
            self.lanes.interrupt()
        with contextlib.suppress(OSError):
            # Not SSLSocket.shutdown, which would drop the TLS state under the other thread.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.closed = True
        self._close_fds()
        (self.lanes or self.socket).close()

    def _read(self, target: memoryview, deadline: Deadline | None, patient: bool = False) -> int:
        """A read is `patient` between frames. Within one, a peer on this host is about to write."""
        count: int | None
        while True:
            try:
                if self.lanes is not None:
                    count = self.lanes.recv_into(target)
                elif self._encrypted:
                    count = _read_records(self.socket, target)
                else:
                    spins = self._quick if patient else self.is_local
                    count = (self._spinner.receive if spins else _native.receive_now)(
                        self.socket.fileno(), target, self._fds if self._takes_fds else None
                    )
            except OSError as error:
                self._recover(error, select.POLLIN, deadline, patient)
                continue
            if count is None:
                began = monotonic()
                self.wait(select.POLLIN, deadline, patient)
                if patient:
                    self._quick = monotonic() - began < _QUICK_SECONDS
                continue
            if not count:
                raise Broken("the connection was closed")
            if self._fds and len(self._fds) > _MOST_FDS:
                raise ProtocolError("the peer sent descriptors that no message accounts for")
            return count

    def _recover(
        self, error: OSError, event: int, deadline: Deadline | None, patient: bool = False
    ) -> None:
        """Waits if the call that raised `error` would have blocked, and otherwise gives up."""
        if not isinstance(error, WOULD_BLOCK):
            raise Broken(str(error)) from error
        if isinstance(error, ssl.SSLError):  # TLS may have to write in order to read
            event = select.POLLIN if isinstance(error, ssl.SSLWantReadError) else select.POLLOUT
        self.wait(event, deadline, patient)

    def _poll(self, event: int, seconds: float | None) -> bool:
        fd = self.socket.fileno()
        if fd < 0:
            raise Broken("the connection was closed")
        if self.lanes is not None:
            return self.lanes.poll(event, seconds)
        poller = select.poll()
        poller.register(fd, event)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

    def _close_fds(self) -> None:
        while self._fds:
            os.close(self._fds.pop())


def _read_records(sock: socket.socket, target: memoryview) -> int:
    """Decrypts the TLS records that have come, of which one call of `ssl` takes only one.

    Only the first record's error is raised. A later one's comes again with the next call.
    """
    done = sock.recv_into(target)
    if done and len(target) > _TLS_RECORD_BYTES:
        most = min(len(target), _TLS_BATCH_BYTES)
        with contextlib.suppress(OSError):
            while done < most and (count := sock.recv_into(target[done:])):
                done += count
    return done


def is_shortage(error: OSError) -> bool:
    """Whether a socket call failed for want of something that may soon be there again."""
    return error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def too_long(message: bytes) -> ValueError:
    """The error for a message that is past `limits.MESSAGE_BYTES`."""
    return ValueError(
        f"a message of {len(message):,} bytes is past the limit of {limits.MESSAGE_BYTES:,} "
        f"({limits.MESSAGE_BYTES >> 20} MiB), so it was not sent; a message lists tensors' names "
        "and shapes, so use fewer tensors or shorter names"
    )


def _tune(sock: socket.socket) -> None:
    """Turns off Nagle's delay, and turns on keepalive so that a dead peer is noticed in 15 s.

    The peer's kernel answers the probes, so a peer whose Python is merely busy stays connected.
    """
    options = [
        (socket.IPPROTO_TCP, "TCP_NODELAY", 1),
        (socket.SOL_SOCKET, "SO_KEEPALIVE", 1),
        (socket.IPPROTO_TCP, "TCP_KEEPIDLE", 5),
        (socket.IPPROTO_TCP, "TCP_KEEPINTVL", 2),
        (socket.IPPROTO_TCP, "TCP_KEEPCNT", 5),
    ]
    for level, name, value in options:
        with contextlib.suppress(AttributeError, OSError):
            sock.setsockopt(level, getattr(socket, name), value)
