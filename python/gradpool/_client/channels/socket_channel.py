"""A channel over TCP, or over a Unix socket with the tensors in shared memory."""

import logging
from collections.abc import Callable

import numpy as np

from ..._base.wording import printable
from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.messages import Reply, Request
from ..._tensors.layout import Indices, Layout
from ..._transport import Address, Broken, Connection, Credentials, Deadline, Expired, dial
from ..._transport.segments import LARGE_BYTES
from ...errors import ProtocolError
from .failover import ServerAddresses
from .shared_memory import Arenas, Planes
from .transfers import ChannelTransfers

_log = logging.getLogger("gradpool.client")

_SMALL_TENSOR_BYTES = 8 << 10  # below this average, one copy beats a buffer for each tensor


class SocketChannel:
    """The `Channel` to a server at an address."""

    def __init__(self, address: ServerAddresses, credentials: Credentials, transport: str) -> None:
        self._connection: Connection | None = None
        self.name = f"the server at {address}"
        self.transport = self._wanted = transport
        self.on_acknowledged: Callable[[int], None] | None = None
        self._address = address
        self._credentials = credentials
        self._arenas: Arenas | None = None
        self._planes = Planes()
        self._lease: protocol.Lease | None = None  # of the last reply
        self._large = ChannelTransfers(self.name)
        # The last pull, and its reply.
        self._pulled: tuple[Request, protocol.Parameters] | None = None

    @property
    def resumed_bytes(self) -> int:
        return self._large.moved

    def open(self, hello: protocol.Hello, deadline: Deadline) -> Reply:
        if (connection := self._connection) is not None:
            connection.send(protocol.encode(hello), deadline)
            return self._reply(connection, deadline)

        def reach(address: Address, limit: Deadline) -> Connection:
            place = address, protocol.SERVICE, self._credentials, self._wanted
            return dial(*place, limit, protocol.encode(hello), lanes=True)

        self._connection = connection = self._address.connect(self._credentials, deadline, reach)
        self.transport = "shm" if connection.is_local else "tcp"
        connection.break_when_unacknowledged(protocol.UNACKNOWLEDGED_SECONDS)
        reply = self._reply(connection, deadline)
        if isinstance(reply, protocol.Welcome):
            self._large.connected(reply)
        return reply

    def hung_up(self) -> bool:
        return self._connection is None or self._connection.readable()

    def call(self, request: Request, payload: Tensors | None, deadline: Deadline) -> Reply:
        """On one host, tensors go through shared memory if descriptors are to be had."""
        connection, reply = self._connection or self._open(), None
        if self._planes.held:
            self._release(deadline)
        if self._large.holds_something:
            self._large.prepare(request)
        if connection.is_local and isinstance(request, protocol.Contribute):
            assert payload is not None
            reply = self._lend(connection, request, payload, deadline)
        if reply is None:
            outgoing = () if payload is None else _outgoing(payload)
            if payload is not None and payload.nbytes >= LARGE_BYTES:
                self._large.send(connection, request, outgoing, deadline)
            else:
                connection.send(protocol.encode(request), deadline, outgoing)
            reply = self._reply(connection, deadline)
        self._lease = None
        self._pulled = (request, reply) if type(reply) is protocol.Parameters else None
        if isinstance(reply, protocol.Parameters) and reply.lease is not None:
            if not self._planes.attach(reply.lease, connection):
                indices = pull.indices if (pull := protocol.pull_of(request)) else None
                again = protocol.Pull(indices, reply.version, 0.0, inline=True)
                return self.call(again, None, deadline)
            self._lease = reply.lease
        return reply

    def receive(self, layout: Layout, target: Tensors, deadline: Deadline) -> None:
        if self._lease is not None or _many_small(target):
            self.borrow(layout, target.indices, deadline).copy_to(target, False)
            self._release(deadline)  # at once: an idle client should not hold a version
        else:
            self._read(target, deadline)

    def borrow(self, layout: Layout, indices: Indices, deadline: Deadline) -> Tensors:
        lease, self._lease = self._lease, None
        if lease is not None:
            return self._planes.tensors(lease, layout, indices)
        memory = np.empty(layout.native.packed_bytes(indices), np.uint8).data
        self._read(layout.native.packed(memory, indices), deadline)
        return layout.native.packed(memory.toreadonly(), indices)

    def share(self, layout: Layout | None, check_finite: bool) -> None:
        if self._arenas is not None and self._arenas.layout is layout:
            self._arenas.check_finite = check_finite
        else:
            self._arenas = None if layout is None else Arenas(layout, check_finite)

    def shared_gradients(self) -> Tensors | None:
        return self._arenas.gradients() if self._arenas and self.transport == "shm" else None

    def release_dropped(self, deadline: Deadline) -> bool:
        self._release(deadline)
        return self._planes.leased

    def drop(self) -> None:
        connection, self._connection = self._connection, None
        self._planes = Planes()
        if connection is not None:
            connection.close()
        if self._arenas is not None:
            self._arenas.disconnected()

    def _lend(
        self,
        connection: Connection,
        request: protocol.Contribute,
        payload: Tensors,
        deadline: Deadline,
    ) -> Reply | None:
        """Contributes through shared memory. Returns None if that cannot be done."""
        arenas = self._arenas
        if arenas is None or request.encoding is not None or request.rows or request.changes:
            return None
        if (fds := arenas.lend(request, payload)) is None:
            return None
        connection.send(protocol.encode(request), deadline, (), fds)
        reply = self._reply(connection, deadline)
        arenas.returned(not isinstance(reply, protocol.Failure))
        if fds and isinstance(reply, protocol.Failure) and reply.kind == OSError.__name__:
            request.arena, request.attach = None, False
            return None
        return reply

    def _reply(self, connection: Connection, deadline: Deadline) -> Reply:
        """The next reply, after whatever the server sends ahead of it."""
        reply = None
        while True:
            try:
                reply = protocol.decode_reply(connection.receive(deadline))
            except Expired:
                if type(reply) is protocol.AwaitingStore:
                    raise Expired(f"{self.name} is waiting for its store") from None
                raise
            if type(reply) is protocol.PreviewPart:
                self._large.take_preview(connection, deadline)
            elif type(reply) is protocol.Acknowledged:
                if self.on_acknowledged is not None:
                    self.on_acknowledged(reply.holding)
            elif type(reply) is protocol.StillWaiting:
                _log.warning("on %s, %s", self.name, printable(reply.reason))
            elif type(reply) is protocol.AwaitingStore:
                deadline.renew()
            else:
                return reply

    def _open(self) -> Connection:
        if self._connection is None:
            raise Broken("not connected")
        return self._connection

    def _release(self, deadline: Deadline) -> None:
        if (release := self._planes.release()) is not None:
            self._open().send(protocol.encode(release), deadline)

    def _read(self, target: Tensors, deadline: Deadline) -> None:
        connection, size = self._connection or self._open(), target.nbytes
        pulled = self._pulled
        if pulled and size >= LARGE_BYTES and (pull := protocol.pull_of(pulled[0])):
            return self._large.receive(
                connection, pull, pulled[1].version, target.segments(), deadline
            )
        if connection.payload_left != size:
            raise ProtocolError(
                f"{self.name} sent {connection.payload_left} bytes of tensors, not {size}"
            )
        connection.receive_into(target.segments(), deadline)


def _many_small(tensors: Tensors) -> bool:
    return (count := len(tensors)) > 2 and tensors.nbytes < count * _SMALL_TENSOR_BYTES


def _outgoing(tensors: Tensors) -> list[memoryview]:
    return (tensors.packed_copy() if _many_small(tensors) else tensors).segments()
