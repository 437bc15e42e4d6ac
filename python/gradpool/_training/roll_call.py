"""The ranks of one training job, and how they stay in step whatever goes wrong on one of them.

Work that could fail on one rank alone is followed by a roll call: one small message from each rank
to all, which says what it is doing and whether that failed. So every rank raises or none does, and
all may go on.

A rank that has run out of data waits in `join()`, where it answers the others' roll calls until
they have joined too. A program may have several optimizers, and so several jobs, and the others
still step all of them. So the waiting rank answers for all the jobs that the same ranks share.
"""

import contextlib
import dataclasses
import enum
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self, TypeAlias

import msgspec

from .._base.stopwatch import WAIT, Stopwatch
from .._base.wording import printable
from .._collective import Communicator
from .._protocol.messages import Failure
from ..errors import GradpoolError, TensorMismatchError, WorkerLostError

Notes: TypeAlias = Mapping[int, bytes]  # by rank, in order

_JOIN = "join()"
_STANDING_BY = "the join() of an optimizer with another group"
_WAITING = (_JOIN, _STANDING_BY)
_LEAVING = "close() of an elastic optimizer"
POLL = "a backward pass or a step of several optimizers"  # which is no step of the job that asks


class Stop(enum.IntEnum):
    """Whether a job's batches are to end. Of the ranks' wishes, the greatest counts."""

    NO = 0
    FOR_NOW = 1  # a job that resumes from its checkpoint goes on
    FOR_GOOD = 2


class _Answer(msgspec.Struct, array_like=True):
    """One rank's message in a roll call."""

    job: int
    topic: str
    everyone: bool
    note: bytes = b""
    failure: Failure | None = None
    batch: str = ""
    newcomer_seen: bool = False
    stop_asked: Stop = Stop.NO


_decoder = msgspec.msgpack.Decoder(_Answer)


@dataclasses.dataclass
class _GroupJobs:
    """The open jobs on one communicator. The ranks number them alike, in order of construction."""

    members: frozenset[bytes]  # each rank's host, process and thread; equal for the same ranks
    started: int = 0
    open: dict[int, "weakref.ref[Team]"] = dataclasses.field(default_factory=dict)
    thread: int | None = None  # that last took a roll call of one of them
    step_roll_calls: int = 0  # that this rank has taken part in since its last join


_jobs: "weakref.WeakKeyDictionary[Communicator, _GroupJobs]" = weakref.WeakKeyDictionary()
_jobs_lock = threading.Lock()


