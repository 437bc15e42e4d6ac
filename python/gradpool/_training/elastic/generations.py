"""Takes a rank of an elastic job from one generation to the next, in one attempt or many."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

from ... import errors
from ..._base.checks import ClosedError
from ..._base.stopwatch import STOPPED
from ..._protocol.pulse import Meter
from ..._transport import Cancelled, Deadline
from ..job import Job
from ..replica import Replica
from .carry import Stateful, checked_carry
from .checkpoint import JobCheckpoint
from .handover import Handover, Place, RankPosition, Setup, StartJob
from .membership import RankMembership
from .settings import Elastic

_log = logging.getLogger("gradpool.elastic")

_Replica = TypeVar("_Replica", bound=Replica)

LOSSES = (errors.WorkerLostError, ClosedError)  # the latter if another thread ended the group
_MOST_TIMEOUTS = 2  # of a newcomer that the members cannot reach; each one holds the job up

_open: "weakref.WeakValueDictionary[tuple[str | None, int, int], Generations[Any]]"
_open = weakref.WeakValueDictionary()  # by server, process and thread


class Generations(Generic[_Replica]):
    """Construction checks what it can without disturbing the job. `replica` belongs to no job.

    Attributes:
        job: That of the last generation that started.
        carried: The program's `carry`, and what the replica has added to it.
    """

    def __init__(
        self,
        settings: Elastic,
        carry: Iterable[Stateful],
        replica: _Replica,
        start_job: StartJob[_Replica],
        meter: Meter,
    ) -> None:
        self.job: Job[_Replica] | None = None
        self.closed = False
        self.carried = checked_carry(carry)
        self.carried += replica.implicit_carry(self.carried)
        self.checkpoint, saved_steps = None, 0
        if settings.checkpoint is not None:
            path, name = os.fspath(settings.checkpoint), settings.job or ""
            self.checkpoint = JobCheckpoint(path, name, replica, self.carried)
            saved_steps = self.checkpoint.found_steps
        self._settings, self._start_job = settings, start_job
        self._setup = Setup(
            len(self.carried),
            self.checkpoint is not None,
            replica.construction(),
            settings.steps,
            settings.min_size,
        )
        self._history = ""  # see `RankPosition`
        self._members: set[str] = set()  # of the last generation that started
        self._key = settings.server, os.getpid(), threading.get_ident()
        if _open.setdefault(self._key, self) is not self:
            raise ValueError(
                f"this thread already has an elastic optimizer at {settings.server}, and a server "
                "holds one job at a time; close that one, or use parameter groups"
            )
        self.membership = RankMembership(settings, meter)
        weakref.finalize(self, self.membership.close)
        # So that of ranks with a file each, the one with the newest becomes rank 0, and loads it.
        self.membership.steps = max(settings.steps, saved_steps)

    def advance(
        self, place: Place, undo_batch: Callable[[], None], *, closing: bool = False
    ) -> Handover[_Replica] | None:
        """Tries generations until one starts. Returns None if a `closing` rank is not needed.

        Any exception ends this rank's part in the job.
        """
        if self.closed:
            raise ClosedError("this optimizer is closed")
        membership, deadline, timeouts = self.membership, Deadline(self._settings.timeout), 0
        last = self.job
        prepared = last is not None and last.team.prepared_step is not None
        try:
            if last is not None:
                membership.abandon()
                last.discard()
            while generation := membership.apply(
                deadline, edited=place.edited, closing=closing, admits=place.admits
            ):
                own = RankPosition(
                    self._setup,
                    place,
                    membership.standing,
                    self._history,
                    membership.steps,
                    prepared,
                )
                handover = Handover(last, own, self.carried, self.checkpoint, undo_batch)
                try:
                    self.job = job = handover.run(self._start_job, membership.form())
                except Exception as error:
                    timeouts += isinstance(error, errors.TimeoutError)
                    if not self._may_retry(error, set(generation.members), timeouts, deadline):
                        raise
                    _log.info("generation %d did not start: %r", generation.number, error)
                    continue
                first = handover.first
                goes_on = first.standing == "member" and not first.place.edited
                self._history = first.history if goes_on else generation.key
                self._members = set(generation.members)
                membership.started(job.team, first.steps)
                _log.info("rank %d of %d, at step %d", job.team.rank, job.team.size, first.steps)
                return handover
        except BaseException:
            self.end(None)
            raise
        return None

    def end(self, farewell: Literal["left", "finished"] | None) -> None:
        self.closed = True
        self.membership.meter.switch(STOPPED)
        if _open.get(self._key) is self:
            del _open[self._key]
        self.membership.close(farewell)
        if self.job is not None:
            self.job.discard()

    def _may_retry(
        self, error: Exception, members: set[str], timeouts: int, deadline: Deadline
    ) -> bool:
        """Whether to try another generation after one has failed to start."""
        is_member = self.membership.standing == "member"
        if not deadline.remaining():
            return False
        if isinstance(error, errors.TimeoutError):
            return is_member or timeouts < _MOST_TIMEOUTS
        if isinstance(error, (*LOSSES, Cancelled)):
            return True
        # Such as a model that does not match. The newcomers raise it, and the job goes on.
        return is_member and not members <= self._members
