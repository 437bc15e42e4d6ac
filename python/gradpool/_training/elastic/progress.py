"""Steps of a job whose ranks change.

Each generation of ranks has a group and a `Job` of its own. When a rank is lost, the others' next
collective fails, and they apply for a new generation. A collective can finish on some ranks only,
so the survivors may be a step apart; the handover then completes that step for those behind. When a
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

from ... import errors
from ..._base.checks import ClosedError
from ..._client.user_warnings import warn
from ..._collective import Group
from ..._transport import Cancelled, Deadline
from ..job import Job
from ..progress import TrainingProgress
from ..replica import copy_from, differing
from ..strategies.choice import SERVER_STRATEGIES, choose
from ..team import RollCall
from .carry import Stateful, checked_carry
from .handover import Handover, RankPosition, Trainee
from .membership import RankMembership
from .settings import Elastic

_log = logging.getLogger("gradpool.elastic")

_Job = TypeVar("_Job", bound=Job[Any, Any])
_Result = TypeVar("_Result")

_LOSSES = (errors.WorkerLostError, ClosedError)  # the latter if another thread ended the group
_MOST_TIMEOUTS = 2  # of a newcomer that the members cannot reach; each one holds the job up

# What became of the step that a rank was in when it regrouped.
_Fate = Literal["undone", "completed", "overtaken"]

_open: "weakref.WeakValueDictionary[tuple[str | None, int, int], ElasticProgress[Any]]"
_open = weakref.WeakValueDictionary()  # by server, process and thread


def check_arguments(
    elastic: object, carry: object, strategy: object, group: Group | None, server: object
) -> None:
    """Checks a wrapper's arguments that bear on `elastic`."""
    if elastic is None:
        if carry:
            raise ValueError("carry= has no effect without elastic=, since no rank joins later")
    elif not isinstance(elastic, Elastic):
        raise TypeError(f"elastic must be a gp.Elastic, not {type(elastic).__name__}")
    elif group is not None:
        raise ValueError("elastic= replaces group=; give only one of them")
    elif server is not None or (
        strategy != "auto" and choose(strategy, [""], False) in SERVER_STRATEGIES
    ):
        raise ValueError(
            "elastic= is for the all_reduce and hierarchical strategies, and takes no server=; "
            "give the address to gp.Elastic"
        )


