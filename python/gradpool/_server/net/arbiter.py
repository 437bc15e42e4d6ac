"""Decides which ranks belong to an elastic job. No tensor passes through it.

It alone makes generations, and makes the next only when every member of the current one has given
that up or is gone. A step needs all the members of a generation, so two halves of a partition
cannot both go on. It saves nothing: after a restart it learns the generation from the members.
"""

import collections
import dataclasses
import logging
import secrets
import threading
from collections.abc import Callable
from time import monotonic
from typing import Literal

import msgspec

from ..._base import limits
from ..._base.stopwatch import by_kind
from ..._base.wording import printable
from ..._protocol.elastic import Generation, JobView, RankReport
from ..._protocol.messages import decode_report
from ..._protocol.pulse import finite
from ..._protocol.stats import ElasticEvent, ElasticMember, ElasticStats
from ..._transport import Connection, is_loopback
from ..machine.job import other_job
from .vetting import Check, checks_for

_log = logging.getLogger("gradpool.elastic")

# After a start, how long the members of an earlier run get to report before a job may be founded.
# It is also how long the last members get to reconnect before their job counts as dead.
GRACE_SECONDS = 3.0
_EVENTS_KEPT = 100
_JOBS_REMEMBERED = 100


@dataclasses.dataclass
class _Contact:
    """A rank's latest report."""

    report: RankReport
    heard: float
    connection: object | None  # that brought it; None once that has ended
    refusal: str = ""
    unreachable: bool = False  # which is why it is refused


