"""Steps of a job whose ranks change.

Each generation of ranks has a group and a `Job` of its own. When a rank is lost, the others' next
collective fails, and they apply for a new generation. A collective can finish on some ranks only,
so the survivors may be a step apart; those behind then take that step themselves. When a
newcomer waits, a flag in the roll calls tells all ranks to regroup after the same step.
"""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ... import errors
from ..._base.checks import ClosedError
from ..._client.user_warnings import warn
from ..._transport import Cancelled, Deadline
from ..batches import RankWeight, TrainingLoop
from ..job import Job
from ..replica import Replica
from ..roll_call import RollCall
from .carry import Stateful, checked_carry
from .handover import Handover, Plan, RankPosition, StartJob
from .membership import RankMembership
from .rewind import Rewind
from .settings import Elastic

_log = logging.getLogger("gradpool.elastic")

_Replica = TypeVar("_Replica", bound=Replica)

_LOSSES = (errors.WorkerLostError, ClosedError)  # the latter if another thread ended the group
_MOST_TIMEOUTS = 2  # of a newcomer that the members cannot reach; each one holds the job up

# What became of the step that a rank was in when it regrouped: no rank has taken it; others have,
# and this one can too; or the job is further still, and this rank has been given its state.
_Outcome = Literal["undone", "completed", "overtaken"]

_open: "weakref.WeakValueDictionary[tuple[str | None, int, int], ElasticLoop[Any]]"
_open = weakref.WeakValueDictionary()  # by server, process and thread


