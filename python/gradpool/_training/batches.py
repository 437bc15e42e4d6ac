"""How far a job has come, which batch is next, and what this rank's share of it weighs."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._base import checks
from ..errors import NonFiniteError
from .job import Job
from .replica import Replica

_Replica = TypeVar("_Replica", bound=Replica)


@dataclasses.dataclass
class RankWeight:
    """What the program has said of this rank's weight since the last step.

    Attributes:
        rows: The length of its share of a batch that has yet to be stepped on.
        chosen: A weight that it gave, which outranks that length.
        per_pass: Whether that came from `weighted()`, and so weighs only the coming gradients.
        block_ended: Whether that `with` block has ended.
    """

    rows: int | None = None
    chosen: float | None = None
    per_pass: bool = False
    block_ended: bool = False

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
        self.rows, self.chosen, self.per_pass = None, None, False


class TrainingLoop(Generic[_Replica]):
    """Takes the wrapper's calls to a job with fixed ranks. `ElasticLoop` is for ranks that change.

    Attributes:
        job: The current one.
        steps: How many batches the job has been through, including those that were not finite.
        stepped: Whether the last step changed the model.
        weight: This rank's, which the wrapper shares.
    """

    def __init__(self, job: Job[_Replica], weight: RankWeight) -> None:
        self.job = job
        self.steps = 0
        self.stepped = False
        self.weight = weight
        self._furthest = 0  # of the ends of the calls of `batches` so far

    def batches(self, count: int, size: int, epochs: int, seed: int) -> Iterator[NDArray[np.int64]]:
        """Checks the arguments at once, and returns this rank's shares."""
        count, size = checks.integer("count", count), checks.integer("size", size, at_least=1)
        epochs, seed = checks.integer("epochs", epochs), checks.integer("seed", seed)
        end = epochs * -(-count // size)
        # A first call may well find nothing left, as on a rank that joins or resumes at the end.
        if 0 < end <= min(self.steps, self._furthest):
            raise ValueError(
                f"batches() was called again, but the job has already taken these {end} steps; "
                "one call covers the whole job, so pass it epochs= in place of a loop over them"
            )
        self._furthest = max(self._furthest, end)
        return self._shares(count, size, epochs, seed)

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
        self.job.close(error)

    def _between_steps(self, *, finished: bool) -> None:
        """Called before each batch is cut into shares, and after the last."""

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
        self.stepped, self.job.team.batch = stepped, ""
        self.weight.reset()

    def _shares(self, count: int, size: int, epochs: int, seed: int) -> Iterator[NDArray[np.int64]]:
        per_epoch, shuffled_for, order = -(-count // size), None, np.empty(0, np.int64)
        while True:
            self.job.check_open()
            if self.weight.rows is not None:
                raise RuntimeError(
                    "the next batch was asked for without a step() on the last; call step() for "
                    "every batch, even an empty one"
                )
            self._between_steps(finished=self.steps >= epochs * per_epoch)  # may take it further
            if self.steps >= epochs * per_epoch:
                return
            epoch, number = divmod(self.steps, per_epoch)
            if epoch != shuffled_for:
                shuffled_for, order = epoch, _shuffled(count, seed, epoch)
            batch, team = order[number * size : (number + 1) * size], self.job.team
            # Rounding up gives the lowest ranks the rows of a batch that is too short to go round.
            begin, end = (-(-len(batch) * rank // team.size) for rank in (team.rank, team.rank + 1))
            self.weight.rows = end - begin
            team.batch = f"batch {self.steps} of batches({count}, {size}, seed={seed})"
            yield batch[begin:end].copy()


def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """One epoch's order. RandomState, unlike Generator, gives the same in every NumPy release."""
    words = [*divmod(seed, 1 << 32), *divmod(epoch, 1 << 32)]
    return np.random.RandomState(words).permutation(np.arange(count, dtype=np.int64))
