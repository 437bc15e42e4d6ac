"""Steps of a job whose ranks change.

Each generation of ranks has a group and a `Job` of its own. When a rank is lost, the others' next
collective fails, and they regroup. A collective can finish on some ranks only, so the survivors may
be a step apart; those behind then take that step themselves.

Every rank runs the same program, and must make the same calls in the same order. So a newcomer is
admitted only just before a batch, where its own loop begins, and the checkpoint is saved there too.
A flag in the roll calls tells all ranks that a newcomer waits.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any, Literal, TypeVar

from ... import errors
from ..._client.user_warnings import warn
from ..._collective import Group, communicator_of
from ..._protocol.pulse import Meter
from ..batches import RankWeight, TrainingLoop
from ..collectives import Collective
from ..job import Job
from ..plan import BatchPlan
from ..replica import Replica
from ..roll_call import RollCall, Stop, Team
from .carry import Stateful
from .checkpoint import Course, Order
from .generations import LOSSES, Generations
from .handover import Handover, Place, StartJob
from .rewind import Rewind
from .settings import Elastic

_log = logging.getLogger("gradpool.elastic")

_Replica = TypeVar("_Replica", bound=Replica)
_Result = TypeVar("_Result")

_NO_BATCHES = "no batches()"

# What became of the step that a rank was in when it regrouped: no rank has taken it; others have,
# and this one can too; or the job is further still, and this rank has been given its state.
_Outcome = Literal["undone", "completed", "overtaken"]


class ElasticLoop(TrainingLoop[_Replica]):
    """Construction returns once this rank has the job's state."""

    def __init__(
        self,
        settings: Elastic,
        carry: Iterable[Stateful],
        replica: _Replica,
        start_job: StartJob[_Replica],
        weight: RankWeight,
        meter: Meter,
    ) -> None:
        self._settings = settings
        self._generations = generations = Generations(settings, carry, replica, start_job, meter)
        self._membership, self.carried = generations.membership, generations.carried
        self._rewind = Rewind(self.carried)
        self._has_stepped = False  # in this process
        self._plan: BatchPlan | None = None  # of the last batch
        self._own_plan = ""  # see `Place`
        self._jobs_plan = ""  # which a rank that is catching up has yet to compare with its own
        self._resumed: Course | None = None  # see `Place`
        self._orders: tuple[Order, ...] = ()  # see `Course`
        self._epochs: int | None = None  # of the latest plan
        self._collectives = 0  # see `Place`
        self._averaged = False  # whether the coming step has a mean already
        self._broken = False  # whether backward() lost a rank, which step() is to deal with
        self._next_batch_is_lost = False
        self._below_min_size = False
        handover = generations.advance(Place(), lambda: None)
        assert handover is not None and generations.job is not None
        super().__init__(generations.job, weight)
        self._take_up(handover)
        # The last step that this rank tried to save, or that the job began or resumed at.
        self._saved_at = 0 if handover.first.standing == "member" else self.steps
        if generations.checkpoint is not None:
            try:
                generations.checkpoint.flat_state(self.job.replica)
            except Exception:
                generations.end("left")
                raise

    @property
    def catching_up(self) -> bool:
        return bool(self._jobs_plan)

    def take_plan(self, plan: BatchPlan) -> None:
        """A resumed job must have the batches that it had, or further ones where those end."""
        goes_on = self.steps == self._furthest
        super().take_plan(plan)
        if (saved := self._resumed) is not None:
            if saved.orders and plan.order not in saved.orders and not goes_on:
                self._generations.end("left")
                raise errors.CheckpointError(
                    f"this rank calls {plan.described()}, but its checkpoint is {self.steps} steps "
                    "into {} rows in batches of {}, with seed={}, shuffle={} and drop_last={}; "
                    "resume with the same, or give a new job its own checkpoint=".format(
                        *saved.orders[-1]
                    )
                )
            if (saved.stopped, saved.orders[-1:]) == (plan.epochs, (plan.order,)):
                self.job.team.stop_agreed = Stop.FOR_GOOD
                _log.warning(
                    "stop(final=True) has ended the job in this checkpoint, so it takes no further "
                    "step; to train on, give it other epochs="
                )
        self._orders = (*(each for each in self._orders if each != plan.order), plan.order)
        self._epochs = plan.epochs

    def step(self, call: Any, weight: float | None) -> None:
        self.stepped, self._has_stepped = False, True
        if has_share := self.weight.rows is not None:
            self._rewind.before_step(self.job.replica)
        try:
            while self._reaches_mean():
                with self._unless_lost():
                    if not self._broken:
                        return super().step(call, weight)
                last = self.job
                outcome = self._regroup(admits=not has_share, undo=self._rewind.undo_before_step)
                if outcome == "completed":
                    return self._complete(last)
                self.weight.lost |= outcome == "overtaken"
            self._rewind.undo_before_step()
        finally:
            self._rewind.end_step()
        if has_share and not self.catching_up:
            self._rewind.mark_lost_step(self.job.replica)
        self.job.replica.end_step()
        self.job.team.batch, self._averaged = "", False
        self.weight.reset()

    def average(self, work: Callable[[_Replica], object]) -> None:
        """If a share of a batch is lost, there is no mean, and the step does nothing."""
        self.job.check_open()
        while not self._broken and self._reaches_mean():
            with self._unless_lost():
                super().average(work)
                self._averaged = True
                return
            if self.weight.rows is not None:
                self._broken = True
            elif self._regroup() == "overtaken":
                self.weight.lost = True

    def drop_batch(self) -> None:
        self._next_batch_is_lost |= self.weight.lost  # as it is for the other ranks
        self._averaged = False
        super().drop_batch()

    def collective(self, work: Collective[_Result]) -> _Result:
        """A two-phase commit, as a step is. So a rank that others have passed has its result."""
        self.job.check_open()
        while not self.catching_up:
            finished, results = self._collectives, []
            with self._unless_lost():
                results.append(work.attempt(self.job.team))
                with RollCall(self.job.team, "the end of a collective", everyone=True):
                    pass
                self._collectives += 1
            if self._collectives == finished and self._regroup(admits=False) == "overtaken":
                work.start_over()
            elif self._collectives > finished:
                self._poll_due = True
                return results[0]
        with Group(0, 1) as alone:  # the others are past this call, and wait at their next batch
            return work.attempt(Team(communicator_of(alone), self.job.team.stopwatch))

    def join(self) -> None:
        """Only a barrier: the ranks are always equal, and one that has run out of data closes."""
        self.job.check_open()
        while True:
            with self._unless_lost(), RollCall(self.job.team, "an elastic join()", everyone=True):
                self._jobs_plan = ""
            if self.job.team.communicator.usable:
                return
            self._regroup()

    def stop(self, how: Stop) -> None:
        # A rank that was left behind runs the ends of the epochs that it missed, all on one model.
        # So does one that has paused. Early stopping would take that for a lack of progress.
        if (self.catching_up and self._has_stepped) or self._rewind.paused:
            return
        super().stop(how)
        # A `break` may follow, and then nothing would save the result. But a signal handler may
        # call this anywhere.
        in_step = self.weight.rows is not None or self._averaged or self._membership.busy_since
        at_rest = self.job.team.communicator.usable and not (in_step or self._generations.closed)
        if how is Stop.FOR_GOOD and at_rest and not self.will_close:
            self._save(how)
            self._saved_at = -1  # since the program may yet change what is carried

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
        if self._generations.closed or self.job.inherited:
            return
        farewell = None
        # A signal handler may exit anywhere, so that is a clean end only once no step can follow.
        ended = 0 < self._furthest <= self.steps or self.job.team.stop_agreed
        exits = isinstance(error, SystemExit) and not error.code and self.weight.rows is None
        try:
            if error is None or (exits and ended):
                farewell = self._announce_leave()
        finally:
            self._generations.end(farewell)

    def _announce_leave(self) -> Literal["left", "finished"]:
        while True:
            team, finished = self.job.team, False
            with self._unless_lost():
                if not team.announce_leave():
                    return "left"
                # A waiting newcomer is admitted first, or it would find no job and begin anew.
                if finished := not team.regroup_agreed:
                    if self._generations.checkpoint is not None:
                        with RollCall(team, "the last save", everyone=True):
                            self._save()
                    return "finished"
            place = self._place(admits=not finished, closing=True)
            if not (handover := self._generations.advance(place, lambda: None, closing=True)):
                return "left"
            self._take_up(handover)

    # Between steps

    def _reaches_batch(self, plan: BatchPlan, until: int) -> bool:
        if plan is not self._plan:
            self._plan, self._own_plan = plan, plan.described()
        if not self.catching_up:
            self._rewind.undo_after_step()
        if super()._reaches_batch(plan, until):
            self._admit()
        lost, stop = self._next_batch_is_lost, self.job.team.stop_agreed
        if until <= self.steps < plan.end:
            return False
        if self.steps >= plan.end or (stop and not lost):
            if stop is Stop.FOR_NOW and self.steps < plan.end and self._settings.checkpoint:
                self._rewind.mark_pause(self.job.replica)
            if not self.will_close and self.steps != self._saved_at:
                self._save()
            return False
        self._check_plan()
        self._rewind.undo_after_step()
        self._save_if_due()
        self._rewind.begin_batch(self.job.replica)
        self.weight.lost, self._next_batch_is_lost = lost, False
        return True

    def _reaches_mean(self) -> bool:
        """Whether the step is still on. In a loop without batches, this is also where it begins."""
        if self.weight.rows is None and not (self._averaged or self.weight.lost):
            self._plan, self._own_plan, self._next_batch_is_lost = None, _NO_BATCHES, False
            self._check_plan()
            self.weight.lost = self._admit() == "overtaken"
            self._save_if_due()
        return not self.weight.lost

    def _admit(self) -> _Outcome:
        """Regroups if a newcomer waits, or if the ranks are too few to step."""
        outcome: _Outcome = "undone"
        due = self.job.team.regroup_agreed or not self.job.team.communicator.usable
        while (due or self._below_min_size) and not self._next_batch_is_lost:
            due = False
            if self._regroup() == "overtaken":
                outcome = "overtaken"
        return outcome

    def _poll(self) -> None:
        finished = self._collectives
        while self._poll_due and self._collectives == finished:
            with self._unless_lost():
                super()._poll()
                self._collectives += 1
                return
            self._regroup(admits=False)

    def _check_plan(self) -> None:
        """A rank that would share out other batches than the job's leaves it, and raises."""
        jobs, self._jobs_plan, self._resumed = self._jobs_plan, "", None
        if jobs and jobs != self._own_plan:
            self._generations.end("left")
            raise errors.TensorMismatchError(
                f"this rank calls {self._own_plan}, but the elastic job's ranks call {jobs}"
            )

    def _save_if_due(self) -> None:
        """The next step needs rank 0. So if that dies in here, its successor comes here too."""
        every = self._settings.checkpoint_every
        if every and self.steps % every == 0 and self.steps != self._saved_at:
            try:
                self._save()
            except errors.CheckpointError as error:  # the ranks still have all that it would hold
                _log.error("%s; the job goes on, and tries again in %d steps", error, every)

    def _save(self, stop: Stop = Stop.NO) -> None:
        if (checkpoint := self._generations.checkpoint) is not None and self.job.team.rank == 0:
            self._saved_at, stopped = self.steps, Stop.FOR_GOOD in (stop, self.job.team.stop_agreed)
            course = Course(self._orders, self._epochs if stopped else None)
            if self._epochs is None:  # the program has only loaded the model
                course = self._resumed or course
            with self._rewind.as_at_pause(self.job.replica):
                checkpoint.save(self.job.replica, self.steps, course)
            self._membership.saved = self.steps, monotonic()

    def _advance(self, *, stepped: bool) -> None:
        super()._advance(stepped=stepped)
        self._membership.steps, self._averaged = self.steps, False

    # Regrouping

    @contextlib.contextmanager
    def _unless_lost(self) -> Iterator[None]:
        """Runs a collective. If a rank is lost, the block ends quietly and the group with it."""
        self._membership.busy_since = monotonic()
        try:
            yield
        except LOSSES as error:
            _log.info("rank %d, at step %d: %s", self.job.team.rank, self.steps, error)
            self.job.team.communicator.abort(error)
        finally:
            self._membership.busy_since = None

    def _place(self, *, admits: bool, edited: bool = False, closing: bool = False) -> Place:
        return Place(
            self._jobs_plan or self._own_plan,
            self.weight.rows is not None,
            self._collectives,
            self._poll_due,
            max(self._stop_asked, self.job.team.stop_agreed),
            admits,
            edited,
            closing,
            self._resumed,
        )

    def _regroup(
        self, *, admits: bool = True, edited: bool = False, undo: Callable[[], None] = lambda: None
    ) -> _Outcome:
        """A batch that this rank has a share of is lost, unless other ranks have stepped on it."""
        before = self.steps
        handover = self._generations.advance(self._place(admits=admits, edited=edited), undo)
        assert handover is not None
        self._take_up(handover)
        if handover.jumped:
            self._rewind.end_step()
            if self.catching_up and self._plan is not None:
                self._rewind.mark_lost_step(self.job.replica)
        elif self.steps > before:
            return "completed"
        self.weight.lost |= self.weight.rows is not None
        return "overtaken" if handover.jumped else "undone"

    def _take_up(self, handover: Handover[_Replica]) -> None:
        """Goes on in a new generation, from where its furthest rank is."""
        assert self._generations.job is not None
        self.job, self.steps, self._broken = self._generations.job, handover.first.steps, False
        own, first, everyone = handover.own, handover.first, handover.positions
        level = [each for each in handover.continuing if each.steps == self.steps]
        furthest = max((each.place for each in level), key=lambda place: place.collectives)
        self._collectives = furthest.collectives
        loaded_together = own.place.edited and first.place.edited and own.steps == first.steps
        if (handover.jumped and not loaded_together) or first.standing == "returning":
            self._jobs_plan = first.place.plan
        if handover.jumped or own.place.collectives < furthest.collectives:
            self._poll_due = furthest.poll_due
        if first.place.resumed is not None and handover.jumped:
            self._resumed, self._orders = first.place.resumed, first.place.resumed.orders

        team = self.job.team
        team.stop_asked = self._stop_asked
        # If every member has ended the job, a newcomer must not train on and save over its result.
        ended = Stop.FOR_NOW if all(p.place.closing for p in handover.continuing) else Stop.NO
        team.stop_agreed = max(ended, *(each.place.stopping for each in everyone))
        # The server did not wait for enough ranks if it could admit none.
        too_few = team.size < max(each.setup.min_size for each in everyone)
        self._below_min_size = too_few and not all(each.place.admits for each in everyone)
        # The ranks that had begun the next batch still run the rest of their loop's body. That may
        # hold a collective, so the other ranks go through the body in vain too.
        begun = first.standing == "member" and any(each.place.has_share for each in level)
        among_them = own.place.has_share and own.steps == self.steps and not handover.jumped
        may_matter = self._collectives > 0 or handover.any_jumps
        self._next_batch_is_lost = begun and may_matter and not among_them

    def _complete(self, last: Job[_Replica]) -> None:
        """Takes the step that the other ranks took before the last generation ended."""
        assert last.team.prepared_step is not None
        self.steps -= 1
        apply, last.team.prepared_step = last.team.prepared_step, None
        self._count_step(apply)
        self.job.replica.inherit(last.replica)
