"""One stream of bytes over several TCP connections, for links that a single one cannot fill.

Cubic slows down at every lost packet, and Linux's buffers hold a connection to 4 MiB a round trip.
Both limits are per connection. So between distant hosts, all that follows the handshake travels in
*ranges*: a header with an offset in the stream, then the bytes. A range takes whichever *lane* has
room, and the receiver puts them back in order. Frames, previews and resuming see one stream, and it
breaks when any of its lanes does.

The first lane is the connection itself. A sender wants more once it has been held back for two
round trips although no queue has built up on the path. Only the client can open them: each shakes
hands in full, and joins by the ticket that the first handshake gave. A group's ranks do not go on
listening, so they open all of theirs as it forms.
"""

import contextlib
import logging
import math
import os
import resource
import select
import socket
import ssl
import struct
import threading
import weakref
from collections.abc import Callable
from time import monotonic

from .._base import limits
from ..errors import ProtocolError
from .credentials import Principal
from .deadline import Deadline
from .tcp_state import WOULD_BLOCK, TcpState, uses_bbr

_log = logging.getLogger("gradpool.transport")

# The range's offset and length; how many lanes its sender wants, and how many it can afford.
HEADER = struct.Struct("<QIBB")
_LEAST_UNSENT = 64 << 10  # what the kernel may queue on a lane, or half its window if that is more
_READ_BYTES = 256 << 10  # from one lane at a time
_REORDER_BYTES = 2 << 20  # for each lane, of what may be held until earlier ranges have come
_PIECE_OVERHEAD = 512  # counted with each piece that is held, so that tiny ones are bounded too
_STARVED_ROUND_TRIPS = 2
_QUEUE = 1.25  # a round trip this much above the least shows that the link is full
_BUFFER_BOUND_BYTES = 2 << 20  # in flight, from which the socket's buffer is about to set the rate
_GROWTH = 8
_SHARE_SECONDS = 1.0  # how often a stream works out its share of the budget
_RETRY_SECONDS = 10.0  # after a lane could not be opened
_CLOSED = "the connection was closed"

_streams: "weakref.WeakValueDictionary[int, Lanes]" = weakref.WeakValueDictionary()  # all open ones