class Team:
    """One job's view of its group.

    Attributes:
        shadow: Called on a rank in `join()` with the topic and notes of each roll call of this job
            that the others pass, so that it can take part in the collective that follows. It is
            weak, so that a dropped optimizer frees its memory and its group at once.
        missed_steps: Whether this rank has sat out some of this job's steps, and not joined since.
        batch: The batch that this rank has a share of, in words. It must be the others' too.
        stop_asked: Whether the program has called `stop()` on this rank. Any thread may set it.
        stop_agreed: Whether some rank has said so in a roll call, which all learn at once.
        elastic: Whether this is one generation of an elastic job. The rest are for those alone.
        newcomer_seen_here: Whether the server has told this rank that a newcomer waits to join.
            Any thread may set it.
        regroup_agreed: Whether some rank has said so in a roll call, which all learn at once.
        already_equal: Whether the job's start may skip copying the model and the optimizer's state.
        keeps_own_state: Whether this rank receives those copies only to discard them.
        has_newcomer: Whether a newcomer has yet to take its first step. It may then repeat an edit
            of the parameters that it was given already made, so rank 0's values decide.
        prepared_step: The rest of a step that other ranks may have taken. See `commit`.
    """

    def __init__(
        self, communicator: Communicator, stopwatch: Stopwatch, *, elastic: bool = False
    ) -> None:
        self.stopwatch = stopwatch
        self.communicator, self.elastic = communicator, elastic
        self.rank, self.size = communicator.rank, communicator.world_size
        self.number = 0  # until `register`
        self.shadow: weakref.WeakMethod[Callable[[str, Notes], None]] | None = None
        self.missed_steps = False
        self.batch = ""
        self.stop_asked = self.stop_agreed = Stop.NO
        self.newcomer_seen_here = self.regroup_agreed = False
        self.already_equal = self.keeps_own_state = self.has_newcomer = False
        self.prepared_step: Callable[[], None] | None = None
        self.jobs = _GroupJobs(frozenset())

    def identity(self) -> bytes:
        """This rank's host, process and thread."""
        return (
            f"{self.communicator.hosts[self.rank]} {os.getpid()} {threading.get_ident()}".encode()
        )

    def register(self, identities: Iterable[bytes]) -> None:
        """Gives the job its number, and lets the `join()` of other jobs answer for it."""
        with _jobs_lock:
            members = frozenset(identities)
            self.jobs = jobs = _jobs.setdefault(self.communicator, _GroupJobs(members))
            self.number = jobs.started = jobs.started + 1
            jobs.open[self.number] = weakref.ref(self)

    def unregister(self) -> None:
        self.shadow = None
        self.jobs.open.pop(self.number, None)

    def join(self, steps: int) -> int | None:
        """Returns once every rank has called it: the rank with the most `steps`, or None in a tie.

        Among ranks with equal `steps`, one that went on stepping other jobs is ahead: those may
        train the same model, which is then copied from it.

        Collectives block, so each other group of the same ranks is answered by a thread.
        """
        others = self._other_groups()
        calls = 0
        for jobs in (self.jobs, *(jobs for _, jobs in others)):
            calls, jobs.step_roll_calls = calls + jobs.step_roll_calls, 0
        own = _Answer(self.number, _JOIN, False, steps.to_bytes(8) + calls.to_bytes(8))
        with (
            ThreadPoolExecutor(len(others) or 1, "gradpool-join") as threads,
            self.stopwatch.held_up(WAIT),
        ):
            try:
                standing_by = [threads.submit(_stand_by, *other) for other in others]
                counts = [answer.note for answer in _wait(self.communicator, self.jobs, own)]
                for future in standing_by:
                    future.result()
            except BaseException as error:
                for communicator, _ in others:  # nothing else ends a collective that has begun
                    communicator.abort(error)
                raise
        self.missed_steps = False
        return None if min(counts) == max(counts) else counts.index(max(counts))

    def commit(self, apply: Callable[[], None]) -> None:
        """Takes a step for which this rank now has all that it needs from the others.

        If a rank of an elastic job is lost, a collective may finish on some ranks only. So there,
        this is a two-phase commit: no rank steps before all have said that they could, and one that
        misses the answer can still take the step itself once it learns that another has.
        """
        if self.elastic:
            self.prepared_step = apply
            with RollCall(self, "step()"):
                pass
            self.prepared_step = None
        apply()

    def announce_leave(self) -> bool:
        """Tells the ranks of an elastic job that this one is leaving. Returns whether all are.

        Once it has returned, every other rank has finished the steps that this one has. Those that
        stay raise WorkerLostError from the roll call that they are in.
        """
        flags = self.newcomer_seen_here, self.stop_asked
        own = msgspec.msgpack.encode(_Answer(self.number, _LEAVING, False, b"", None, "", *flags))
        answers = list(map(_decoder.decode, self.communicator.all_gather(own, call=_CALL)))
        self.regroup_agreed = any(answer.newcomer_seen for answer in answers)
        self.stop_agreed = max(self.stop_agreed, *(answer.stop_asked for answer in answers))
        return all(answer.topic == _LEAVING for answer in answers)

    def _other_groups(self) -> list[tuple[Communicator, _GroupJobs]]:
        """The other groups of these ranks whose jobs are stepped by this thread."""
        if self.size == 1 or not threading.main_thread().is_alive():  # no threads start at exit
            return []
        with _jobs_lock:
            return [
                (communicator, jobs)
                for communicator, jobs in _jobs.items()
                if jobs is not self.jobs
                and jobs.open
                and jobs.members == self.jobs.members
                and jobs.thread == threading.get_ident()
                and communicator.usable
            ]


