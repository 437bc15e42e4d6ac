"""Keeps a server's history by reading its statistics now and then, off the path of a step."""

import threading
import time
from collections.abc import Callable, Mapping

from .._base.stopwatch import KINDS, Spent
from .._protocol.history import Attendance, History, JobSample, WorkerNews
from .._protocol.stats import (
    ElasticEvent,
    ElasticMember,
    ElasticStats,
    ParameterServerStats,
    StorageStats,
)

_SHARE = 0.005  # of a core at most, so that a server with hundreds of workers is sampled less often
_LOST_SECONDS = 3600.0  # for which a lost rank is shown


class Sampler:
    """Thread-safe. The clock of its `history` is `time.monotonic`."""

    def __init__(self) -> None:
        self.history = History()
        self._lock = threading.Lock()  # a server may have several endpoints
        self._last: tuple[float, ParameterServerStats] | None = None
        self._due = 0.0

    def tick(self, read: Callable[[], ParameterServerStats]) -> None:
        with self._lock:
            if time.monotonic() < self._due:
                return
            began, after, end = time.thread_time(), read(), time.monotonic()
            # A standby only keeps up, so that its first sample has the pushes that waited for it.
            if self._last is not None and not (after.storage and after.storage.standing_by):
                self.history.add(sample_between(self._last[1], after, self._last[0], end))
            self._last, self._due = (end, after), end + (time.thread_time() - began) / _SHARE


def sample_between(
    before: ParameterServerStats, after: ParameterServerStats, start: float, end: float
) -> JobSample:
    """What happened between two readings. A server with no model shows its elastic job."""
    if after.elastic is not None and not after.num_parameters:
        standby = None if after.storage is None else after.storage.standby
        return _of_ranks(before.elastic, after.elastic, start, end, standby)
    earlier = {each.worker_id: each for each in before.workers}
    awaited = after.waiting_for if after.pending_updates else []
    states: dict[str, Attendance] = dict.fromkeys(map(str, awaited), "awaited")
    news = {}
    for worker in after.workers:
        name, was = str(worker.worker_id), earlier.get(worker.worker_id)
        pushed = worker.updates > (was.updates if was else 0)
        if worker.state == "lost":
            states[name] = "lost"
        elif worker.state != "left":
            states.setdefault(name, "present" if worker.state == "connected" or pushed else "away")
        if pushed or (was and worker.timings != was.timings):
            news[name] = WorkerNews(
                end - (worker.seconds_since_update or 0.0) if pushed else end,
                after.current_version if worker.steps is None else worker.steps,
                worker.host or "",
                _spent(was.timings if was else {}, worker.timings),
                worker.report if pushed else {},
            )
    # A model that a worker hands back raises the version without any round.
    most = before.pending_updates + after.total_pushes - before.total_pushes
    return JobSample(
        start,
        end,
        elastic=False,
        version=after.current_version,
        rounds=max(min(after.current_version - before.current_version, most), 0),
        received=max(after.bytes_received - before.bytes_received, 0),
        sent=max(after.bytes_sent - before.bytes_sent, 0),
        states=states,
        news=news,
        storage=after.storage,
    )


def _of_ranks(
    before: ElasticStats | None, after: ElasticStats, start: float, end: float, standby: str | None
) -> JobSample:
    # A rank's counts begin with its second reading, since it may be older than this server.
    earlier = {_name(each): each for each in before.members if each.pid} if before else {}
    news, sent = {}, 0
    for rank in after.members:
        if was := earlier.get(name := _name(rank)):
            report = rank.report if rank.steps != was.steps else {}
            spent = _spent(was.timings, rank.timings)
            news[name] = WorkerNews(end, rank.steps, rank.host, spent, report)
            sent += max(rank.bytes_sent - was.bytes_sent, 0)

    fates = {_name(event): event for event in after.events if event.seconds_ago < _LOST_SECONDS}
    states: dict[str, Attendance] = {n: "lost" for n, e in fates.items() if e.what == "lost"}
    # No server sees their rounds. A rank is awaited if another waits much, and it hardly does.
    longest = max((each.spent[2] for each in news.values()), default=0.0)
    for rank in after.members:
        told = news.get(name := _name(rank))
        holds_up = told and longest > (end - start) / 4 and told.spent[2] < longest / 4
        states[name] = "lost" if rank.state == "lost" else "awaited" if holds_up else "present"
    states.pop(":0", None)  # has not reported to this run of the server
    rounds = max(after.steps - before.steps, 0) if before and earlier else 0
    storage = StorageStats(
        journal=False,
        saved_version=after.saved_steps,
        seconds_since_save=after.seconds_since_save,
        standby=standby,
    )
    return JobSample(start, end, True, after.steps, rounds, 0, sent, states, news, storage)


def _name(rank: ElasticMember | ElasticEvent) -> str:
    return f"{rank.host}:{rank.pid}"


def _spent(before: Mapping[str, float], after: Mapping[str, float]) -> Spent:
    compute, transfer, wait = (max(after.get(k, 0.0) - before.get(k, 0.0), 0.0) for k in KINDS)
    return compute, transfer, wait