class _LaneSocket:
    """One non-blocking socket, with the range that is going out on it and the one coming in."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.fd = sock.fileno()
        self.unsent = memoryview(b"")
        self.header = b""  # as much as has come of the next one
        self.offset = 0  # in the stream, of the next byte to come
        self.left = 0  # of the incoming range
        self.ended = False  # whether the peer has closed it

    def shut_down(self, how: int) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, how)  # not SSLSocket's, which drops its state

    def flush(self) -> None:
        with contextlib.suppress(*WOULD_BLOCK):
            while self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]

    @property
    def decrypted(self) -> bool:
        """Whether TLS has bytes ready, which polling the socket does not show."""
        return isinstance(self.socket, ssl.SSLSocket) and self.socket.pending() > 0


class Lanes:
    """Both directions of a stream, with the calls of a non-blocking socket. It owns its sockets.

    One thread uses it at a time, though any thread may call `add` and `interrupt`.
    """

    def __init__(
        self, first: socket.socket, dial: Callable[[Deadline], socket.socket] | None = None
    ) -> None:
        """`dial`, on the client's side, opens one more lane or raises OSError."""
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # a lane has been added
        weakref.finalize(self, os.close, self._wake).atexit = False
        self._lanes = [_LaneSocket(first)]
        self._life = Deadline()  # cancelled when the stream is interrupted or closed
        self.failure: str | None = None  # why the first lane broke
        self._ending = False  # a lane has been closed, and the others are read to their ends

        self._sent = 0  # the offset of the next range
        self._roomy: list[_LaneSocket] = []  # at the last poll, and they have had no range since
        self._unflushed = 0  # the size of a frame's last range, until the kernel has all the frame

        self._received = 0  # the offset of the next byte to hand over
        self._pieces: dict[int, memoryview] = {}  # by offset
        self._held = 0

        self._dial = dial
        self._dialling: list[threading.Thread] = []
        self._next_dial = 0.0
        self._wanted = 1  # by this side
        self._peer_wants, self._peer_affords = 1, 1
        self._affords, self._affords_until = 1, 0.0
        self._starved = 0.0  # for how many round trips more lanes would have helped
        self._sampled_at = monotonic()
        _streams[id(self)] = self

    def __len__(self) -> int:
        return len(self._lanes)

    def add(self, sock: socket.socket) -> None:
        self._lanes.append(lane := _LaneSocket(sock))
        if self._life.cancelled:
            sock.close()
        elif self._ending:
            lane.shut_down(socket.SHUT_WR)
        os.eventfd_write(self._wake, 1)

    def send(self, data: memoryview, left: int) -> int:
        """Sends a start of `data`, which begins the last `left` bytes of a frame. Returns its size.

        After BlockingIOError, call it again with the same data.
        """
        if not self._unflushed:
            if not self._roomy and not self.poll(select.POLLOUT, 0):
                self._consider_growing()
                raise BlockingIOError
            if self.failure is not None:
                raise ConnectionError(self.failure)
            if (size := self._send_range(self._roomy.pop(0), data)) < left:
                return size
            self._unflushed = size
            self._roomy.clear()  # so that a short frame takes the first lane
        if any(lane.unsent for lane in self._lanes):
            raise BlockingIOError if self.failure is None else ConnectionError(self.failure)
        size, self._unflushed = self._unflushed, 0
        return size

    def recv_into(self, target: memoryview) -> int:
        """Takes the next bytes of the stream. Raises BlockingIOError until `poll` has them."""
        if not self.pending():
            raise BlockingIOError if self.failure is None else ConnectionError(self.failure)
        done = 0
        while done < len(target) and (piece := self._pieces.pop(self._received, None)):
            count = min(len(piece), len(target) - done)
            target[done : done + count] = piece[:count]
            done, self._received = done + count, self._received + count
            if count < len(piece):
                self._pieces[self._received] = piece[count:]
            self._held -= count if count < len(piece) else count + _PIECE_OVERHEAD
        return done

    def pending(self) -> bool:
        return self._received in self._pieces

    def poll(self, events: int, seconds: float | None) -> bool:
        """Moves bytes until `send` or `recv_into`, as `events` asks, can go on or will fail."""
        end, last = monotonic() + (math.inf if seconds is None else seconds), False
        while not self._is_ready(events):
            if self._ending and not self.pending() and not any(map(self._may_read, self._lanes)):
                self.failure = _CLOSED
                break
            if last:
                return False
            pause = max(end - monotonic(), 0)
            try:
                self._move(events, pause)
            except OSError as error:
                self.failure = str(error)
            last = not pause
        return True

    def awaited(self, events: int) -> dict[int, int]:
        """After `poll` has returned False: the events, by descriptor, that would let it go on."""
        awaited = {}
        for lane in self._lanes.copy():
            reads = events & select.POLLIN if self._may_read(lane) else 0
            writes = events & select.POLLOUT if lane.unsent or not self._unflushed else 0
            if reads | writes or not self._ending:  # with no event, it still reports an error
                awaited[lane.fd] = reads | writes
        return awaited

    @property
    def outstanding(self) -> bool:
        """Whether anything that was sent has yet to reach the peer's kernel."""
        return any(TcpState.of(lane.socket).outstanding for lane in self._lanes)

    def interrupt(self) -> None:
        self._life.cancelled = True
        for lane in self._lanes:
            lane.shut_down(socket.SHUT_RDWR)

    def close(self) -> None:
        self._life.cancelled = True
        self.failure = _CLOSED
        _streams.pop(id(self), None)
        for lane in self._lanes:
            lane.socket.close()

    # Moving bytes

    def _is_ready(self, events: int) -> bool:
        if self.failure is not None or (events & select.POLLIN and self.pending()):
            return True
        can_send = not any(each.unsent for each in self._lanes) if self._unflushed else self._roomy
        return bool(events & select.POLLOUT and can_send)

    def _move(self, events: int, seconds: float) -> None:
        """Waits once for the lanes, and reads and writes those that are ready."""
        poller, awaited, ready = select.poll(), self.awaited(events), {}
        lanes = {lane.fd: lane for lane in self._lanes.copy()}
        poller.register(self._wake, select.POLLIN)
        for fd, wanted in awaited.items():
            poller.register(fd, wanted)
            if wanted & select.POLLIN and lanes[fd].decrypted:
                ready[fd], seconds = select.POLLIN, 0
        ready |= dict(poller.poll(None if seconds == math.inf else seconds * 1000))
        if ready.pop(self._wake, 0):
            os.eventfd_read(self._wake)
        for fd, happened in ready.items():
            lane = lanes[fd]
            if happened & select.POLLIN:
                self._read(lane)
            elif happened & ~select.POLLOUT:
                raise ConnectionError(_CLOSED)
            if happened & select.POLLOUT:
                if lane.unsent:
                    lane.flush()
                elif not self._unflushed:
                    self._roomy.append(lane)

    def _send_range(self, lane: _LaneSocket, data: memoryview) -> int:
        """Little is queued on each lane, or the whole frame would wait for the slowest one."""
        unsent = max(TcpState.of(lane.socket).congestion_window // 2, _LEAST_UNSENT)
        with contextlib.suppress(OSError):  # a sandbox may lack it
            lane.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, unsent)
        size = min(len(data), unsent // 2 - HEADER.size)
        header = HEADER.pack(self._sent, size, self._wanted, self._affordable())
        lane.unsent, self._sent = memoryview(header + data[:size]), self._sent + size
        lane.flush()
        return size

    def _may_read(self, lane: _LaneSocket) -> bool:
        """A lane's offsets only rise, so the next byte is never behind one that must wait."""
        has_room = self._held < _REORDER_BYTES * len(self._lanes)
        return not lane.ended and (has_room or not lane.left or lane.offset == self._received)

    def _read(self, lane: _LaneSocket) -> None:
        most = self._held + _READ_BYTES
        with contextlib.suppress(*WOULD_BLOCK):
            while (self._held < most or lane.decrypted) and self._may_read(lane):
                size = min(lane.left, _READ_BYTES) or HEADER.size - len(lane.header)
                if not (data := lane.socket.recv(size)):
                    self._end(lane)
                elif lane.left:
                    self._pieces[lane.offset] = memoryview(data)
                    self._held += len(data) + _PIECE_OVERHEAD
                    lane.offset, lane.left = lane.offset + len(data), lane.left - len(data)
                elif len(header := lane.header + data) < HEADER.size:
                    lane.header = header
                else:
                    self._begin_range(lane, header)

    def _end(self, lane: _LaneSocket) -> None:
        """The peer's last ranges may still be on the other lanes, so the stream lasts for those.

        If just this lane was cut, the peer learns of it from the others' end, and closes them.
        """
        if lane.left or lane.header:
            raise ConnectionError(_CLOSED)
        lane.ended = self._ending = True
        for each in self._lanes:
            each.shut_down(socket.SHUT_WR)

    def _begin_range(self, lane: _LaneSocket, header: bytes) -> None:
        offset, size, self._peer_wants, self._peer_affords = HEADER.unpack(header)
        if not size or offset < max(lane.offset, self._received):
            raise ConnectionError(f"the peer sent an empty or repeated range, at byte {offset}")
        lane.header, lane.offset, lane.left = b"", offset, size
        if self._peer_wants > len(self._lanes):
            self._open_lanes()

    # Growing

    def _consider_growing(self) -> None:
        """Called whenever no lane has room."""
        first, now = self._lanes[0].socket, monotonic()
        state, elapsed, self._sampled_at = TcpState.of(first), now - self._sampled_at, now
        if self._wanted <= len(self._lanes) and _is_starved(state, uses_bbr(first)):
            self._starved += min(elapsed / state.rtt, 1)
        else:
            self._starved = 0
        if self._starved >= _STARVED_ROUND_TRIPS:
            self._wanted = min(_GROWTH * len(self._lanes), limits.LANES)
        if self._wanted > len(self._lanes):
            self._open_lanes()

    def _affordable(self) -> int:
        """How many lanes this stream may have: an equal share of the budget, while that lasts."""
        if (now := monotonic()) >= self._affords_until:
            added = [len(each) - 1 for ref in _streams.valuerefs() if (each := ref())]
            share, spare = _budget() // max(len(added), 1), _budget() - sum(added)
            self._affords = max(min(1 + share, len(self) + spare, limits.LANES), 1)
            self._affords_until = now + _SHARE_SECONDS
        return self._affords

    def _open_lanes(self) -> None:
        if self._dial is None or monotonic() < self._next_dial:
            return
        self._dialling = [thread for thread in self._dialling if thread.is_alive()]
        goal = min(max(self._wanted, self._peer_wants), self._peer_affords, self._affordable())
        for _ in range(goal - len(self._lanes) - len(self._dialling)):
            thread = threading.Thread(target=self._open_lane, name="gradpool-lane", daemon=True)
            with contextlib.suppress(RuntimeError):  # out of threads
                thread.start()
                self._dialling.append(thread)

    def _open_lane(self) -> None:
        assert self._dial is not None
        try:
            self.add(self._dial(self._life))
        except OSError as error:
            _log.debug("going on with %d streams: %s", len(self._lanes), error)
            self._next_dial = monotonic() + _RETRY_SECONDS


class Tickets:
    """A listener's streams, by the tickets with which lanes join them. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._streams: weakref.WeakValueDictionary[bytes, Lanes] = weakref.WeakValueDictionary()
        # Each stream's owner, and how many lanes have been let join it.
        self._joined: weakref.WeakKeyDictionary[Lanes, tuple[Principal, int]]
        self._joined = weakref.WeakKeyDictionary()

    def register(self, ticket: bytes, stream: Lanes, owner: Principal) -> None:
        with self._lock:
            self._streams[ticket] = stream
            self._joined[stream] = owner, 0

    def redeem(self, ticket: bytes, principal: Principal) -> Lanes:
        """The stream to which a lane may be added. Raises ProtocolError."""
        with self._lock:
            live = {each: entry for each, entry in self._joined.items() if each.failure is None}
            stream = self._streams.get(ticket)
            if stream is None or stream not in live or live[stream][0] != principal:
                raise ProtocolError("the ticket is not that of one of this client's connections")
            joined = live[stream][1]
            # A derived token has enough for one client, and for the next while that one is dying.
            same_token = (n for owner, n in live.values() if owner.claims and owner == principal)
            if (
                1 + joined >= limits.LANES
                or sum(same_token) >= 2 * limits.LANES
                or sum(n for _, n in live.values()) >= _budget()
            ):
                raise ProtocolError("no more streams are to be had")
            self._joined[stream] = principal, joined + 1
            return stream


def _is_starved(state: TcpState, bbr: bool) -> bool:
    """Whether a sender that has to wait is held back by its own window, and not by the link."""
    if not state.is_far or state.peer_is_not_reading or state.rtt > _QUEUE * state.least_rtt:
        return False
    slowed_by_loss = not bbr and not state.slow_start
    return slowed_by_loss or state.in_flight * state.segment >= _BUFFER_BOUND_BYTES


def _budget() -> int:
    """How many lanes this process may add. Its other connections and its files come first."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, limits.ALL_LANES)
