"""How far a job has come, and which batch is next. Both `DistributedOptimizer`s keep one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._base import checks
from ..errors import NonFiniteError
from .job import Job
from .strategies.choice import GradientSyncStrategy
from .weight import RankWeight

_Job = TypeVar("_Job", bound=Job[Any, Any])
_Result = TypeVar("_Result")


class TrainingProgress(Generic[_Job]):
    """Counts the steps of a job with fixed ranks. `ElasticProgress` is for ranks that change.

    Its methods take the wrapper's own work as a function of the job and this rank's weight.

    Attributes:
        job: The current one.
        steps: How many batches the job has been through, including those that were not finite.
        stepped: Whether the last step changed the model.
        weight: This rank's, which the wrapper shares.
    """

    def __init__(self, job: _Job, weight: RankWeight) -> None:
        self.job = job
        self.steps = 0
        self.stepped = False
        self.weight = weight
        self._dropped = 0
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

    def step(
        self, work: Callable[[_Job, float | None], _Result], weight: float | None
    ) -> _Result | None:
        job, self.stepped = self.job, False
        try:
            result = work(job, self.weight.value(weight))
        except NonFiniteError:
            self._count(stepped=False)
            raise
        stepped = True
        if job.kind is GradientSyncStrategy.ASYNCHRONOUS:  # whose server may drop a stale step
            dropped, self._dropped = self._dropped, job.strategy.dropped_steps
            stepped = dropped == self._dropped
        self._count(stepped=stepped)
        return result

    def average(self, work: Callable[[_Job], object]) -> None:
        """Makes a mean ahead of the step."""
        work(self.job)

    def join(self, work: Callable[[_Job], object]) -> None:
        work(self.job)
        self.weight.chosen, self.weight.per_pass = None, False

    def load(self, work: Callable[[_Job], object], alone: Callable[[_Job], object]) -> None:
        """Loads a state: by `work` together with the other ranks, or by `alone` without them."""
        work(self.job)

    def close(self, error: BaseException | None, join: Callable[[], object]) -> bool:
        """Returns whether it joined."""
        return self.job.close(error, join)

    def _between_steps(self, *, finished: bool) -> None:
        """Called before each batch is cut into shares, and after the last."""

    def _count(self, *, stepped: bool) -> None:
        self.steps += 1
        self.stepped, self.job.team.batch = stepped, None
        self.weight.reset()

    def _shares(self, count: int, size: int, epochs: int, seed: int) -> Iterator[NDArray[np.int64]]:
        per_epoch, shuffled_for, order = -(-count // size), None, np.empty(0, np.int64)
        while True:
            self.job.running  # noqa: B018 (raises once it is closed)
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
            team.batch = self.steps, count, size, seed
            yield batch[begin:end].copy()


def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """One epoch's order. RandomState, unlike Generator, gives the same in every NumPy release."""
    words = [*divmod(seed, 1 << 32), *divmod(epoch, 1 << 32)]
    return np.random.RandomState(words).permutation(np.arange(count, dtype=np.int64))


class ShowsProgress:
    """The part of both `DistributedOptimizer`s that shows their `TrainingProgress`."""

    _progress: TrainingProgress[Any]

    @property
    def rank(self) -> int:
        """This rank's number. In an elastic job it may change in any call of this optimizer."""
        rank: int = self._progress.job.team.rank
        return rank

    @property
    def world_size(self) -> int:
        size: int = self._progress.job.team.size
        return size

    @property
    def steps(self) -> int:
        """How many steps the job has been through, including those refused as not finite."""
        return self._progress.steps

    @property
    def stepped(self) -> bool:
        """Whether the last `step()` changed the model, and so whether a scheduler should follow."""
        return self._progress.stepped

    @contextlib.contextmanager
    def weighted(self, weight: float) -> Iterator[None]:
        """A `with` block around the work on a batch, which gives this rank's share of the mean.

        That is usually the batch's length. It holds until the next step.
        """
        own = self._progress.weight
        own.chosen, own.per_pass, own.spent = checks.number("weight", weight), True, False
        try:
            yield
        finally:
            own.spent = True

    def batches(
        self, count: int, size: int, *, epochs: int = 1, seed: int = 0
    ) -> Iterator[NDArray[np.int64]]:
        """Yields this rank's share, which may be empty, of batch number `steps` until none is left.

        Each epoch shuffles `range(count)` and cuts it into global batches of `size`. Call `step()`
        after each share, and it is weighed by its length. A batch that lost a share comes again.
        """
        return self._progress.batches(count, size, epochs, seed)
