"""The large payloads that are on their way to or from a server, in one table.

A transfer whose connection breaks is kept for a while. Its client resumes by sending the request
again, and the payload then lacks the bytes that have already arrived. Uploads take turns within a
budget of memory, and cut transfers are kept within another of the same size.
"""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import ClassVar, Literal

from ..._native import Pinned, Tensors
from ..._protocol import messages as protocol
from ..._protocol.stats import TransferStats
from ..._transport import Broken, Connection, segments
from ..machine.payloads import Push, Staged
from ..machine.state import ServerState

_log = logging.getLogger("gradpool.server")

_BUDGET_BYTES = 256 << 20
_ALWAYS_ROOM_FOR = 2  # so that one upload can overlap another's commit, however large
_STALL_SECONDS = 0.5  # an upload that moves under a megabyte in this time holds nobody up
_KEPT_SECONDS = 60.0  # how long a cut transfer waits for its client
_HANDOVER_SECONDS = 2.0  # for the old connection's thread to let go of it
_LONG_SECONDS = 10.0  # a transfer is logged at this age, and again each time its age has doubled
_REPORTED = 256


@dataclasses.dataclass(eq=False, kw_only=True)
class Transfer(segments.Passage):
    """One large payload. Only the thread of its `connection` changes it."""

    direction: ClassVar[Literal["upload", "download"]]
    client: protocol.Hello  # on the last connection that carried it
    connection: Connection | None = None  # None while it is cut
    state: Literal["queued", "moving", "cut"] = "moving"
    began: float = dataclasses.field(default_factory=monotonic)
    cut_at: float = 0.0
    cuts: int = 0
    held_anyway: bool = False  # by the open round, so it is outside the budgets
    superseded: bool = False  # its client has made a newer connection
    logged_at: float = 0.0  # its age then

    def supersede(self) -> None:
        if (connection := self.connection) is not None:
            self.superseded = True
            connection.interrupt()

    def __str__(self) -> str:
        way = "upload from" if self.direction == "upload" else "download to"
        who = "a client" if self.client.node is None else f"worker {self.client.node}"
        return f"the {way} {who}, at {self.reached},"


@dataclasses.dataclass(eq=False, kw_only=True)
class Upload(Transfer):
    direction = "upload"
    sequence: int
    staged: Staged | None = None
    draft: Push | None = None  # what it will be, if it holds plain gradients
    # It counts against the budget until then. One that stalls keeps just the pages it has filled.
    alive_until: float = 0.0

    def advance(self, count: int) -> None:
        self.done += count
        if self.done % segments.LARGE_BYTES < count:  # another megabyte is complete
            self.alive_until = monotonic() + _STALL_SECONDS


@dataclasses.dataclass(eq=False, kw_only=True)
class Download(Transfer):
    direction = "download"
    reply: protocol.Parameters
    tensors: Tensors


