"""The sockets of one track: moves a round's bytes, and tells a lost rank from a slow one.

Nothing here runs between collectives. A rank is gone only when the kernel ends its connection or it
says goodbye, so one that computes for an hour with the GIL held is merely awaited.
"""

import contextlib
import select
import threading
from collections.abc import Collection, Iterable
from time import monotonic
from typing import NamedTuple

from .. import errors
from .._base.checks import ClosedError
from .._base.forks import ProcessBound
from .._base.long_wait import LongWait
from .._base.wording import printable
from .._transport import Broken, Deadline, Expired
from . import messages
from .forming.links import RankLink
from .messages import RankGoodbye, named
from .streams import RankStream

_CHECK_SECONDS = 0.05  # between looks for lost ranks while a transfer waits
_GOODBYE_SECONDS = 1.0  # to send or receive a goodbye
# A rank that vanishes may have done its part of the collective first. So unless this rank is
# waiting for that one, it goes on until nothing has moved for this long.
_GRACE_SECONDS = 2.0


class _Departure(NamedTuple):
    """How another rank left the group."""

    goodbye: RankGoodbye | None  # None if it vanished: its connection just ended
    noticed: float  # when, by `monotonic`


class Network(ProcessBound):
    """One rank's links to the others, and its record of which of them have left, and why.

    The native `Exchange` calls `carry` and `check` during a collective. Any thread may call the
    other methods.
    """

    def __init__(self, rank: int, peers: dict[int, RankLink], timeout: float) -> None:
        super().__init__()
        self.call = "a collective"  # the one in progress
        self.completed = 0  # how many collectives this rank has finished
        self._rank = rank
        self._peers = peers
        self._streams = {r: RankStream(r, p.join_streams()) for r, p in peers.items() if p.streams}
        self.timeout = timeout
        self._lock = threading.RLock()  # reentrant, since a signal handler may close the group
        self._present = {r: peer.control for r, peer in peers.items() if peer.control}
        self._departed: dict[int, _Departure] = {}
        self._vanished: set[int] = set()  # ranks gone without a goodbye, as of the last check
        self._verdict: RankGoodbye | None = None  # why a collective failed, to tell the others
        self._moved = 0.0  # when a socket last made progress
        self._left = False
        # A collective's time counts from its first check, so that a quick one reads no clock.
        self._timed, self._began, self._long_wait = -1, 0.0, LongWait()

    def carry(self, transfers: list[tuple[int, list[memoryview], memoryview]]) -> None:
        """Sends each rank its buffers and fills its inbox, all at once so that none blocks."""
        poller = select.poll()
        waiting: dict[int, RankStream] = {}  # by the descriptors that they await
        ready = set()
        for rank, outgoing, inbox in transfers:
            self._streams[rank].begin(outgoing, inbox)
            ready.add(self._streams[rank])
        due = monotonic() + _CHECK_SECONDS
        while True:
            for stream in ready:
                for fd in stream.awaited:
                    poller.unregister(fd)
                    del waiting[fd]
                try:
                    stream.advance()
                except (OSError, EOFError):
                    raise self._cut_off(stream.rank) from None
                for fd, events in stream.awaited.items():
                    poller.register(fd, events)
                    waiting[fd] = stream
            if not waiting:
                return
            ready = {waiting[fd] for fd, _ in poller.poll(_CHECK_SECONDS * 1000)}
            now = monotonic()
            if ready:
                self._moved = now
            if now >= due:
                self._check(sorted({stream.rank for stream in waiting.values()}), ())
                due = now + _CHECK_SECONDS

    def check(self, awaited: list[int]) -> None:
        """Raises if the collective in progress cannot finish, or is out of time."""
        # An awaited rank that had vanished by the previous check is hopeless: the caller has looked
        # in its mailbox since, and found nothing.
        self._check(awaited, self._vanished.intersection(awaited))

    def lost(self, needed: Collection[int] = ()) -> errors.WorkerLostError | None:
        """The error for ranks that died, failed, or closed though `needed`. Never waits."""
        with self._lock:
            self._read_goodbyes()
            gone = [
                rank
                for rank, (goodbye, _) in self._departed.items()
                if not goodbye or goodbye.kind != "closed" or rank in needed
            ]
            return self._loss(gone) if gone else None

    def gone(self, ranks: Collection[int]) -> errors.WorkerLostError | None:
        """The error for these ranks, if every one of them has left. Never waits."""
        with self._lock:
            self._read_goodbyes()
            return self._loss(ranks) if ranks and self._departed.keys() >= set(ranks) else None

    def leave(self, error: BaseException | None = None) -> None:
        """Says goodbye, once, and ends the connections."""
        with self._lock:
            if self._left:
                return
            self._left = True
            if error is None:
                goodbye = RankGoodbye("closed")
            elif self._verdict is not None:
                goodbye = self._verdict
            elif isinstance(error, errors.WorkerLostError) and (
                loss := self.lost(error.worker_ids)
            ):
                goodbye = RankGoodbye("lost", str(loss), loss.worker_ids)
            else:
                goodbye = RankGoodbye("failed", messages.summary(error))
            goodbye.completed = self.completed
            deadline = Deadline(_GOODBYE_SECONDS)
            for connection in self._present.values():
                with contextlib.suppress(Broken, Expired):
                    messages.send(connection, goodbye, deadline)
            self._present.clear()
            for peer in self._peers.values():
                for each in peer.connections:
                    each.interrupt()

    def close(self) -> None:
        """Leaves and releases the descriptors. No collective may be in progress."""
        if self._inherited:
            return
        self.leave()
        for peer in self._peers.values():
            peer.close()

    def _check(self, awaited: list[int], hopeless: Collection[int]) -> None:
        """Raises if a rank that this collective needs has left, or `awaited` ranks are too late."""
        with self._lock:
            self._check_open()
            self._read_goodbyes()
            now = monotonic()
            if self._timed != self.completed:
                self._timed, self._began, self._long_wait = self.completed, now, LongWait()
            self._vanished = {r for r, each in self._departed.items() if each.goodbye is None}
            needed = list(hopeless)
            for rank, (goodbye, noticed) in self._departed.items():
                stalled = now - max(noticed, self._began, self._moved) > _GRACE_SECONDS
                if goodbye.completed <= self.completed if goodbye else stalled:
                    needed.append(rank)
            if needed:
                raise self._failure(needed)
            if awaited and now - self._began > self.timeout:
                reason = f"{self.call} timed out after {self.timeout:g} s, waiting for "
                self._verdict = RankGoodbye("timeout", reason + named(awaited), awaited)
                raise errors.TimeoutError(self._verdict.reason)
        if awaited and self._long_wait.is_due(waited := now - self._began):
            messages.log_wait(self._rank, waited, awaited, f"in {self.call}")

    def _check_open(self) -> None:
        if self._left:
            raise ClosedError(f"the group was closed during {self.call}")

    def _read_goodbyes(self, only: int | None = None, seconds: float = 0) -> None:
        """Records the ranks whose control connection has brought a goodbye, or has ended."""
        watched = {r: c for r, c in self._present.items() if only in (None, r)}
        for rank in messages.readable(watched, seconds) if watched else ():
            goodbye = None
            with contextlib.suppress(Broken, Expired, errors.ProtocolError):
                message = messages.receive(self._present.pop(rank), Deadline(_GOODBYE_SECONDS))
                goodbye = message if isinstance(message, RankGoodbye) else None
            self._departed[rank] = _Departure(goodbye, monotonic())

    def _cut_off(self, rank: int) -> errors.GradpoolError:
        """The error for a broken stream, whose goodbye may still be on its way."""
        with self._lock:
            self._check_open()
            self._read_goodbyes(rank, _GOODBYE_SECONDS)
            self._read_goodbyes()
            self._departed.setdefault(rank, _Departure(None, monotonic()))
            return self._failure([rank])

    def _failure(self, needed: list[int]) -> errors.GradpoolError:
        """The error that ends the collective, which this rank's goodbye will pass on."""
        gone = {*needed, *(rank for rank, each in self._departed.items() if not each.goodbye)}
        goodbyes = [self._departed[rank].goodbye for rank in sorted(gone)]
        first = goodbyes[0]
        if first and all(g and g.kind == "timeout" and self._rank not in g.ranks for g in goodbyes):
            self._verdict = RankGoodbye("timeout", printable(first.reason), first.ranks)
            return errors.TimeoutError(self._verdict.reason)
        loss = self._loss(gone)
        self._verdict = RankGoodbye("lost", str(loss), loss.worker_ids)
        return errors.WorkerLostError(f"{self.call} cannot finish: {loss}", loss.worker_ids)

    def _loss(self, gone: Iterable[int]) -> errors.WorkerLostError:
        """The error for ranks that are gone. One that left over another's loss names that other."""
        reasons: dict[int, str] = {}
        for rank in sorted(gone):
            goodbye = self._departed[rank].goodbye
            if goodbye is None:
                reasons[rank] = f"rank {rank} died, or its connection was cut"
            elif goodbye.kind == "lost" and self._rank not in goodbye.ranks and goodbye.ranks:
                for cause in goodbye.ranks:
                    reasons.setdefault(cause, printable(goodbye.reason))
            elif goodbye.kind == "closed":
                reasons[rank] = (
                    f"rank {rank} has closed the group or exited (if it just ran out of data, "
                    "it must first join() or close() its optimizer, as `with` does)"
                )
            else:
                reasons[rank] = f"rank {rank} left after {printable(goodbye.reason)}"
        return errors.WorkerLostError("; ".join(list(dict.fromkeys(reasons.values()))[:8]), reasons)
