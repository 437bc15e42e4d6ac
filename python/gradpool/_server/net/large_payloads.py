"""One connection's large payloads: taking turns, resuming after a cut, and sending previews."""

import contextlib
import math
from collections.abc import Callable

from ..._native import Pinned, Tensors
from ..._protocol import messages as protocol
from ..._transport import Broken, Connection, segments
from ..coordinator import Coordinator
from ..machine.payloads import Push, Staged
from .preview import Preview
from .session import Answer
from .transfers import Transfer
from .uploads import Uploads

_PREVIEW_FRAME_BYTES = 64 << 10  # small, since a client stops sending while it reads one


class SessionTransfers:
    """Lives on its connection's thread. The constructor takes over from the client's last one."""

    def __init__(
        self,
        connection: Connection,
        coordinator: Coordinator,
        uploads: Uploads,
        hello: protocol.Hello,
    ) -> None:
        self._connection = connection
        self._coordinator = coordinator
        self._transfers = coordinator.transfers
        self._uploads = uploads
        self._instance, self._node = hello.instance, hello.node
        kept = self._transfers.take_over(hello.instance, hello.node)
        self.may_resume = kept is not None  # until the first request has been answered
        # For the client's `Welcome`.
        self.uploaded = (kept.sequence, kept.done) if kept and kept.staged else None
        self._kept: Transfer | None = None  # the cut transfer, during the first request
        # The size of a push that has asked for a preview, until the reply to its pull; or else 0.
        self.wants_preview = 0
        self._preview: Preview | None = None
        self._previewed = 0  # the bytes of it that the client has been sent

    def resumed_download(self, request: protocol.Request) -> Answer | None:
        """The reply that was cut, if the connection's first request asks for the rest of it."""
        self._kept = self._transfers.claim(self._instance)
        kept, pull = self._kept, protocol.pull_of(request)
        named = (
            pull.resume[0] if pull and pull.resume and not self._connection.payload_left else None
        )
        if kept is not None and kept.reply is not None and kept.reply.version == named:
            return kept.reply, kept.tensors
        if kept is not None and not (kept.staged and kept.sequence == _sequence_of(request)):
            self._kept = None
        return None

    def drop_kept(self) -> None:
        """The first request has been answered."""
        self.may_resume, self._kept = False, None

    def expect_preview(self, size: int) -> None:
        """Voids what was previewed before. `size` is that of a new push that asks for one, or 0."""
        self.wants_preview, self._preview, self._previewed = size, None, 0

    # Uploads

    def receive(
        self,
        request: protocol.Request,
        size: int,
        stage: Callable[[], Staged],
        draft: Callable[[Tensors], Push | None],
    ) -> Staged:
        """A payload of `size` bytes, or the rest of it. `stage` finds memory for it."""
        connection, (transfer, self._kept) = self._connection, (self._kept, None)
        offset = size - connection.payload_left
        if not offset:
            transfer = Transfer("upload", self._instance, self._node, size)
            transfer.sequence, transfer.held_anyway = _sequence_of(request), self._is_held(request)
        elif transfer is None or transfer.size != size or transfer.done < offset:
            raise Broken("the start of this upload is no longer kept")
        transfer.done, transfer.queued = offset, True
        self._transfers.begin(transfer, connection)

        def check_wanted() -> None:
            if transfer.superseded:
                raise Broken("the client has made a newer connection")

        turn = self._uploads.turn(size - offset, check_wanted)
        try:
            with contextlib.nullcontext() if transfer.held_anyway else turn as note:

                def progress(count: int) -> None:
                    transfer.done += count
                    if note is not None:
                        note(count)
                    if self.wants_preview:
                        self.send_preview()

                transfer.queued = False
                if (staged := transfer.staged) is None:
                    transfer.staged = staged = stage()
                    transfer.draft = draft(staged.tensors)
                rest = segments.after(staged.tensors.segments(), offset)
                connection.receive_into(rest, None, progress)
        except Broken:
            (self._transfers.cut if transfer.done else self._transfers.end)(transfer)
            raise
        except BaseException:
            self._transfers.end(transfer)
            raise
        self._transfers.end(transfer)
        transfer.staged = None  # a preview may still refer to the transfer
        return staged

    def _is_held(self, request: protocol.Request) -> bool:
        """Whether the open round will keep this payload until it closes, whenever it arrives."""
        settings, rounds = self._coordinator.settings, self._coordinator.state.rounds
        if not isinstance(request, protocol.Contribute) or not settings.deterministic:
            return False
        others = [each.node for each in self._transfers.current() if each.held_anyway]
        if settings.quorum == 1 or self._node is None or self._node in others:
            return False
        room = (settings.quorum or math.inf) - len(rounds.pending) - len(others)
        return room > 0 and self._node not in rounds.contributors

    # Downloads

    def send_preview(self) -> None:
        """Sends as much of the coming version as is known, and as the socket takes at once."""
        preview = self._preview or self._coordinator.previews.current()
        if preview is not None and preview.size == self.wants_preview:
            self._preview = preview
            while (ready := preview.ready(self._previewed)) and self._connection.writable():
                part = ready[:_PREVIEW_FRAME_BYTES]
                self._connection.send(protocol.encode(protocol.PreviewPart()), None, [part])
                self._previewed += len(part)

    def send(self, request: protocol.Request, reply: protocol.Parameters, tensors: Tensors) -> int:
        """Sends a pull's reply, less the bytes that the client has. Returns the message's size."""
        pull, transfer, offset = protocol.pull_of(request), self._kept, 0
        if pull is not None and pull.resume is not None:
            # The digest decides, since a version's number does not always fix its bytes.
            _, count, digest = pull.resume
            if count <= tensors.nbytes and segments.digest(tensors.segments(), count) == digest:
                offset = count
        elif self._preview is not None and isinstance(tensors, Pinned):
            offset = min(self._previewed, self._preview.confirmed(tensors))
        self.expect_preview(0)
        if transfer is None or transfer.tensors is not tensors:
            transfer = Transfer("download", self._instance, self._node, tensors.nbytes)
            transfer.reply, transfer.tensors = reply, tensors

        def progress(left: int) -> None:
            transfer.done = transfer.size - left

        connection, message = self._connection, protocol.encode_padded(reply)
        self._transfers.begin(transfer, connection)
        try:
            connection.send(message, None, segments.after(tensors.segments(), offset), (), progress)
            connection.await_delivery(transfer.began)
        except Broken:
            if not isinstance(tensors, Pinned):  # its memory goes back to the pool
                transfer.tensors = tensors.packed_copy()
            self._transfers.cut(transfer)
            raise
        except BaseException:
            self._transfers.end(transfer)
            raise
        self._transfers.end(transfer)
        return len(message)


def _sequence_of(request: protocol.Request) -> int:
    return getattr(request, "sequence", 0)