class Transfers:
    """At most one for each client, in the order in which they began or resumed. Thread-safe."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._changed = threading.Condition()
        self._by_client: dict[bytes, Transfer] = {}

    def current(self) -> list[Transfer]:
        return list(self._by_client.copy().values())

    def uploads(self) -> list[Upload]:
        return [each for each in self.current() if isinstance(each, Upload)]

    # Moving

    def new_upload(self, client: protocol.Hello, request: protocol.Request, size: int) -> Upload:
        held = isinstance(request, protocol.Contribute) and self._round_will_hold(client.node)
        sequence = getattr(request, "sequence", 0)
        return Upload(client=client, size=size, sequence=sequence, held_anyway=held)

    def receive(
        self,
        upload: Upload,
        connection: Connection,
        stage: Callable[[], tuple[Staged, Push | None]],
        meanwhile: Callable[[], None] | None,
    ) -> Staged:
        """Takes the frame's payload as the end of an upload, in its turn.

        `stage` finds memory for it and drafts it. `meanwhile` is called after each read.
        """
        upload.done = upload.size - connection.payload_left
        upload.state = "moving" if upload.held_anyway else "queued"
        with self._carrying(upload, connection):
            self._await_turn(upload)
            if upload.staged is None:
                upload.staged, upload.draft = stage()
            connection.receive_into(upload.staged.tensors.segments(), None, upload, meanwhile)
        staged, upload.staged = upload.staged, None  # a preview may still refer to the upload
        return staged

    def send(self, download: Download, connection: Connection) -> int:
        """Sends a reply without the bytes that are done. Returns the size of its message."""
        message, tensors = protocol.encode_padded(download.reply), download.tensors
        download.state = "moving"
        with self._carrying(download, connection):
            try:
                connection.send(message, None, tensors.segments(), (), download)
                connection.await_delivery(download.began)
            except Broken:
                if not isinstance(tensors, Pinned):  # its memory goes back to the pool
                    download.tensors = tensors.packed_copy()
                raise
        return len(message)

    @contextlib.contextmanager
    def _carrying(self, transfer: Transfer, connection: Connection) -> Iterator[None]:
        """Has a transfer in the table while it moves, and leaves it there if it is cut."""
        with self._changed:
            if (other := self._by_client.get(transfer.client.instance)) is not None:
                if other.client.attempt > transfer.client.attempt:
                    raise Broken("the client has made a newer connection")
                other.supersede()
                self._end(other)
            transfer.connection, transfer.superseded = connection, False
            self._by_client[transfer.client.instance] = transfer
        try:
            yield
        except BaseException as error:
            (self._keep if isinstance(error, Broken) and transfer.done else self._end)(transfer)
            raise
        self._end(transfer)

    def _await_turn(self, upload: Upload) -> None:
        """Waits for room in the budget, first come first served."""
        with self._changed:
            while upload.state == "queued":
                if upload.superseded:
                    raise Broken("the client has made a newer connection")
                now, uploads = monotonic(), [u for u in self.uploads() if not u.held_anyway]
                is_next = upload is next(each for each in uploads if each.state == "queued")
                moving = [u.size for u in uploads if u.state == "moving" and u.alive_until > now]
                if is_next and _within_budget([*moving, upload.size]):
                    upload.state, upload.alive_until = "moving", now + _STALL_SECONDS
                    self._changed.notify_all()
                else:
                    self._changed.wait(_STALL_SECONDS / (4 if is_next else 1))

    def _round_will_hold(self, node: int | None) -> bool:
        """Whether the open round will keep this node's push until it closes, whenever it comes."""
        settings, rounds = self._state.settings, self._state.rounds
        others = [each.client.node for each in self.current() if each.held_anyway]
        if not settings.deterministic or settings.quorum == 1 or node is None or node in others:
            return False
        room = (settings.quorum or math.inf) - len(rounds.pending) - len(others)
        return room > 0 and node not in rounds.contributors

    def _end(self, transfer: Transfer) -> None:
        """Forgets a transfer that is complete, or that nobody will resume."""
        with self._changed:
            if self._by_client.get(transfer.client.instance) is transfer:
                del self._by_client[transfer.client.instance]
            self._changed.notify_all()

    # Resuming

    def _keep(self, transfer: Transfer) -> None:
        """Keeps a transfer whose connection broke, at the expense of older ones if need be."""
        _log.info("%s was cut", transfer)
        with self._changed:
            transfer.connection, transfer.state, transfer.cut_at = None, "cut", monotonic()
            transfer.cuts += 1
            kept = [each for each in self.current() if each.state == "cut" and not each.held_anyway]
            kept.sort(key=lambda each: each.cut_at)
            while not _within_budget(_memory_of(kept)):
                self._end(kept.pop(0))
            self._changed.notify_all()

    def take_over(self, client: protocol.Hello) -> Transfer | None:
        """The cut transfer of a client that has just connected, if it has one.

        The server may not have noticed yet that the old connection is dead, so this ends it.
        """
        with self._changed:
            own = self._by_client.get(client.instance)
            for other in self.current():  # a worker's earlier process will not be back
                same_worker = client.node is not None and other.client.node == client.node
                if same_worker and other is not own and other.state == "cut":
                    self._end(other)
            if own is None:
                return None
            own.supersede()
            self._changed.wait_for(
                lambda: own.state == "cut" or client.instance not in self._by_client,
                _HANDOVER_SECONDS,
            )
            return own if own.state == "cut" else None

    def claim(self, client: protocol.Hello, request: protocol.Request) -> Transfer | None:
        """Takes a client's cut transfer from the table. Returns it if `request` resumes it."""
        with self._changed:
            if (kept := self._by_client.get(client.instance)) is None or kept.state != "cut":
                return None
            self._end(kept)
        kept.client, pull = client, protocol.pull_of(request)
        if isinstance(kept, Download) and pull is not None and pull.resume is not None:
            return kept if kept.reply.version == pull.resume[0] else None
        is_resent = isinstance(kept, Upload) and kept.sequence == getattr(request, "sequence", 0)
        return kept if is_resent else None

    # Housekeeping

    def sweep(self, everything: bool = False) -> None:
        """Logs the long transfers, and forgets those that were cut long ago."""
        now = monotonic()
        with self._changed:
            for transfer in self.current():
                age = now - transfer.began
                if transfer.state == "cut":
                    if everything or now > transfer.cut_at + _KEPT_SECONDS:
                        self._end(transfer)
                elif age >= max(2 * transfer.logged_at, _LONG_SECONDS):
                    transfer.logged_at = age
                    doing = "waited for memory" if transfer.state == "queued" else "taken"
                    _log.info("%s has %s %.0f s so far", transfer, doing, age)

    def report(self) -> list[TransferStats]:
        """The oldest ones."""
        now = monotonic()
        return [
            TransferStats(
                worker_id=each.client.node,
                direction=each.direction,
                state=each.state,
                bytes_done=each.done,
                bytes_total=each.size,
                seconds=now - each.began,
                cuts=each.cuts,
            )
            for each in sorted(self.current(), key=lambda each: each.began)[:_REPORTED]
        ]


def _within_budget(sizes: list[int]) -> bool:
    """Whether payloads of these sizes may be in memory together."""
    return len(sizes) <= _ALWAYS_ROOM_FOR or sum(sizes) <= _BUDGET_BYTES


def _memory_of(transfers: list[Transfer]) -> list[int]:
    """The sizes of what these keep alive. Downloads of one version share it."""
    sizes: dict[object, int] = {}
    for each in transfers:
        tensors = each.tensors if isinstance(each, Download) else None
        sizes[tensors.version if isinstance(tensors, Pinned) else each] = each.size
    return list(sizes.values())
