"""The members that the NumPy and the PyTorch `DistributedOptimizer` have in common."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from .._base import checks
from .._base.stopwatch import by_kind
from .._collective import Group, LayoutCache
from .batches import RankWeight, TrainingLoop
from .collectives import Reduction
from .elastic.carry import Stateful
from .elastic.loop import ElasticLoop
from .elastic.settings import Elastic
from .job import Job
from .options import Options
from .plan import BatchPlan, Rows
from .replica import Replica
from .roll_call import Stop
from .strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy, choose
from .strategies.strategy import Strategy

_Replica = TypeVar("_Replica", bound=Replica)


def start_loop(
    options: Options,
    make_replica: Callable[[Options], _Replica],
    collective: type[Strategy[_Replica]],
    weight: RankWeight,
    *,
    group: Group | None,
    elastic: Elastic | None,
    carry: Iterable[Stateful],
) -> TrainingLoop[_Replica]:
    """Returns once this rank has the job's model. The first three arguments are a `Job`'s."""
    start_job = functools.partial(Job, options, make_replica, collective)
    if elastic is None:
        if carry:
            raise ValueError("carry= has no effect without elastic=, since no rank joins later")
        return TrainingLoop(start_job(group), weight)
    if not isinstance(elastic, Elastic):
        raise TypeError(f"elastic must be a gp.Elastic, not {type(elastic).__name__}")
    if group is not None:
        raise ValueError("elastic= replaces group=; give only one of them")
    if options.server is not None or (
        options.strategy != "auto" and choose(options.strategy, [""], False) in SERVER_STRATEGIES
    ):
        raise ValueError(
            "elastic= is for the all_reduce and hierarchical strategies, and takes no server=; "
            "give the address to gp.Elastic"
        )
    # A first replica is made now, so that a mistake is raised before the job is disturbed.
    return ElasticLoop(elastic, carry, make_replica(options), start_job, weight, options.meter)


class BaseOptimizer(Generic[_Replica]):
    _loop: TrainingLoop[_Replica]

    def __enter__(self) -> Self:
        self._loop.will_close = True
        return self

    @property
    def rank(self) -> int:
        """This rank's number.

        In an elastic job it is not the launcher's $RANK, and may change in any call of this
        optimizer. Read it afresh to choose who saves or logs.
        """
        return self._loop.job.team.rank

    @property
    def world_size(self) -> int:
        """How many ranks there are. In an elastic job it changes only in this optimizer's calls."""
        return self._loop.job.team.size

    @property
    def strategy(self) -> GradientSyncStrategy:
        """The one in use."""
        return GradientSyncStrategy(self._loop.job.options.strategy)

    @property
    def steps(self) -> int:
        """How many steps the job has been through, including those refused as not finite."""
        return self._loop.steps

    @property
    def stepped(self) -> bool:
        """Whether the last `step()` changed the model, and so whether a scheduler should follow."""
        return self._loop.stepped

    @property
    def catching_up(self) -> bool:
        """Whether an elastic job has given this rank its state, and awaits it at the next batch.

        That is so for a newcomer, and for a rank that was left behind, whose loader first ends the
        epochs that it missed. Meanwhile `evaluate` and `all_reduce` involve no other rank.
        """
        return self._loop.catching_up

    @property
    def dropped_steps(self) -> int:
        """This rank's asynchronous steps that were past the staleness limit, and only pulled."""
        return self._loop.job.strategy.dropped_steps

    @property
    def timings(self) -> dict[str, float]:
        """The seconds so far spent in "compute", in "transfer", and in a "wait" for other ranks.

        Transfer includes a server's step, and leaves out what overlaps the backward pass. A wait
        includes the trip of the small message by which ranks tell each other that they are there.
        """
        return by_kind(self._loop.job.options.meter.read())

    @contextlib.contextmanager
    def weighted(self, weight: float) -> Iterator[None]:
        """A `with` block around the work on a batch, which gives this rank's share of the mean.

        That is usually the batch's length. It holds until the next step.
        """
        own = self._loop.weight
        own.chosen, own.per_pass, own.block_ended = checks.number("weight", weight), True, False
        try:
            yield
        finally:
            own.block_ended = True

    def batches(self, count: int, size: int, *, epochs: int = 1, seed: int = 0) -> Iterator[Rows]:
        """Yields this rank's share, which may be empty, of batch number `steps` until none is left.

        Each epoch shuffles `range(count)` and cuts it into global batches of `size`, keeping a
        short last one. Call `step()` once for each share. It is weighed by its length unless given
        a `weight`, and an empty share's gradients are ignored.

        If an elastic job loses a share, that step changes nothing, `stepped` is False, and the
        batch comes again. What the loop did meanwhile to the model, the hyperparameters and the
        `carry` is undone; guard anything else with `if opt.stepped`. An edit of the weights before
        `step()` is undone only in a rank's first batch, or where an earlier batch made one too.

        Raises:
            ValueError: It is called again with nothing left. One call covers the whole job.
            TensorMismatchError: The ranks' arguments differ.
        """
        loop, plan = self._loop, BatchPlan(count, size, epochs, seed)
        loop.take_plan(plan)

        def shares() -> Iterator[Rows]:
            while loop.begin_batch(plan, plan.end):
                yield plan.rows(loop.steps, self.rank, self.world_size)

        return shares()

    def stop(self, *, final: bool = False) -> None:
        """Ends every rank's `batches()` or `loader()` at the same step.

        Any rank may call it, from a signal handler too. After the end of a loader's epoch, an
        `evaluate` or an `all_reduce`, no further step is taken. Elsewhere the other ranks hear of
        it in the next step, which is then the last.

        Args:
            final: True keeps an elastic job stopped when it is run again on its checkpoint, unless
                it is given other `epochs`. Otherwise it goes on from there, as after a preemption.
        """
        self._loop.stop(Stop.FOR_GOOD if checks.flag("final", final) else Stop.FOR_NOW)

    def all_reduce(self, tensors: Any, op: str = "mean") -> None:
        """Replaces an array, or each of a list or dict, with its "mean", "sum", "max" or "min".

        It is over the ranks that survive it, and all get the same bits. Every rank calls it between
        the same two steps. A newcomer never has to: before its first step, it is alone.
        """
        self._loop.collective(Reduction(tensors, op, self._layouts))()

    @functools.cached_property
    def _layouts(self) -> LayoutCache:
        return LayoutCache()

    def join(self) -> None:
        """For a rank that has run out of data: waits while the others average among themselves.

        Once all have joined they have the same model and optimizer, and may step again. What the
        optimizer does not train comes from the rank that took the most steps, or else from rank 0,
        and so do torch's hyperparameters, except those that a scheduler sets.

        The wait lasts at most the group's `timeout`, and the others must not call the group's own
        collectives meanwhile. The rank sits out the steps of all its optimizers, so join every one,
        in the same order on each rank, before stepping again. In an elastic job this is a barrier.
        """
        self._loop.join()