class RollCall:
    """A `with` block whose exception on any rank is raised on all but those in `join()`.

    Set `note` inside the block. After it, even if it raised, `notes` has those of the ranks that
    took part, in order. `topic` says what they are doing, and completes "rank 1 is in ...". With
    `everyone`, it is an error for a rank to be in `join()`.
    """

    __slots__ = ("_everyone", "_team", "_topic", "note", "notes")

    def __init__(self, team: Team, topic: str, *, everyone: bool = False) -> None:
        self._team = team
        self._topic = topic
        self._everyone = everyone
        self.note = b""
        self.notes: Notes = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        team, communicator = self._team, self._team.communicator
        if error is not None and (not isinstance(error, Exception) or not communicator.usable):
            communicator.abort(error)
            return
        team.jobs.thread = threading.get_ident()
        team.jobs.step_roll_calls += not self._everyone
        failure = None if error is None else Failure.of(error)
        if error is None and team.missed_steps and not self._everyone and self._topic != POLL:
            failure = Failure.of(ValueError(_MISSED_STEPS))
        flags = team.newcomer_seen_here, team.stop_asked  # read once, since other threads set them
        own = msgspec.msgpack.encode(
            _Answer(
                team.number, self._topic, self._everyone, self.note, failure, team.batch, *flags
            )
        )
        kind_before = team.stopwatch.switch(WAIT)  # for the slowest rank
        try:
            messages = communicator.all_gather(own, call=_CALL)
        finally:
            team.stopwatch.switch(kind_before)
        if failure is None and messages.count(own) == team.size:  # the usual case
            team.regroup_agreed |= flags[0]
            team.stop_agreed = max(team.stop_agreed, flags[1])
            self.notes = dict.fromkeys(range(team.size), self.note)
            return
        answers = list(map(_decoder.decode, messages))
        if leaving := [rank for rank, answer in enumerate(answers) if answer.topic == _LEAVING]:
            raise WorkerLostError(f"rank {leaving[0]} has left the job", leaving)
        team.regroup_agreed |= any(answer.newcomer_seen for answer in answers)
        team.stop_agreed = max(team.stop_agreed, *(answer.stop_asked for answer in answers))
        self.notes = _notes(answers, team.number, self._topic)
        if error is not None:
            return
        _check_topics(answers)
        for rank, answer in enumerate(answers):
            if answer.failure is not None:
                answer.failure.message = f"on rank {rank}: {answer.failure.message}"
                raise answer.failure.error()

    def check_unanimous(self) -> None:
        """Raises unless all ranks have the same note, which completes "rank 1 has ...".

        Whatever follows a newline in it is not compared.
        """
        lines = {rank: note.partition(b"\n")[0].decode() for rank, note in self.notes.items()}
        for rank, line in lines.items():
            if line != lines[0]:
                problem = f"rank {rank} has {line}, but rank 0 has {lines[0]}"
                raise TensorMismatchError(printable(problem))


_CALL = "DistributedOptimizer"  # names a roll call in the group's errors
_MISSED_STEPS = (
    "this optimizer missed steps while its rank waited in another optimizer's join(); call join() "
    "on every optimizer before stepping again"
)


def _wait(communicator: Communicator, jobs: _GroupJobs, own: _Answer) -> list[_Answer]:
    """Gives one answer to every roll call until all ranks wait, and returns their answers then."""
    message = msgspec.msgpack.encode(own)
    while True:
        answers = list(map(_decoder.decode, communicator.all_gather(message, call=_CALL)))
        _check_topics(answers)
        busy = [answer for answer in answers if answer.topic not in _WAITING]
        if not busy:
            return answers
        reference = jobs.open.get(busy[0].job)
        if reference is None or (team := reference()) is None:
            error = GradpoolError("the other ranks are stepping an optimizer that this one dropped")
            communicator.abort(error)
            raise error
        if busy[0].topic != POLL and all(answer.failure is None for answer in busy):
            team.missed_steps = True
            if team.shadow is not None and (shadow := team.shadow()):
                shadow(busy[0].topic, _notes(answers, team.number, busy[0].topic))


def _stand_by(communicator: Communicator, jobs: _GroupJobs) -> None:
    """Answers a group's roll calls for as long as this rank is in a `join()` of another group."""
    while communicator.usable:
        # The stepping ranks raise such an error too, and a lost group reports it at its next use.
        with contextlib.suppress(GradpoolError):
            _wait(communicator, jobs, _Answer(0, _STANDING_BY, False))
            return


def _notes(answers: list[_Answer], job: int, topic: str) -> Notes:
    return {rank: a.note for rank, a in enumerate(answers) if a.topic == topic and a.job == job}


def _check_topics(answers: list[_Answer]) -> None:
    """Raises unless all ranks are doing the same thing, apart from those that may wait."""
    ranks = list(enumerate(answers))
    busy = [(rank, answer) for rank, answer in ranks if answer.topic not in _WAITING]
    first, lead = (busy or ranks)[0]
    for rank, answer in busy if busy and not lead.everyone else ranks:
        if answer.topic != lead.topic:
            problem = f"rank {first} is in {lead.topic}, but rank {rank} is in {answer.topic}"
        elif answer.job != lead.job:
            problem = (
                f"rank {first} and rank {rank} are in {lead.topic} of different optimizers; "
                "every rank must call them in the same order"
            )
        elif answer.batch != lead.batch and not lead.everyone and busy:
            problem = (
                f"rank {first} has {lead.batch or 'no batch'}, but rank {rank} has "
                f"{answer.batch or 'no batch'}; every rank must call batches() or loader() alike"
            )
        else:
            continue
        raise TensorMismatchError(printable(problem))
