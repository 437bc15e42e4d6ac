"""A job's history: samples of its server's statistics, kept in bounded memory."""

import itertools
import math
import threading
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from .stats import MOST_WORKERS, StorageStats

MOST_SAMPLES = 720
MOST_BYTES = 4 << 20

# A worker is "away" between connections, and in no state before it joins or once it has left.
Attendance: TypeAlias = Literal["present", "awaited", "away", "lost"]


class WorkerNews(msgspec.Struct, array_like=True, gc=False):
    """What one worker told the server during a sample."""

    at: float
    steps: int  # its own if it counts any, and otherwise the server's version
    host: str
    spent: tuple[float, float, float]  # seconds of compute, transfer and wait since its last news
    report: dict[str, float | None]

    def then(self, later: "WorkerNews") -> "WorkerNews":
        """Both as one, with the later report and the time and steps that belong to it."""
        (a, b, c), (x, y, z) = self.spent, later.spent
        kept = later if later.report or not self.report else self
        return msgspec.structs.replace(kept, spent=(a + x, b + y, c + z))


class JobSample(msgspec.Struct, gc=False):
    """What happened in one span of time. Workers are named by id, and ranks as "host:pid"."""

    start: float
    end: float
    elastic: bool  # if so, the version and the rounds are the job's steps
    version: int
    rounds: int
    received: int  # bytes
    sent: int
    states: dict[str, Attendance]
    news: dict[str, WorkerNews]
    storage: StorageStats | None

    def then(self, later: "JobSample") -> "JobSample":
        """Both as one. No count is lost, and no loss of a worker."""
        shorter, longer = sorted((self, later), key=lambda each: each.end - each.start)
        lost = {name: state for name, state in shorter.states.items() if state == "lost"}
        news = self.news | later.news
        for name in self.news.keys() & later.news.keys():
            news[name] = self.news[name].then(later.news[name])
        return msgspec.structs.replace(
            later,
            start=self.start,
            rounds=self.rounds + later.rounds,
            received=self.received + later.received,
            sent=self.sent + later.sent,
            states=dict([*(shorter.states | longer.states | lost).items()][-MOST_WORKERS:]),
            news=dict([*news.items()][-MOST_WORKERS:]),
        )

    def shift(self, seconds: float) -> None:
        """Moves it to another clock."""
        self.start += seconds
        self.end += seconds
        for each in self.news.values():
            each.at += seconds


decode_sample = msgspec.msgpack.Decoder(JobSample).decode


class _PackedSample(NamedTuple):
    start: float
    end: float
    encoded: bytes


class History:
    """Samples in order of time. Thread-safe.

    When it is full, neighbours are merged, so it reaches back to its first sample, more coarsely
    with age. They are kept encoded, which makes the bound exact and hides them from Python's
    collector.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stored: list[_PackedSample] = []
        self._bytes = 0

    def add(self, sample: JobSample) -> None:
        with self._lock:
            stored = self._stored
            self._splice(len(stored), 0, sample)
            while len(stored) > (MOST_SAMPLES if self._bytes <= MOST_BYTES else 1):
                at = self._least_missed()
                first, second = (decode_sample(each.encoded) for each in stored[at : at + 2])
                self._splice(at, 2, first.then(second))

    def since(self, start: float) -> list[bytes]:
        """The encoded samples that begin then or later."""
        with self._lock:
            return [each.encoded for each in self._stored if each.start >= start]

    def _splice(self, at: int, count: int, sample: JobSample) -> None:
        new = _PackedSample(sample.start, sample.end, msgspec.msgpack.encode(sample))
        old = self._stored[at : at + count]
        self._bytes += len(new.encoded) - sum(len(each.encoded) for each in old)
        self._stored[at : at + count] = [new]

    def _least_missed(self) -> int:
        """Where the pair is that spans the least time for its age."""
        stored, now = self._stored, self._stored[-1].end
        costs = [
            (second.end - first.start) / math.sqrt(now - second.end + 1)
            for first, second in itertools.pairwise(stored)
        ]
        return costs.index(min(costs))
