"""The server's end of one socket: a session's requests and replies, and its shared memory."""

import contextlib
import logging
import os

from ... import _native
from ..._base import limits
from ..._native import Pinned, Region, Tensors
from ..._protocol import messages as protocol
from ..._tensors.layout import Indices, Layout
from ..._transport import Broken, Claims, Connection, Deadline, Expired, Stalled, segments
from ..._transport.segments import LARGE_BYTES
from ...errors import AuthenticationError, GradpoolError, ProtocolError
from ..coordinator import Coordinator
from ..machine.payloads import Push, Staged
from ..runner import JournalFailedError
from . import roles, standby
from .preview import PreviewSender
from .pushes import push_of
from .session import Answer, Session
from .transfers import Download, Transfer, Upload

_log = logging.getLogger("gradpool.server")

_INLINE_BYTES = 32 << 10  # a smaller pull is cheaper through the socket than leased and released
_WAIT_SECONDS = 0.5  # how soon a client that dies while it waits for a round is noticed
_PREVIEW_SECONDS = 0.02  # how often a client that waits for a round is sent more of its preview


class SocketSession:
    """Lives on its connection's thread."""

    _hello: protocol.Hello  # once the client has said it

    def __init__(self, connection: Connection, coordinator: Coordinator) -> None:
        self._connection = connection
        self._coordinator = coordinator
        self._may_resume = False  # a transfer that was cut, in the connection's first request
        self._preview: PreviewSender | None = None  # from a push until the reply to its pull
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
            opening = connection.receive(Deadline(limits.STALL_SECONDS))
            if self._claims is not None:
                self._check_length(self._claims, opening)
            hello = protocol.decode_opening(opening)
            if isinstance(hello, protocol.AwaitServing):
                return standby.announce(connection, self._coordinator)
            if self._claims is not None:
                with roles.counted(self._coordinator, self._claims):
                    hello = roles.check_opening(self._claims, hello)
            if not self._coordinator.serving.is_set():
                standby.hold(connection, self._coordinator, hello)
            if not isinstance(hello, protocol.Hello):
                return self._coordinator.arbiter.serve(connection, hello)
            request: protocol.Request = hello
            while type(request) is not protocol.Goodbye:
                if type(request) is protocol.Hello:
                    caller = self._check_client, self._tell_client
                    earlier, session = session, Session(self._coordinator, request, *caller)
                    self._welcome(session, request, earlier)
                assert session is not None
                request = self._exchange(session)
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
                self._preview = None
                connection.outlast_stall()
            if session is not None:
                session.close(dropped=True)
            connection.close()

    def _welcome(self, session: Session, hello: protocol.Hello, earlier: Session | None) -> None:
        """Takes over what the client's last session left unfinished, and answers its `Hello`."""
        if earlier is not None:
            earlier.close(dropped=False)
        kept = self._coordinator.transfers.take_over(hello)
        self._hello, self._may_resume, self._preview = hello, kept is not None, None
        if isinstance(kept, Upload):
            session.welcome.uploaded = kept.sequence, kept.done
        self._connection.send(protocol.encode(session.welcome), None)

    def _exchange(self, session: Session) -> protocol.Request:
        """Returns the next request, which it has answered unless it is another `Hello`."""
        connection = self._connection
        message = connection.receive(None)
        if self._claims is not None:
            self._check_length(self._claims, message)
        request = protocol.decode_request(message)
        session.traffic.received += len(message)
        if type(request) is protocol.Hello:  # here and below, at a fifth of `isinstance`'s cost
            if self._claims is None:
                return request
            with roles.counted(self._coordinator, self._claims):
                return roles.check_opening(self._claims, request)
        if type(request) is protocol.Release:
            self._release(request)
            return request
        if self._claims is not None and (verdict := self._screen(session, request, self._claims)):
            connection.skip_payload(None)
            connection.send(protocol.encode(verdict), None)
            return request
        kept = self._coordinator.transfers.claim(self._hello, request) if self._may_resume else None
        resumed = kept if type(kept) is Download and not connection.payload_left else None
        reply, tensors = (
            (resumed.reply, resumed.tensors) if resumed else self._answer(session, request, kept)
        )
        self._may_resume = False

        fds: list[int] = []
        size = 0 if tensors is None else tensors.nbytes
        try:
            if type(request) is protocol.Pull and request.inline:
                self._mapped.clear()
            elif type(tensors) is Pinned and connection.is_local:
                in_place = type(request) is protocol.Pull and request.in_place
                if in_place or size > _INLINE_BYTES:
                    assert isinstance(reply, protocol.Parameters)
                    reply.lease = self._lease(tensors, fds)
                    if reply.lease is not None:
                        tensors = None
            if size >= LARGE_BYTES and tensors is not None and type(reply) is protocol.Parameters:
                download = resumed or Download(
                    client=self._hello, size=size, reply=reply, tensors=tensors
                )
                session.traffic.sent += self._download(request, download)
            else:
                message = protocol.encode(reply)
                session.traffic.sent += len(message)
                connection.send(message, None, () if tensors is None else tensors.segments(), fds)
        finally:
            for fd in fds:
                os.close(fd)
        session.finish()
        return request

    def _check_length(self, claims: Claims, message: bytes) -> None:
        try:
            roles.check_length(claims, message)
        except AuthenticationError:
            with roles.counted(self._coordinator, claims):
                self._connection.skip_payload(None)  # or its sender would not read the refusal
                raise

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

    def _answer(self, session: Session, request: protocol.Request, kept: Transfer | None) -> Answer:
        try:
            payload = self._receive(session, request, kept)
        except ProtocolError:
            raise  # its payload may be of any size, and is not worth waiting for
        except (GradpoolError, ValueError, TypeError, MemoryError, OSError) as error:
            self._connection.skip_payload(None)
            return session.refuse(request, error), None
        # Again, since a sender can hold its payload back until its token or the round has ended.
        claims = None if payload is None else self._claims
        if claims is not None and (verdict := self._screen(session, request, claims)):
            return verdict, None
        answer = session.handle(request, payload)
        self._evict_if_summed()
        return answer

    def _evict_if_summed(self) -> None:
        """A running sum promises memory that does not grow with the nodes, theirs included."""
        state = self._coordinator.state
        if state.rounds.pending and not state.settings.deterministic:
            for region, _ in self._arenas.values():
                region.evict()

    def _receive(
        self, session: Session, request: protocol.Request, kept: Transfer | None
    ) -> Tensors | Staged | None:
        size = self._connection.payload_left
        if isinstance(request, protocol.Contribute):
            self._preview = None
            if request.arena is not None and not size:
                return self._in_arena(request, request.arena)
            request.checked = False  # only a client that shares its memory is taken at its word
        expected = session.payload_layout(request)
        wanted = 0 if expected is None else expected[0].native.packed_bytes(expected[1])
        resumes = self._may_resume and 0 < size < wanted >= LARGE_BYTES
        if size != wanted and not resumes:
            raise ProtocolError(f"{type(request).__name__} came with {size} bytes, not {wanted}")
        if expected is None:
            return None
        if wanted < LARGE_BYTES:
            staged = self._stage(request, *expected)
            self._connection.receive_into(staged.tensors.segments(), None)
            return staged

        transfers = self._coordinator.transfers
        if size == wanted:
            kept = transfers.new_upload(self._hello, request, size)
        elif not isinstance(kept, Upload) or kept.size != wanted or kept.done < wanted - size:
            raise Broken("the start of this upload is no longer kept")
        return self._upload(session, request, kept, *expected)

    def _upload(
        self,
        session: Session,
        request: protocol.Request,
        upload: Upload,
        layout: Layout,
        indices: Indices,
    ) -> Staged:
        """Takes a large payload, and meanwhile sends the preview if there is one to be had."""
        previews, model = self._coordinator.previews, self._coordinator.state.model
        # Of the model's own layout, and so not compressed.
        plain = previews.possible and model is not None and layout is model.layout
        if plain and isinstance(request, protocol.Contribute) and request.preview:
            self._preview = PreviewSender(previews, self._connection, upload.size)

        def stage() -> tuple[Staged, Push | None]:
            staged = self._stage(request, layout, indices)
            if plain and isinstance(request, protocol.Contribute):
                # It will be refused in the same words once it has come.
                with contextlib.suppress(GradpoolError, ValueError, TypeError):
                    return staged, push_of(
                        self._coordinator, self._hello, request, staged.tensors, None
                    )
            return staged, None

        meanwhile = self._preview.send_more if self._preview else None
        return self._coordinator.transfers.receive(upload, self._connection, stage, meanwhile)

    def _download(self, request: protocol.Request, download: Download) -> int:
        """Sends a large reply, less the bytes that the client has. Returns the message's size."""
        pull, tensors, download.done = protocol.pull_of(request), download.tensors, 0
        if pull is not None and pull.resume is not None:
            # The digest decides, since a version's number does not always fix its bytes.
            _, count, digest = pull.resume
            if count <= tensors.nbytes and segments.digest(tensors.segments(), count) == digest:
                download.done = count
        elif self._preview is not None:
            download.done = self._preview.came_true(tensors)
        self._preview = None
        return self._coordinator.transfers.send(download, self._connection)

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
        if self._preview is not None:
            self._connection.tolerate_full_window()
            self._preview.send_more()
            if self._coordinator.previews.links_are_slow:  # but less often in a large round
                return min(
                    max(_PREVIEW_SECONDS, len(self._coordinator.state.rounds.pending) / 1000),
                    _WAIT_SECONDS,
                )
        return _WAIT_SECONDS
