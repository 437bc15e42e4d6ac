"""The client's side of large payloads: resuming one that was cut, and taking previews.

Both come down to a payload without its first bytes. The server says in its `Welcome` how much of an
upload it has, and the client says in its `Pull` how much of a download. A *preview* is the start of
the reply to a push, which the server sends while the push is still arriving. It goes into memory of
its own, and reaches the caller's arrays only as far as the real reply leaves those bytes out.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from ..._base.progress_bar import progress_bar
from ..._protocol import messages as protocol
from ..._transport import Broken, Connection, Deadline, Expired, segments
from ...errors import ProtocolError

_log = logging.getLogger("gradpool.client")


@dataclasses.dataclass(eq=False, kw_only=True)
class _Prefix(segments.Passage):
    """A download or a preview, whose first `done` bytes are in `memory`."""

    memory: Sequence[memoryview]


class ChannelTransfers:
    """Belongs to one `SocketChannel`, across its connections."""

    def __init__(self, server_name: str) -> None:
        self._name = server_name
        self.holds_something = False  # if not, small requests can pass this class by
        self.moved = 0  # bytes that cut transfers have kept, which shows that an outage is over
        self._uploaded: tuple[int, int] | None = None  # as in `Welcome`
        self._last_upload = (0, 0)  # the same, of the one that last resumed
        self._preview: _Prefix | None = None
        self._preview_bytes = 0  # the most that the last push's preview can have
        self._cut: tuple[protocol.Pull, int, _Prefix] | None = None  # with the version
        self._has_downloaded = False  # only the first download, of the model, shows a progress bar

    def connected(self, welcome: protocol.Welcome) -> None:
        self._uploaded, self._preview, self._preview_bytes = welcome.uploaded, None, 0
        self.holds_something = self._uploaded is not None or self._cut is not None

    def prepare(self, request: protocol.Request) -> None:
        """Has a resent pull ask for the rest of its reply. Call it before each request."""
        if self._cut is not None:
            pull, version, prefix = self._cut
            if pull is protocol.pull_of(request):
                pull.resume = version, prefix.done, segments.digest(prefix.memory, prefix.done)
            else:
                pull.resume = self._cut = None
        if isinstance(request, protocol.Contribute):
            self._preview, self._preview_bytes = None, 0
        if self._uploaded is not None and self._uploaded[0] != getattr(request, "sequence", 0):
            self._uploaded = None
        self.holds_something = bool(self._cut or self._uploaded or self._preview_bytes)

    def send(
        self,
        connection: Connection,
        request: protocol.Request,
        payload: Sequence[memoryview],
        deadline: Deadline,
    ) -> None:
        """Sends a request with what the server lacks of its payload."""
        upload = segments.Passage(size=sum(map(len, payload)))
        uploaded, self._uploaded = self._uploaded, None
        if uploaded is not None and 0 < uploaded[1] < upload.size:
            (sequence, upload.done), (last, before) = uploaded, self._last_upload
            self.moved += upload.done - (before if last == sequence else 0)
            self._last_upload = uploaded
        previews = isinstance(request, protocol.Contribute) and request.preview
        if previews:
            self._preview_bytes, self.holds_something = upload.size, True

        def read() -> None:
            if not isinstance(
                protocol.decode_reply(connection.receive(deadline)), protocol.PreviewPart
            ):
                raise Broken("the server answered in the middle of an upload")
            self.take_preview(connection, deadline)

        try:
            message = protocol.encode_padded(request)
            connection.send(message, deadline, payload, (), upload, read if previews else None)
        except (Broken, Expired) as error:
            self._report(error, "an upload to", upload)
            raise

    def take_preview(self, connection: Connection, deadline: Deadline) -> None:
        """Reads the payload of a `PreviewPart`."""
        if self._preview is None:
            memory = np.empty(self._preview_bytes, np.uint8).data
            self._preview = _Prefix(size=len(memory), memory=[memory])
        preview = self._preview
        if (end := preview.done + connection.payload_left) > preview.size:
            raise ProtocolError(f"{self._name} sent a preview that was not asked for")
        connection.receive_into([preview.memory[0][:end]], deadline, preview)

    def receive(
        self,
        connection: Connection,
        pull: protocol.Pull,
        version: int,
        target: Sequence[memoryview],
        deadline: Deadline,
    ) -> None:
        """Fills `target` with a reply's payload, and before it the bytes that came earlier."""
        size = sum(map(len, target))
        earlier = self._preview
        if self._cut is not None and self._cut[0] is pull:
            earlier = self._cut[2]
        if not 0 <= (skipped := size - connection.payload_left) <= (earlier.done if earlier else 0):
            raise ProtocolError(
                f"{self._name} sent {connection.payload_left} bytes of tensors, not {size}"
            )
        if earlier is not None:
            segments.copy_prefix(earlier.memory, target, skipped)
        self._cut, self._preview, self._preview_bytes, pull.resume = None, None, 0, None
        self.holds_something, prefix = False, _Prefix(size=size, done=skipped, memory=target)
        bar = progress_bar(f"Downloading from {self._name}", size, lambda: prefix.done)
        try:
            with contextlib.nullcontext() if self._has_downloaded else bar:
                connection.receive_into(target, deadline, prefix)
            self._has_downloaded = True
        except (Broken, Expired) as error:
            if isinstance(error, Broken):
                self._cut, self.holds_something = (pull, version, prefix), True
                self.moved += prefix.done - skipped if skipped else 0
            self._report(error, "a download from", prefix)
            raise

    def _report(self, error: Broken | Expired, what: str, passage: segments.Passage) -> None:
        """Says how far a transfer had come, or a slow link would look like a silent server."""
        transfer = f"{what} {self._name}"
        if isinstance(error, Expired):
            raise Expired(f"{transfer} had reached {passage.reached}") from None
        _log.warning("%s was cut at %s (%s); reconnecting", transfer, passage.reached, error)