class Arbiter:
    """One server's elastic job. Thread-safe.

    Attributes:
        founders: How many ranks a job waits for to begin, if that is more than their `min_size`.
        grace: See `GRACE_SECONDS`. A launcher that knows of no earlier run sets it to 0.
    """

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.founders = 1
        self.grace = GRACE_SECONDS
        self._clock = clock
        self._lock = threading.Lock()
        self._started = clock()
        self._contacts: dict[str, _Contact] = {}  # members and applicants, oldest first
        self._unvetted: set[str] = set()  # the newcomers that wait for a probe
        self._current: Generation | None = None
        self._learnt = self._started  # when `_current` was made, or taken from a report
        self._founded = False  # whether some rank has held the job's model
        self._finished = False
        self._steps = 0
        self._name = ""  # the first that an admitted rank gave
        self._rank_zero_lost_at: int | None = None  # in steps
        self._saved: tuple[int, float] | None = None  # the last checkpoint's steps, and its time
        self._launcher: object | None = None  # the connection that set `founders`
        self._past_jobs: collections.deque[str] = collections.deque(maxlen=_JOBS_REMEMBERED)
        self._finished_jobs: collections.deque[str] = collections.deque(maxlen=_JOBS_REMEMBERED)
        self._events: collections.deque[tuple[float, ElasticEvent]]
        self._events = collections.deque(maxlen=_EVENTS_KEPT)

    def serve(self, connection: Connection, report: RankReport) -> None:
        """Answers a rank's reports, of which this is the first, until it hangs up."""
        try:
            while True:
                connection.send(msgspec.msgpack.encode(self.hear(report, connection)), None)
                report = decode_report(connection.receive(None))
        finally:
            self.hung_up(connection)

    def expect(self, ranks: int, first: bool, launcher: object) -> None:
        """Sets `founders` until the next generation, or until `stop_expecting`."""
        with self._lock:
            if first:
                self.founders, self._launcher = ranks, launcher
            elif launcher is self._launcher:
                self.founders = min(self.founders, ranks)

    def stop_expecting(self, launcher: object) -> None:
        """Takes no lock, since every client's closing calls it, perhaps from a signal handler."""
        if launcher is self._launcher:
            self.founders, self._launcher = 1, None

    def hear(self, report: RankReport, connection: object) -> JobView:
        with self._lock:
            now = self._clock()
            contact = self._contacts.setdefault(report.id, _Contact(report, now, connection))
            contact.report, contact.heard, contact.connection = report, now, connection
            self._learn_from(report, now)
            if (saved := report.saved) and (self._saved is None or saved[0] > self._saved[0]):
                self._saved = saved[0], now - saved[1]
            if report.farewell is not None:
                self._take_farewell(contact, now)
                return JobView()
            # It would train the end of that job again, or bring its weights to the next one.
            if report.generation is not None and report.generation.job in self._finished_jobs:
                contact.refusal = "the elastic job has finished without this rank"
            if self._is_stranger(report):
                contact.refusal = other_job(self._name, report.name)
            checks = self._vet_newcomers(now)
            waiting_for = self._advance(now) if report.application is not None else ""
            view = self._view_for(contact, now, waiting_for)
            view.probes = {c.target.id: c.address for c in checks if c.prober is report}
            view.probed = any(check.target is report for check in checks)
            return view

    def hung_up(self, connection: object) -> None:
        with self._lock:
            for id, contact in list(self._contacts.items()):
                if contact.connection is connection:
                    contact.connection, contact.heard = None, self._clock()
                    if id not in self._members:
                        del self._contacts[id]

    def stats(self) -> ElasticStats | None:
        """None if this server has never held an elastic job, and no rank is waiting for one."""
        with self._lock:
            now = self._clock()
            waiting = len(self._newcomers(now))
            if self._current is None and not self._finished and not waiting:
                return None
            members = [
                _member(rank, contact, "connected" if self._is_present(id, now) else "lost")
                for rank, id in enumerate(self._members)
                if not (contact := self._contacts.get(id)) or not contact.report.farewell
            ]
            return ElasticStats(
                generation=self._current.number if self._current else 0,
                steps=self._steps,
                finished=self._finished,
                members=members,
                waiting=waiting,
                events=[dataclasses.replace(e, seconds_ago=now - at) for at, e in self._events],
                lost_rank_zero=self._rank_zero_lost_at == self._steps,
                saved_steps=None if self._saved is None else self._saved[0],
                seconds_since_save=None if self._saved is None else now - self._saved[1],
            )

    @property
    def _members(self) -> list[str]:
        return self._current.members if self._current else []

    def _is_stranger(self, report: RankReport) -> bool:
        return bool(self._name) and report.name not in ("", self._name)

    def _learn_from(self, report: RankReport, now: float) -> None:
        """Takes the job's position from a member, and its generation if this server missed that."""
        theirs, ours = report.generation, self._current
        if theirs is None or theirs.job in self._past_jobs:
            return
        if ours is None:
            missed = True
        elif ours.job == theirs.job:
            missed = theirs.number > ours.number
        else:  # newcomers founded a job while this one's members were slow to report
            missed = report.standing == "member" and report.steps > self._steps
        if missed:
            if ours is not None and ours.job != theirs.job:
                self._past_jobs.append(ours.job)
            self._current, self._learnt, self._finished = theirs, now, False
            self._founded, self._steps, self._name = True, 0, report.name
        if theirs == self._current and report.standing == "member":
            self._founded, self._steps = True, max(self._steps, report.steps)
            self._name = self._name or report.name

    def _take_farewell(self, contact: _Contact, now: float) -> None:
        report, current = contact.report, self._current
        if current is None or report.generation != current:
            return
        if report.farewell == "left":
            self._note(now, "left", contact)
            return
        for id in current.members:
            self._note(now, "left", self._contacts.pop(id, None))
        for waiting in self._newcomers(now):
            waiting.refusal = "the elastic job finished before this rank could be admitted"
        self._past_jobs.append(current.job)
        self._finished_jobs.append(current.job)
        self._current, self._finished = None, True

    def _advance(self, now: float) -> str:
        """Makes the next generation if it is due. Otherwise returns what it waits for."""
        if now < self._started + self.grace:
            return "the members of an earlier run of the server to report"
        staying = [self._contacts[id] for id in self._members if self._has_applied(id, now)]
        if busy := sum(self._is_at_work(id, now) for id in self._members):
            return f"{busy} of the job's members to reach the end of a step"
        holders = [contact for contact in staying if contact.report.standing == "member"]
        wishes = [contact.report.application for contact in holders if contact.report.application]
        admits = all(wish.admits for wish in wishes)
        applicants = (staying + (self._admissible(now) if admits else []))[: limits.RANKS]
        if self._current is None and self._finished:
            for contact in applicants:
                if contact.report.replacement:
                    contact.refusal = "the elastic job has finished, so it needs no replacement"
            applicants = [contact for contact in applicants if not contact.refusal]
        name = self._name or next((c.report.name for c in applicants if c.report.name), "")
        applicants = [contact for contact in applicants if contact.report.name in ("", name)]
        if not applicants:
            return "a probe of its port" if self._unvetted else "a rank"
        all_died = self._current is not None and self._founded and not holders
        if all_died and self._may_come_back(now):
            return "the job's members, which have fallen silent"
        needed = max(1 if holders else self.founders, *(c.report.min_size for c in applicants))
        if len(applicants) < needed and admits and not any(wish.closing for wish in wishes):
            return f"{needed} ranks, of which {len(applicants)} are there"

        def claim(contact: _Contact) -> tuple[bool, int, bool, bool]:
            """The greatest claim is rank 0's. A returning rank's steps may be another history's."""
            report, holds = contact.report, any(contact is each for each in holders)
            edited = report.application is not None and report.application.edited
            return holds or report.standing == "new" or not holders, report.steps, edited, holds

        first = max(applicants, key=claim)
        if all_died:
            _log.warning(
                "every rank of the elastic job has died, at step %d or later; it begins again from "
                "step %d",
                self._steps,
                first.report.steps,
            )
        self._name = name
        self._begin([first, *(each for each in applicants if each is not first)], all_died, now)
        return ""

    def _begin(self, ranks: list[_Contact], anew: bool, now: float) -> None:
        """Replaces the current generation with one of these ranks.

        A job that begins `anew` gets another id. If a member of the old one proves to be alive and
        further on, `_learn_from` then goes back to that.
        """
        previous, ids = None if anew else self._current, [contact.report.id for contact in ranks]
        first, *others = [contact.report.address for contact in ranks]
        wish = ranks[0].report.application
        self.founders = 1
        for id in self._members:
            if id not in ids:
                gone = self._contacts.pop(id, None)
                if gone is None or gone.report.farewell is None:
                    self._note(now, "lost", gone)
                    # A successor that is still in a step or an evaluation does all that follows.
                    if id == self._members[0] and wish and wish.admits:
                        self._rank_zero_lost_at = ranks[0].report.steps
        if previous is None:
            self._rank_zero_lost_at = self._saved = None
            self._founded, self._finished, self._steps = False, False, ranks[0].report.steps
        for contact in ranks:
            if contact.report.id not in self._members:
                self._note(now, "joined", contact)
        self._steps = ranks[0].report.steps
        # A rank that reaches this server by loopback knows no address that the others could use.
        hidden = is_loopback(first.host) and not all(is_loopback(each.host) for each in others)
        self._learnt = now
        self._current = Generation(
            job=previous.job if previous else secrets.token_hex(8),
            number=previous.number + 1 if previous else 1,
            key=secrets.token_hex(32),
            members=ids,
            ip="" if hidden else first.host,
            port=first.port,
        )

    def _view_for(self, contact: _Contact, now: float, waiting_for: str) -> JobView:
        report = contact.report
        if report.id not in self._members:
            excluded = report.generation is not None and report.generation != self._current
            # The last ranks of a job that has just finished are left to close in peace.
            excluded &= self._current is not None or report.application is not None
            return JobView(
                excluded=excluded,
                waiting_for=waiting_for,
                refusal=contact.refusal,
                misfit=self._is_stranger(report) or contact.unreachable,
            )
        return JobView(
            generation=self._current,
            newcomers=bool(self._admissible(now)),
            broken=not all(self._is_at_work(id, now) for id in self._members),
            waiting_for=waiting_for,
            refusal=contact.refusal,
        )

    def _is_present(self, id: str, now: float) -> bool:
        contact = self._contacts.get(id)
        if contact is None:  # a member that has yet to report to this run of the server
            patience = [each.report.lost_after for each in self._contacts.values()]
            return now < self._learnt + max([GRACE_SECONDS, *patience])
        silent = now > contact.heard + contact.report.lost_after
        return contact.connection is not None and not silent and not contact.report.farewell

    def _has_applied(self, id: str, now: float) -> bool:
        """Whether a member has given the current generation up, and wants a place in the next."""
        contact = self._contacts.get(id)
        return (
            contact is not None
            and contact.report.application is not None
            and contact.report.generation == self._current
            and not contact.refusal
            and self._is_present(id, now)
        )

    def _is_at_work(self, id: str, now: float) -> bool:
        """Whether a member is still at work in the current generation."""
        contact = self._contacts.get(id)
        refused = contact is not None and contact.refusal
        return self._is_present(id, now) and not self._has_applied(id, now) and not refused

    def _may_come_back(self, now: float) -> bool:
        """Whether a member that holds the model may be only suspended, or reconnecting."""
        return any(
            (contact := self._contacts.get(id)) is not None
            and contact.report.standing == "member"
            and contact.report.farewell is None
            and (contact.connection is not None or now < contact.heard + self.grace)
            for id in self._members
        )

    def _newcomers(self, now: float) -> list[_Contact]:
        members = set(self._members)
        return [
            contact
            for id, contact in self._contacts.items()
            if id not in members
            and contact.report.application is not None
            and not contact.report.application.closing
            and not contact.refusal
            and self._is_present(id, now)
        ]

    def _vet_newcomers(self, now: float) -> list[Check]:
        """Refuses those that have failed a check. Returns the checks that the ranks are to make."""
        newcomers, wanted = [each.report for each in self._newcomers(now)], []
        members = (self._contacts.get(id) for id in self._members if self._is_present(id, now))
        self._unvetted = set()
        for id, checks in checks_for(newcomers, (each.report for each in members if each)).items():
            contact = self._contacts[id]
            if failed := [check for check in checks if check.result]:
                contact.refusal, contact.unreachable = failed[0].refusal(contact.report), True
                _log.warning("elastic job: told a newcomer that %s", contact.refusal)
            elif any(check.result is None for check in checks):
                self._unvetted.add(id)
            wanted += [check for check in checks if check.target.answers]
        return wanted

    def _admissible(self, now: float) -> list[_Contact]:
        """The vetted newcomers, less those whose `min_size` would halt a job that has members."""
        newcomers = [each for each in self._newcomers(now) if each.report.id not in self._unvetted]
        members = sum(self._is_present(id, now) for id in self._members) if newcomers else 0
        newcomers.sort(key=lambda contact: contact.report.min_size)
        while members and newcomers and newcomers[-1].report.min_size > members + len(newcomers):
            newcomers.pop()
        return newcomers

    def _note(
        self, now: float, what: Literal["joined", "left", "lost"], contact: _Contact | None
    ) -> None:
        host, pid = (contact.report.host, contact.report.pid) if contact else ("", 0)
        _log.info(
            "elastic job, step %d: process %d on %s %s", self._steps, pid, printable(host), what
        )
        event = ElasticEvent(what=what, host=host, pid=pid, steps=self._steps, seconds_ago=0.0)
        self._events.append((now, event))


def _member(
    rank: int, contact: _Contact | None, state: Literal["connected", "lost"]
) -> ElasticMember:
    if contact is None:
        return ElasticMember(rank=rank, host="", pid=0, steps=0, state=state)
    report, pulse = contact.report, contact.report.pulse
    return ElasticMember(
        rank=rank,
        host=report.host,
        pid=report.pid,
        steps=report.steps,
        state=state,
        report={} if pulse is None else finite(pulse.report),
        timings={} if pulse is None else by_kind(pulse.spent),
        bytes_sent=report.bytes_sent,
    )
