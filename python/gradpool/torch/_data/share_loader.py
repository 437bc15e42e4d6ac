"""What `DistributedOptimizer.loader` returns."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..._training.batches import TrainingLoop
from ..._training.plan import BatchPlan
from .loading import data_loader


class _Share(NamedTuple):
    step: int
    rank: int
    ranks: int


class _ShareSampler:
    """Names a rank's rows from one share to the end of its epoch, as if no rank came or went."""

    first: _Share

    def __init__(self, plan: BatchPlan, first_epoch: int) -> None:
        self._plan, self._first_epoch = plan, first_epoch

    def set_epoch(self, epoch: int) -> None:
        """As a DistributedSampler has. The job's steps decide the order, so it is only a check."""
        if epoch < self._first_epoch:
            raise ValueError(
                f"the loop is at epoch {epoch}, but the job is already at {self._first_epoch}; "
                "write `for epoch in range(loader.epoch, epochs)`"
            )

    def __iter__(self) -> Iterator[list[int]]:
        (first, rank, ranks), per_epoch = self.first, self._plan.per_epoch
        steps = range(first, first - first % per_epoch + per_epoch)
        return (self._plan.rows(step, rank, ranks).tolist() for step in steps)


class ShareLoader:
    """Yields this rank's shares of the batches that are left in the job's present epoch.

    The DataLoader runs ahead, but only taking a share advances the job. If the job then wants
    another share than the one that was prefetched, the DataLoader begins again from there.

    Attributes:
        dataset, batch_size, sampler, batch_sampler: As a DataLoader's. The size is over all ranks.
    """

    def __init__(
        self, loop: TrainingLoop[Any], plan: BatchPlan, dataset: Any, options: Mapping[str, Any]
    ) -> None:
        if not plan.per_epoch:
            raise ValueError(f"{plan.described()} has no batch")
        self.dataset, self._loop, self._plan = dataset, loop, plan
        self.batch_size = plan.size
        self.sampler = self.batch_sampler = _ShareSampler(plan, self._jobs_epoch)
        self._data_loader = data_loader(dataset, self.sampler, options)
        loop.take_plan(plan)
        self._began_stopped = bool(loop.job.team.stop_agreed)
        self._prefetching: Iterator[Any] = iter(())
        self._next: _Share | None = None  # that it will yield
        self._passes = 0  # that the program has iterated to their end
        self._programs_epoch = self.epoch  # which lags if the job has gone on without this rank

    @property
    def epoch(self) -> int:
        """The job's, from 0. It is `epochs` on joining or resuming a job that has stopped."""
        spinning = self._passes > self._plan.epochs  # as in `while loader.epoch < epochs`
        late = self._began_stopped or self._loop.catching_up or spinning
        return self._plan.epochs if late and self._loop.job.team.stop_agreed else self._jobs_epoch

    @property
    def _jobs_epoch(self) -> int:
        return min(self._loop.steps // self._plan.per_epoch, self._plan.epochs)

    @property
    def weight(self) -> int:
        """The rows in the share that awaits its step, or 0 if they are another rank's."""
        return self._loop.weight.rows or 0

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._plan.per_epoch

    def __iter__(self) -> Iterator[Any]:
        loop, plan = self._loop, self._plan
        if self._passes >= plan.epochs and loop.steps >= plan.end:
            raise ValueError(
                f"the loader was made with epochs={plan.epochs}, and is being iterated once more; "
                "give loader() the number of epochs that the loop runs"
            )
        if loop.weight.rows is not None:  # after a break before step(), or a look at one batch
            loop.drop_batch()
        epoch = self._programs_epoch = self._programs_epoch if loop.catching_up else self.epoch
        try:
            while loop.begin_batch(plan, min((epoch + 1) * plan.per_epoch, plan.end)):
                share = _Share(loop.steps, loop.job.team.rank, loop.job.team.size)
                if share != self._next:
                    self._stop_prefetching()
                    self.sampler.first = share
                    self._prefetching = iter(self._data_loader)
                self._next = _Share(share.step + 1, share.rank, share.ranks)
                yield next(self._prefetching)
        finally:
            self._stop_prefetching()
        self._programs_epoch, self._passes = epoch + 1, self._passes + 1
        loop.end_epoch()

    def close(self) -> None:
        """Ends persistent workers too. Closing the optimizer does this."""
        self._stop_prefetching()
        self._data_loader._iterator = None

    def _stop_prefetching(self) -> None:
        """A DataLoader's workers end with the last reference to its iterator."""
        self._prefetching, self._next = iter(()), None