class ElasticProgress(TrainingProgress[_Job]):
    """Construction returns once this rank has the job's state."""

    def __init__(
        self, settings: Elastic, carry: Iterable[Stateful], trainee: Trainee[_Job]
    ) -> None:
        self._settings = settings
        self._trainee = trainee
        self._carried = checked_carry(carry)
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
        self._last_stepped = False  # whether the job's last counted step changed the model
        self._history = ""  # see `RankPosition`
        self._members: set[str] = set()  # of the last generation that started
        self._may_differ = False  # see `_reconcile`
        # What `synchronize` leaves for the step: its weight, and any mishap that it met.
        self._early_weight: float | None = None
        self._pending: Literal["lost", "overtaken"] | None = None
        found = self._next_job(None)
        assert found is not None
        super().__init__(found[0])
        self.steps = self._membership.steps

    def step(
        self, work: Callable[[_Job, float | None], _Result], weight: float | None
    ) -> _Result | None:
        self.job.running  # noqa: B018 (raises once it is closed)
        self.stepped, self._has_stepped = False, True
        early_weight, pending, self._early_weight, self._pending = (
            self._early_weight,
            self._pending,
            None,
            None,
        )
        fate: _Fate = "undone"
        if pending == "overtaken":
            fate = pending
        elif pending == "lost" or self._is_summoned():
            fate = self._regroup()
        broken = pending == "lost"
        # Gradients are averaged in place. A lost batch is computed anew, but other gradients are
        # needed again.
        put_back = None
        if self.share is None:
            put_back = self._trainee.keep_gradients(self.job)
            weight = early_weight if weight is None else weight
        while fate == "undone" and not (broken and put_back is None):
            self._membership.busy_since = monotonic()
            try:
                result = super().step(work, weight)
                if self._may_differ:
                    self._reconcile()
                return result
            except _LOSSES as error:
                _log.info("rank %d, at step %d: %s", self.job.team.rank, self.steps, error)
            finally:
                self._membership.busy_since = None
            if put_back is not None:
                put_back()
            fate, broken = self._regroup(), True
        self.share, self.synchronized = None, False
        if fate == "completed":
            self.stepped = self._last_stepped
            if not self.stepped:
                raise errors.NonFiniteError("the other ranks refused this step as not finite")
        return None

    def synchronize(
        self, work: Callable[[_Job, float | None], object], weight: float | None
    ) -> None:
        """A loss is left for the step to handle. The gradients are then this rank's own."""
        self.job.running  # noqa: B018 (raises once it is closed)
        self._early_weight = weight
        if self._is_summoned() and self._regroup() == "overtaken":
            self._pending = "overtaken"
        if self._pending is not None:
            return
        put_back = self._trainee.keep_gradients(self.job) if self.share is None else lambda: None
        self._membership.busy_since = monotonic()
        try:
            super().synchronize(work, weight)
        except _LOSSES as error:
            self.job.team.communicator.abort(error)
            self._pending = "lost"
            put_back()
        finally:
            self._membership.busy_since = None

    def join(self, work: Callable[[_Job], object]) -> None:
        """Only a barrier: the ranks are always equal, and one that has run out of data closes."""
        self.job.running  # noqa: B018 (raises once it is closed)
        while True:
            with self._unless_lost(), RollCall(self.job.team, "an elastic join()", everyone=True):
                pass
            if self.job.team.communicator.usable:
                return
            self._regroup()

    def load(self, work: Callable[[_Job], object], alone: Callable[[_Job], object]) -> None:
        """Loads alone and then regroups, since a newcomer does this while the others train."""
        self.job.running  # noqa: B018 (raises once it is closed)
        if self.share is not None:
            raise RuntimeError("load_state_dict() must not come between a batch and its step()")
        outdated = not self._has_stepped and self.steps != self._settings.steps
        alone(self.job)
        if outdated:
            warn(
                f"the elastic job is at step {self.steps}, so this state of step "
                f"{self._settings.steps} gives way to the job's; if it is newer, pass "
                "Elastic(steps=...)"
            )
            # The user may have loaded the model too, so it has to be fetched again.
            self._membership.standing, self._membership.steps = "new", self._settings.steps
        self._regroup(edited=not outdated)

    def close(self, error: BaseException | None, join: Callable[[], object]) -> bool:
        """Leaves the job, once the others have all the steps that this rank has."""
        if self._closed or self.job.inherited:
            return False
        farewell = None
        try:
            if error is None:
                farewell = self._take_leave()
        finally:
            self._end(farewell)
        return False

    def _take_leave(self) -> Literal["left", "finished"]:
        while True:
            with self._unless_lost():
                if not self.job.team.take_leave():
                    return "left"
                if not self.job.team.summoned:  # or a newcomer would find no job, and begin anew
                    if self._may_differ:
                        self._reconcile()
                    return "finished"
            found = self._next_job(self.job, closing=True)
            if found is None:
                return "left"
            self.job, self.steps = found[0], self._membership.steps

    def _reconcile(self) -> None:
        """Gives every rank rank 0's weights, with a warning, if they are not the same.

        A loss catches the ranks at different lines of the user's loop, so one may repeat an edit of
        the weights that it has been handed already. They are next at one line after a common step.
        """
        team, replica = self.job.team, self.job.replica
        skipped = replica.layout.buffers.union(self._trainee.unstepped(self.job))
        stepped = [index for index in range(len(replica.layout)) if index not in skipped]
        with self._unless_lost():
            if unequal := differing(team, replica, stepped, everyone=True):
                copy_from(team, replica, unequal, 0)
                warn(
                    "the ranks' weights differed after the elastic job regrouped, so all now have "
                    "rank 0's; an edit of the weights outside step() may have been repeated, and "
                    "is safe in a step hook of the wrapped optimizer"
                )
            self._may_differ = False

    def _between_steps(self) -> None:
        if self.job.team.summoned or not self.job.team.communicator.usable:
            self._pending = None
            self._regroup()

    def _is_summoned(self) -> bool:
        """Whether to admit a newcomer now, in a loop that does not use `batches`."""
        return self.job.team.summoned and self.share is None and not self.synchronized

    def _count(self, *, stepped: bool) -> None:
        super()._count(stepped=stepped)
        self._membership.steps, self._last_stepped = self.steps, stepped

    @contextlib.contextmanager
    def _unless_lost(self) -> Iterator[None]:
        """Runs a collective. If a rank is lost, the block ends quietly and the group with it."""
        self._membership.busy_since = monotonic()
        try:
            yield
        except _LOSSES as error:
            self.job.team.communicator.abort(error)
        finally:
            self._membership.busy_since = None

    def _regroup(self, *, edited: bool = False) -> _Fate:
        found = self._next_job(self.job, edited=edited)
        assert found is not None
        self.job, jumped = found
        before, self.steps = self.steps, self._membership.steps
        return "overtaken" if jumped else "undone" if self.steps == before else "completed"

    def _next_job(
        self, last: _Job | None, *, edited: bool = False, closing: bool = False
    ) -> tuple[_Job, bool] | None:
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
                    self._last_stepped,
                    edited,
                    len(self._carried),
                )
                handover = Handover(self._trainee, self._carried, own)
                try:
                    job = handover.run(membership.form(), last)
                except Exception as error:
                    timeouts += isinstance(error, errors.TimeoutError)
                    if not self._may_retry(error, set(generation.members), timeouts, deadline):
                        raise
                    _log.info("generation %d did not start: %r", generation.number, error)
                    continue
                first = handover.first
                goes_on = first.standing == "member" and not first.edited
                self._history = first.history if goes_on else generation.key
                self._members, self._last_stepped = set(generation.members), first.stepped
                self._may_differ = first.standing != "new"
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
