"""The server's end of one socket: a session's requests and replies, and its shared memory."""

import contextlib
import logging
import os

from ... import _native
from ..._base import limits
from ..._native import Pinned, Region, Tensors
from ..._protocol import messages as protocol
from ..._tensors.layout import Indices, Layout
from ..._transport import Broken, Claims, Connection, Deadline, Expired, Stalled
from ..._transport.segments import LARGE_BYTES
from ...errors import AuthenticationError, GradpoolError, ProtocolError
from ..coordinator import Coordinator
from ..machine.payloads import Push, Staged
from ..runner import JournalFailedError
from . import roles, standby, uploads
from .large_payloads import SessionTransfers
from .session import Answer, Session

_log = logging.getLogger("gradpool.server")

_INLINE_BYTES = 32 << 10  # a smaller pull is cheaper through the socket than leased and released
_WAIT_SECONDS = 0.5  # how soon a client that dies while it waits for a round is noticed
_PREVIEW_SECONDS = 0.02  # how often a client that waits for a round is sent more of its preview


class SocketSession:
    """Lives on its connection's thread."""

    _large: SessionTransfers  # once the client has said hello

    def __init__(
        self, connection: Connection, coordinator: Coordinator, turns: uploads.Uploads
    ) -> None:
        self._connection = connection
        self._coordinator = coordinator
        self._turns = turns
        self._claims = connection.principal.claims  # None for the root
        self._arenas: dict[int, tuple[Region, Tensors]] = {}  # the client's memory, mapped here
        self._leases: dict[int, Pinned] = {}
        self._last_lease = 0
        self._mapped: set[int] = set()  # the planes that the client has
        self._planes_dropped = 0

    def serve(self) -> None:
        """Returns when the connection has ended, and closes it."""
        connection, session, stalled = self._connection, None, False
        try:
            connection.break_when_unacknowledged(protocol.UNACKNOWLEDGED_SECONDS)
            hello = protocol.decode_opening(connection.receive(Deadline(limits.STALL_SECONDS)))
            if isinstance(hello, protocol.AwaitServing):
                return standby.announce(connection, self._coordinator)
            if self._claims is not None:
                with roles.counted(self._coordinator, self._claims):
                    hello = roles.check_opening(self._claims, hello)
            if not self._coordinator.serving.is_set():
                standby.hold(connection, self._coordinator, hello)
            if not isinstance(hello, protocol.Hello):
                return self._coordinator.arbiter.serve(connection, hello)
            session = Session(self._coordinator, hello, self._check_client, self._tell_client)
            self._large = SessionTransfers(connection, self._coordinator, self._turns, hello)
            session.welcome.uploaded = self._large.uploaded
            connection.send(protocol.encode(session.welcome), None)
            while self._exchange(session):
                pass
        except Stalled as error:
            _log.info("ending the connection from %s: %s", connection.peer, error)
            stalled = session is not None
        except (Broken, Expired, JournalFailedError) as error:  # the client will ask again
            _log.debug("the connection from %s ended: %s", connection.peer, error)
        except (GradpoolError, ValueError, MemoryError) as error:
            _log.warning("closing the connection from %s: %s", connection.peer, error)
            with contextlib.suppress(Broken):
                connection.send(protocol.encode(protocol.Failure.of(error)), None)
        finally:
            for pinned in self._leases.values():
                pinned.retire()  # the client may live on, and still be reading it
            self._leases.clear()
            self._arenas.clear()
            if stalled:  # a suspended worker is not lost, so its session stays open meanwhile
                self._large.expect_preview(0)
                connection.outlast_stall()
            if session is not None:
                session.close(dropped=True)
            connection.close()

    def _exchange(self, session: Session) -> bool:
        connection = self._connection
        message = connection.receive(None)
        request = protocol.decode_request(message)
        session.traffic.received += len(message)
        if isinstance(request, protocol.Release):
            self._release(request)
            return True
        if self._claims is not None and (verdict := self._screen(session, request, self._claims)):
            connection.skip_payload(None)
            connection.send(protocol.encode(verdict), None)
            return True
        large = self._large
        resumed = large.resumed_download(request) if large.may_resume else None
        reply, tensors = resumed or self._answer(session, request)

        fds: list[int] = []
        try:
            if isinstance(request, protocol.Pull) and request.inline:
                self._mapped.clear()
            elif isinstance(tensors, Pinned) and connection.is_local:
                in_place = isinstance(request, protocol.Pull) and request.in_place
                if in_place or tensors.nbytes > _INLINE_BYTES:
                    assert isinstance(reply, protocol.Parameters)
                    reply.lease = self._lease(tensors, fds)
                    if reply.lease is not None:
                        tensors = None
            if (
                tensors is not None
                and type(reply) is protocol.Parameters
                and tensors.nbytes >= LARGE_BYTES
            ):
                session.traffic.sent += large.send(request, reply, tensors)
            else:
                message = protocol.encode(reply)
                session.traffic.sent += len(message)
                connection.send(message, None, () if tensors is None else tensors.segments(), fds)
        finally:
            for fd in fds:
                os.close(fd)
        session.finish()
        if large.may_resume:
            large.drop_kept()
        return not isinstance(request, protocol.Goodbye)

    def _screen(
        self, session: Session, request: protocol.Request, claims: Claims
    ) -> protocol.Reply | None:
        """The reply to a derived token's request, unless that is to be handled."""
        is_push = isinstance(request, protocol.Contribute)  # whose refusal the session counts
        try:
            with contextlib.nullcontext() if is_push else roles.counted(self._coordinator, claims):
                return session.screen(request, claims)
        except (GradpoolError, ValueError, TypeError) as error:
            if isinstance(error, AuthenticationError):
                _log.warning("refused %s: %s", self._connection.peer, error)
            return session.refuse(request, error)

    def _answer(self, session: Session, request: protocol.Request) -> Answer:
        try:
            payload = self._receive(session, request)
        except ProtocolError:
            raise  # its payload may be of any size, and is not worth waiting for
        except (GradpoolError, ValueError, TypeError, MemoryError, OSError) as error:
            self._connection.skip_payload(None)
            return session.refuse(request, error), None
        answer = session.handle(request, payload)
        self._evict_if_summed()
        return answer

    def _evict_if_summed(self) -> None:
        """A running sum promises memory that does not grow with the nodes, theirs included."""
        if not self._coordinator.settings.deterministic and self._coordinator.state.rounds.pending:
            for region, _ in self._arenas.values():
                region.evict()

    def _receive(self, session: Session, request: protocol.Request) -> Tensors | Staged | None:
        size = self._connection.payload_left
        if isinstance(request, protocol.Contribute):
            if self._large.wants_preview:
                self._large.expect_preview(0)
            if request.arena is not None and not size:
                return self._in_arena(request, request.arena)
            request.checked = False  # only a client that shares its memory is taken at its word
        expected = session.payload_layout(request)
        wanted = 0 if expected is None else expected[0].native.packed_bytes(expected[1])
        resumes = self._large.may_resume and 0 < size < wanted >= LARGE_BYTES
        if size != wanted and not resumes:
            raise ProtocolError(f"{type(request).__name__} came with {size} bytes, not {wanted}")
        if expected is None:
            return None
        if wanted < LARGE_BYTES:
            staged = self._stage(request, *expected)
            self._connection.receive_into(staged.tensors.segments(), None)
            return staged

        def draft(tensors: Tensors) -> Push | None:
            if not isinstance(request, protocol.Contribute) or not previewable:
                return None
            try:
                return session.push_of(request, tensors, None)
            except (GradpoolError, ValueError, TypeError):
                return None  # it will be refused in the same words once it has come

        # Of the model's own layout, and so not compressed.
        model = self._coordinator.state.model
        previewable = self._coordinator.previews.possible and model and expected[0] is model.layout
        if previewable and isinstance(request, protocol.Contribute) and request.preview:
            self._large.expect_preview(wanted)
        return self._large.receive(request, wanted, lambda: self._stage(request, *expected), draft)

    def _stage(self, request: protocol.Request, layout: Layout, indices: Indices) -> Staged:
        if isinstance(request, protocol.Contribute):
            return self._coordinator.staging.take(layout, indices)
        return Staged(layout.native.packed(Region.allocate(layout.nbytes), None))  # a one-off

    def _in_arena(self, request: protocol.Contribute, arena: int) -> Tensors:
        if request.attach:
            if not self._connection.is_local:
                raise ProtocolError("shared memory was offered over TCP")
            (fd,) = self._connection.take_fds(1)
            try:
                region = Region.attach(fd, False)
            finally:
                os.close(fd)
            self._arenas[arena] = region, self._over(region, None)
        if arena not in self._arenas or request.encoding or request.changes:
            raise ProtocolError("a contribution names shared memory that cannot hold it")
        region, whole = self._arenas[arena]
        return whole if request.indices is None else self._over(region, request.indices)

    def _over(self, region: Region, indices: Indices) -> Tensors:
        layout = self._coordinator.initialized().layout
        return _native.in_planes(layout.native, (region,), None, indices, None)

    def _lease(self, pinned: Pinned, fds: list[int]) -> protocol.Lease | None:
        """Lends a version, with `fds` for the planes that the client lacks. None if it cannot."""
        planes, table = pinned.placement()
        dropped = self._coordinator.initialized().store.planes_dropped
        forget = dropped != self._planes_dropped  # or the client would keep dead planes alive
        attached = [(plane, fd) for plane, fd in planes if forget or plane not in self._mapped]
        try:
            for _, fd in attached:  # opened afresh, so that the client's copy is read-only
                fds.append(os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_CLOEXEC))
        except OSError:  # a private plane, or no descriptor to spare
            while fds:
                os.close(fds.pop())
            return None
        if forget:
            self._mapped.clear()
            self._planes_dropped = dropped
        new = [plane for plane, _ in attached]
        self._mapped.update(new)
        self._last_lease += 1
        self._leases[self._last_lease] = pinned
        return protocol.Lease(self._last_lease, [plane for plane, _ in planes], table, new, forget)

    def _release(self, request: protocol.Release) -> None:
        for lease in request.retired:
            if lease in self._leases:
                self._leases.pop(lease).retire()
        for lease in request.leases:
            self._leases.pop(lease, None)

    def _tell_client(self, news: protocol.Reply) -> None:
        self._connection.send(protocol.encode(news), None)

    def _check_client(self) -> float:
        # A client that awaits a reply sends nothing, so anything readable is its hanging up.
        if self._connection.readable():
            raise Broken("the client hung up while it waited")
        self._evict_if_summed()
        if self._large.wants_preview:
            self._connection.tolerate_full_window()
            self._large.send_preview()
            if self._coordinator.previews.links_are_slow:  # but less often in a large round
                return min(
                    max(_PREVIEW_SECONDS, len(self._coordinator.state.rounds.pending) / 1000),
                    _WAIT_SECONDS,
                )
        return _WAIT_SECONDS
