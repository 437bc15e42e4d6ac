"""How far a job has come, which batch is next, and what this rank's share of it weighs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._base.stopwatch import STOPPED
from ..errors import NonFiniteError
from .collectives import Collective
from .job import Job
from .plan import BatchPlan
from .replica import Replica
from .roll_call import RollCall, Stop
from .strategies.choice import GradientSyncStrategy

_Replica = TypeVar("_Replica", bound=Replica)
_Result = TypeVar("_Result")


@dataclasses.dataclass
class RankWeight:
    """What the program has said of this rank's weight since the last step.

    Attributes:
        rows: The length of its share of a batch that has yet to be stepped on.
        chosen: A weight that it gave, which outranks that length.
        per_pass: Whether that came from `weighted()`, and so weighs only the coming gradients.
        block_ended: Whether that `with` block has ended.
        lost: Whether the coming step will change nothing, since the job's ranks have changed.
    """

    rows: int | None = None
    chosen: float | None = None
    per_pass: bool = False
    block_ended: bool = False
    lost: bool = False

    def value(self, given: float | None = None) -> float | None:
        """The weight, in a call that was `given` one or not. An empty share weighs nothing."""
        if self.rows == 0:
            return 0
        if given is not None:
            return given
        return self.rows if self.chosen is None else self.chosen

    @property
    def of_pass(self) -> float | None:
        """The weight from `weighted()`, if there is one."""
        return self.chosen if self.per_pass else None

    def clear_with_gradients(self) -> None:
        """For gradients that are cleared without a step, and take their weight with them."""
        if self.per_pass and self.block_ended:
            self.chosen, self.per_pass = None, False

    def reset(self) -> None:
        self.rows, self.chosen, self.per_pass, self.lost = None, None, False, False


class TrainingLoop(Generic[_Replica]):
    """Takes the wrapper's calls to a job with fixed ranks. `ElasticLoop` is for ranks that change.

    Attributes:
        job: The current one.
        steps: How many batches the job has been through, including those that were not finite.
        stepped: Whether the last step changed the model.
        weight: This rank's, which the wrapper shares.
        will_close: Whether a `with` block makes sure of that.
    """

    def __init__(self, job: Job[_Replica], weight: RankWeight) -> None:
        self.job = job
        self.steps = 0
        self.stepped = False
        self.weight = weight
        self.will_close = False
        self._furthest = 0  # of the ends of the plans so far
        self._stop_asked = Stop.NO
        # A program decides to stop after an epoch or a collective. So the ranks then take a roll
        # call before their next batch. Otherwise the news travels with the next step.
        self._poll_due = False

    @property
    def catching_up(self) -> bool:
        """Whether this rank has been given the job's state, and has yet to reach the job's step."""
        return False

    def take_plan(self, plan: BatchPlan) -> None:
        """A first plan may well have nothing left, as on a rank that joins at the end."""
        if self._furthest and self.job.team.stop_agreed:
            raise ValueError("stop() has ended this optimizer's batches; create a new one to go on")
        if 0 < plan.end <= min(self.steps, self._furthest):
            raise ValueError(
                f"{'loader' if plan.pads else 'batches'}() was called again, but the job has "
                f"already taken these {plan.end} steps; one call covers the whole job, so pass it "
                "epochs= in place of a loop over them" + ". To validate, use evaluate()" * plan.pads
            )
        self._furthest = max(self._furthest, plan.end)

    def begin_batch(self, plan: BatchPlan, until: int) -> bool:
        """Makes batch number `steps` the coming step's, unless that is `until` or all must stop."""
        self.job.check_open()
        if self.weight.rows is not None:
            raise RuntimeError(
                "the next batch was asked for without a step() on the last; call step() for every "
                "batch, even an empty one, and in place of a DataLoader that prefetches from "
                "batches(), use loader()"
            )
        if not self._reaches_batch(plan, until):
            return False
        team = self.job.team
        self.weight.rows = plan.weight(self.steps, team.rank, team.size)
        team.batch = f"batch {self.steps} of {plan.described(with_epochs=False)}"
        return True

    def drop_batch(self) -> None:
        """For a share that the program has left without a step. The batch then comes again."""
        self.job.team.batch = ""
        self.weight.reset()

    def end_epoch(self) -> None:
        self._poll_due |= not self.catching_up

    def collective(self, work: Collective[_Result]) -> _Result:
        self.job.check_open()
        result = work.attempt(self.job.team)
        self._poll_due = True
        return result

    def stop(self, how: Stop) -> None:
        if self.job.options.strategy is GradientSyncStrategy.ASYNCHRONOUS:
            raise ValueError(
                "stop() does not apply to the asynchronous strategy, whose ranks share no steps; "
                "leave each rank's loop with break"
            )
        self._stop_asked = self.job.team.stop_asked = max(self._stop_asked, how)

    def step(self, call: Any, weight: float | None) -> None:
        """`call` holds the other arguments of the wrapper's step(). The job must be open."""
        self.stepped = False
        self._count_step(self.job.strategy.step, call, self.weight.value(weight))

    def average(self, work: Callable[[_Replica], object]) -> None:
        """Runs `work`, which averages gradients ahead of the step."""
        self.job.check_open()
        work(self.job.replica)

    def join(self) -> None:
        self.job.check_open()
        self.job.strategy.join()
        self.weight.chosen, self.weight.per_pass = None, False

    def load_state_dict(self, saved: Any) -> None:
        self.job.check_open()
        self.job.strategy.load_state_dict(saved)

    def close(self, error: BaseException | None) -> None:
        try:
            self.job.close(error)
        finally:
            self.job.options.meter.switch(STOPPED)

    def _reaches_batch(self, plan: BatchPlan, until: int) -> bool:
        team = self.job.team
        if team.size == 1:
            team.stop_agreed = max(team.stop_agreed, team.stop_asked)
        if self._poll_due and self.steps < until and not team.stop_agreed:
            self._poll()
        return self.steps < until and not self.job.team.stop_agreed

    def _poll(self) -> None:
        if self.job.options.strategy is not GradientSyncStrategy.ASYNCHRONOUS:
            with RollCall(self.job.team, "the beginning of a batch"):
                pass
        self._poll_due = False

    def _count_step(self, step: Callable[..., None], *arguments: Any) -> None:
        """Takes a step. One that is not finite, or is dropped as stale, uses up its batch too."""
        strategy = self.job.strategy
        dropped = strategy.dropped_steps
        try:
            step(*arguments)
        except NonFiniteError:
            self._advance(stepped=False)
            raise
        self._advance(stepped=strategy.dropped_steps == dropped)

    def _advance(self, *, stepped: bool) -> None:
        self.steps += 1
        self.stepped, self.job.team.batch, self._poll_due = stepped, "", False
        self.weight.reset()
