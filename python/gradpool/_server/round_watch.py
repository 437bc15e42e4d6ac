"""A record of every round, handed to a callback on a thread of its own."""

import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable

from .._base.closing import Closing
from .._base.forks import ProcessBound
from .machine.records import Contribution

_log = logging.getLogger("gradpool.server")

_MOST_QUEUED = 1 << 18  # contributions, accepted or refused, that wait for a slow callback


@dataclasses.dataclass(frozen=True)
class ContributionRecord:
    """One contribution. What the server never learned of a refused one is None."""

    node_id: int | None
    weight: float | None
    staleness: int | None
    refused: str | None = None
    """The reason, or None if it was accepted."""


@dataclasses.dataclass(frozen=True)
class RoundRecord:
    """One round."""

    time: float
    """When it closed, in seconds since the epoch."""
    version: int | None
    """The version that it made. None for the refusals that came after a watch's last round."""
    contributions: list[ContributionRecord]
    """The accepted ones in node order, then those refused since the round before."""
    missed: int = 0
    """The contributions left out since the record before, because the callback fell behind."""


class RoundFeed:
    """The queue of records between a server and one callback.

    The server only adds to it, with its lock held, so a slow callback cannot stall the server.
    """

    def __init__(self) -> None:
        self._records: queue.SimpleQueue[RoundRecord | None] = queue.SimpleQueue()
        self._refusals: list[ContributionRecord] = []
        self._queued = self._delivered = self._missed = 0  # each has one writer

    def note_refusal(self, refusal: ContributionRecord) -> None:
        if len(self._refusals) < _MOST_QUEUED:
            self._refusals.append(refusal)
        else:
            self._missed += 1

    def note_round(self, version: int, contributions: Iterable[Contribution]) -> None:
        accepted = [ContributionRecord(c.node, c.weight, c.staleness) for c in contributions]
        listed, self._refusals = accepted + self._refusals, []
        if self._queued - self._delivered < _MOST_QUEUED:
            self._queued += len(listed)
            self._records.put(RoundRecord(time.time(), version, listed, self._missed))
            self._missed = 0
        else:
            self._missed += len(listed)

    def end(self) -> None:
        """Follows the last `note_round`."""
        if self._refusals or self._missed:
            self._records.put(RoundRecord(time.time(), None, self._refusals, self._missed))
        self._records.put(None)

    def deliver(self, callback: Callable[[RoundRecord], object]) -> None:
        """Hands over each record as it comes, until the end."""
        while (record := self._records.get()) is not None:
            self._delivered += len(record.contributions)
            try:
                callback(record)
            except Exception:
                _log.exception("the callback for round %s failed", record.version)


class RoundWatch(ProcessBound, Closing):
    """What `ParameterServer.watch_rounds` returns: the thread that calls the callback."""

    def __init__(
        self,
        callback: Callable[[RoundRecord], object],
        observe: Callable[[RoundFeed, bool], None],
    ) -> None:
        super().__init__()
        self._feed = RoundFeed()
        self._observe = observe
        self._closed = False
        self._thread = threading.Thread(
            target=self._feed.deliver, args=(callback,), name="gradpool-rounds", daemon=True
        )
        self._thread.start()
        observe(self._feed, True)

    def close(self) -> None:
        """Stops watching, and returns once the callback has had every record."""
        if self._inherited or self._closed:
            return
        self._closed = True
        self._observe(self._feed, False)
        self._feed.end()
        if threading.current_thread() is not self._thread:
            self._thread.join()