class ElasticLoop(TrainingLoop[_Replica]):
    """Construction returns once this rank has the job's state. `replica` belongs to no job.

    Attributes:
        carried: The program's `carry`, and what the replica has added to it.
    """

    def __init__(
        self,
        settings: Elastic,
        carry: Iterable[Stateful],
        replica: _Replica,
        start_job: StartJob[_Replica],
        weight: RankWeight,
    ) -> None:
        self._settings = settings
        self._start_job = start_job
        self._construction = replica.construction()
        self.carried = checked_carry(carry)
        self.carried += replica.implicit_carry(self.carried)
        self._rewind = Rewind(self.carried)
        self._key = settings.server, os.getpid(), threading.get_ident()
        if _open.setdefault(self._key, self) is not self:
            raise ValueError(
                f"this thread already has an elastic optimizer at {settings.server}, and a server "
                "holds one job at a time; close that one, or use parameter groups"
            )
        self._membership = RankMembership(settings)
        weakref.finalize(self, self._membership.close)
        self._closed = False
        self._has_stepped = False  # in this process
        self._history = ""  # see `RankPosition`
        self._members: set[str] = set()  # of the last generation that started
        self._plan: Plan | None = None  # of the coming step
        self._jobs_plan: Plan | None = None  # which a newcomer has yet to compare with its own
        self._averaged = False  # whether the coming step has a mean already
        # What happened in backward() or synchronize(), for step() to deal with.
        self._pending: Literal["lost", "overtaken"] | None = None
        found = self._next_job(None)
        assert found is not None
        super().__init__(found[0], weight)
        self.steps = self._membership.steps

    def step(self, call: Any, weight: float | None) -> None:
        self.stepped, self._has_stepped = False, True
        if self.weight.rows is None:
            self._follow_plan(())
        pending, self._pending = self._pending, None
        if has_share := self.weight.rows is not None:
            self._rewind.before_step(self.job.replica)
        try:
            if pending is None and self._admits_newcomer_now():
                pending = "overtaken" if self._regroup() == "overtaken" else None
            while pending != "overtaken":
                if pending is None:
                    with self._unless_lost():
                        return super().step(call, weight)
                last, pending = self.job, None
                if (outcome := self._regroup()) == "completed":
                    return self._complete(last)
                if outcome == "overtaken" or has_share:  # whose batch will be shared out anew
                    break
        finally:
            self._rewind.end_step()
        if has_share:
            self._rewind.mark_lost_step(self.job.replica)
        self.job.replica.end_step()
        self.weight.reset()
        self._averaged = False

    def average(self, work: Callable[[_Replica], object]) -> None:
        """If a share of a batch is lost, there is no mean, and the step does nothing."""
        self.job.check_open()
        if self._pending is None and self._admits_newcomer_now() and self._regroup() == "overtaken":
            self._pending = "overtaken"
        while self._pending is None:
            with self._unless_lost():
                super().average(work)
                self._averaged = True
                return
            if self.weight.rows is not None:
                self._pending = "lost"
            elif self._regroup() == "overtaken":
                self._pending = "overtaken"

    def join(self) -> None:
        """Only a barrier: the ranks are always equal, and one that has run out of data closes."""
        self.job.check_open()
        while True:
            with self._unless_lost(), RollCall(self.job.team, "an elastic join()", everyone=True):
                pass
            if self.job.team.communicator.usable:
                return
            self._regroup()

    def load_state_dict(self, saved: Any) -> None:
        """Loads alone and then regroups, since a newcomer does this while the others train."""
        self.job.check_open()
        if self.weight.rows is not None:
            raise RuntimeError("load_state_dict() must not come between a batch and its step()")
        outdated = not self._has_stepped and self.steps != self._settings.steps
        self.job.replica.load_state_dict(saved)
        self._rewind.forget()
        if outdated:
            warn(
                f"the elastic job is at step {self.steps}, so this state of step "
                f"{self._settings.steps} gives way to the job's; if it is newer, pass "
                "Elastic(steps=...)"
            )
            # The user may have loaded the model too, so it has to be fetched again.
            self._membership.standing, self._membership.steps = "new", self._settings.steps
        self._regroup(edited=not outdated)

    def close(self, error: BaseException | None) -> None:
        """Leaves the job, once the others have all the steps that this rank has."""
        if self._closed or self.job.inherited:
            return
        farewell = None
        try:
            if error is None:
                farewell = self._announce_leave()
        finally:
            self._end(farewell)

    def _announce_leave(self) -> Literal["left", "finished"]:
        while True:
            with self._unless_lost():
                if not self.job.team.announce_leave():
                    return "left"
                # A waiting newcomer is admitted first, or it would find no job and begin anew.
                if not self.job.team.regroup_agreed:
                    return "finished"
            found = self._next_job(self.job, closing=True)
            if found is None:
                return "left"
            self.job, self.steps = found[0], self._membership.steps

    def _complete(self, last: Job[_Replica]) -> None:
        """Takes the step that the other ranks took before the last generation ended."""
        assert last.team.prepared_step is not None
        self.steps -= 1
        apply, last.team.prepared_step = last.team.prepared_step, None
        self._count_step(apply)
        self.job.replica.inherit(last.replica)

    def _shares(self, count: int, size: int, epochs: int, seed: int) -> Iterator[NDArray[np.int64]]:
        shares, plan = super()._shares(count, size, epochs, seed), (count, size, epochs, seed)
        self._plan = plan
        for rows in shares:
            self._follow_plan(plan)
            self._rewind.begin_batch(self.job.replica)
            yield rows
        self._plan = None

    def _follow_plan(self, plan: Plan) -> None:
        """A newcomer that would share out other batches than the job's leaves it, and raises."""
        self._plan, jobs, self._jobs_plan = plan, self._jobs_plan, None
        if jobs is not None and jobs != plan:
            self._end("left")
            raise errors.TensorMismatchError(
                f"this rank calls {_described(plan)}, but the elastic job's ranks call "
                f"{_described(jobs)}"
            )

    def _between_steps(self, *, finished: bool) -> None:
        self._rewind.undo_after_step()
        if not finished and (self.job.team.regroup_agreed or not self.job.team.communicator.usable):
            self._pending = None
            self._regroup()

    def _admits_newcomer_now(self) -> bool:
        """Whether to admit a newcomer now, in a loop that does not use `batches`."""
        return self.job.team.regroup_agreed and self.weight.rows is None and not self._averaged

    def _advance(self, *, stepped: bool) -> None:
        super()._advance(stepped=stepped)
        self._membership.steps, self._averaged = self.steps, False

    @contextlib.contextmanager
    def _unless_lost(self) -> Iterator[None]:
        """Runs a collective. If a rank is lost, the block ends quietly and the group with it."""
        self._membership.busy_since = monotonic()
        try:
            yield
        except _LOSSES as error:
            _log.info("rank %d, at step %d: %s", self.job.team.rank, self.steps, error)
            self.job.team.communicator.abort(error)
        finally:
            self._membership.busy_since = None

    def _regroup(self, *, edited: bool = False) -> _Outcome:
        found = self._next_job(self.job, edited=edited)
        assert found is not None
        self.job, jumped = found
        before, self.steps = self.steps, self._membership.steps
        return "overtaken" if jumped else "undone" if self.steps == before else "completed"

    def _next_job(
        self, last: Job[_Replica] | None, *, edited: bool = False, closing: bool = False
    ) -> tuple[Job[_Replica], bool] | None:
        """Tries generations until one starts. Returns its job, and whether this rank jumped.

        Any exception ends this rank's part in the job.
        """
        if self._closed:
            raise ClosedError("this optimizer is closed")
        membership, deadline, timeouts = self._membership, Deadline(self._settings.timeout), 0
        try:
            if last is not None:
                membership.abandon()
                last.discard()
            while generation := membership.apply(deadline, edited=edited, closing=closing):
                own = RankPosition(
                    membership.standing,
                    self._history,
                    membership.steps,
                    last is not None and last.team.prepared_step is not None,
                    edited,
                    len(self.carried),
                    self._construction,
                    self._settings.steps > 0,
                    self._plan,
                )
                handover = Handover(last, self.carried, self._rewind, own)
                try:
                    job = handover.run(self._start_job, membership.form())
                except Exception as error:
                    timeouts += isinstance(error, errors.TimeoutError)
                    if not self._may_retry(error, set(generation.members), timeouts, deadline):
                        raise
                    _log.info("generation %d did not start: %r", generation.number, error)
                    continue
                first = handover.first
                goes_on = first.standing == "member" and not first.edited
                self._history = first.history if goes_on else generation.key
                if handover.jumped:
                    self._jobs_plan = first.plan
                self._members = set(generation.members)
                membership.started(job.team, first.steps)
                _log.info(
                    "rank %d of %d, at step %d", job.team.rank, job.team.size, membership.steps
                )
                return job, handover.jumped
        except BaseException:
            self._end(None)
            raise
        return None

    def _may_retry(
        self, error: Exception, members: set[str], timeouts: int, deadline: Deadline
    ) -> bool:
        """Whether to try another generation after one has failed to start."""
        is_member = self._membership.standing == "member"
        if not deadline.remaining():
            return False
        if isinstance(error, errors.TimeoutError):
            return is_member or timeouts < _MOST_TIMEOUTS
        if isinstance(error, (*_LOSSES, Cancelled)):
            return True
        # Such as a model that does not match. The newcomers raise it, and the job goes on.
        return is_member and not members <= self._members

    def _end(self, farewell: Literal["left", "finished"] | None) -> None:
        self._closed = True
        if _open.get(self._key) is self:
            del _open[self._key]
        self._membership.close(farewell)
        if hasattr(self, "job"):
            self.job.discard()


def _described(plan: Plan) -> str:
    return "batches({}, {}, epochs={}, seed={})".format(*plan) if plan else "no batches()"
