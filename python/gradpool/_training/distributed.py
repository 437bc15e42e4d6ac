"""`DistributedOptimizer` for NumPy arrays."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from .. import _native
from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._base.wording import quoted
from .._collective import Group
from .._native import Tensors
from .._protocol.settings import Staleness
from .._tensors.arrays import ModelLike, as_array
from .._tensors.compression import Compression
from .._tensors.layout import Indices, Layout, Output
from .._update.optimizers import OptimizerMap, Optimizers
from .._update.state import State, TensorState
from .edits import WatchesEdits, sample
from .elastic.carry import Stateful
from .elastic.progress import ElasticProgress, check_arguments
from .elastic.settings import Elastic
from .gradients import RankGradients, checked_weight, gradient_label
from .job import Job
from .options import StrategyOptions
from .progress import ShowsProgress, TrainingProgress
from .reducers.averager import by_index
from .replica import agreed_layout
from .server_access import ServerOrClient
from .strategies.all_reduce import AllReduce
from .strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy
from .strategies.strategy import Strategy
from .subset import Subset
from .team import Team
from .weight import RankWeight

_ArraysJob: TypeAlias = "Job[_Arrays, Strategy]"


@fixed_settings()
class DistributedOptimizer(ShowsProgress, Closing):
    """Trains one model on every rank of a group. The same loop runs under any strategy.

    Construction overwrites `parameters` with rank 0's, or with those of a server that is already
    initialised. Use it from one thread at a time.

    Args:
        parameters: The model, which each step updates in place.
        optimizer: A `gp.optim` optimizer, or one for each tensor by name.
        strategy: A `GradientSyncStrategy`, its name, or "auto".
        group: By default `Group()`, which is then closed with this optimizer.
        server: For the server strategies: anything that the client takes, or a ready client whose
            id is the rank. Without one, rank 0 hosts it.
        buffers: The float tensors that are averaged, not optimised.
        clip_grad_norm: The most that the combined gradient's global norm may be.
        staleness: For the server strategies: how late gradients are damped and dropped.
        compression: For the server strategies: "fp16", "bf16", "int8" or `TopK`.
        elastic: In place of `group`, for the collective strategies: lets ranks die, leave and join.
        carry: With `elastic`, objects such as schedulers, whose `state_dict()` a newcomer takes.
    """

    _progress: TrainingProgress[_ArraysJob]

    def __init__(
        self,
        parameters: ModelLike,
        optimizer: Optimizers | None,
        strategy: GradientSyncStrategy | str = GradientSyncStrategy.ALL_REDUCE,
        *,
        group: Group | None = None,
        server: ServerOrClient | None = None,
        buffers: Iterable[str] | None = None,
        clip_grad_norm: float | None = None,
        staleness: Staleness | None = None,
        compression: Compression = None,
        elastic: Elastic | None = None,
        carry: Iterable[Stateful] = (),
    ) -> None:
        def describe(uses_server: bool) -> _Arrays:
            torch = sys.modules.get("torch")
            if torch is not None and isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(
                    "gp.DistributedOptimizer takes arrays and a gp.optim optimizer; for a torch "
                    "optimizer, use gradpool.torch.DistributedOptimizer(model, optimizer)"
                )
            replica = _Arrays(parameters, buffers)
            if optimizer is not None:
                OptimizerMap.of(optimizer, replica.layout)  # raises before anything is overwritten
            return replica

        def build(job: Job[_Arrays, Strategy]) -> Strategy:
            if job.kind not in SERVER_STRATEGIES:
                return AllReduce(job.team, job.replica, job.options)
            served = SERVER_STRATEGIES[job.kind](job.team, job.replica, job.options)
            served.usual_optimizer = optimizer
            return served

        options = StrategyOptions(
            server, clip_grad_norm, staleness, compression, elastic=elastic is not None
        )
        check_arguments(elastic, carry, strategy, group, server)
        if elastic is None:
            self._progress = TrainingProgress(
                Job(strategy, group, options, describe, build), RankWeight()
            )
        else:
            if not isinstance(buffers, str | None):
                buffers = list(buffers)  # which are read again each time
            describe(False)  # so that a mistake is raised before the job is disturbed
            trainee = _ArraysTrainee(strategy, options, describe, optimizer)
            self._progress = ElasticProgress(elastic, carry, trainee, RankWeight())
        self._given_optimizer = optimizer
        self._attach(self._progress.job)

    def _attach(self, job: _ArraysJob) -> None:
        """Sets up what depends on the job, of which an elastic one has a new one now and then."""
        self._job, layout, optimizer = job, job.replica.layout, self._given_optimizer
        self._optimizers = None if optimizer is None else OptimizerMap.of(optimizer, layout)
        self._everything = Subset.of(len(layout), range(len(layout)))
        self._label = gradient_label(self._job.team.rank)

    @property
    def strategy(self) -> GradientSyncStrategy:
        """The one in use."""
        return self._progress.job.kind

    @property
    def dropped_steps(self) -> int:
        """This rank's asynchronous steps that the server refused as too stale."""
        return self._job.strategy.dropped_steps

    def step(
        self,
        gradients: ModelLike,
        *,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
    ) -> None:
        """Contributes gradients, and updates the parameters in place.

        A missing or None entry counts as zero, but a buffer's is its value, by default the one in
        the parameters. `weight` is this rank's share of the mean, such as its batch size.
        `optimizer` holds for this step alone.
        """
        if self._progress.weight.rows == 0:
            gradients = {}

        def work(job: _ArraysJob, weight: float | None) -> None:
            if job is not self._job:
                self._attach(job)
            self._step(gradients, weight, optimizer)

        self._progress.step(work, weight)

    def _step(
        self, gradients: ModelLike, weight: float | None, optimizer: Optimizers | None
    ) -> None:
        strategy, replica = self._job.running, self._job.replica

        def contribute() -> RankGradients:
            layout = replica.layout
            tensors = layout.read(replica.arranged(gradients), self._label, partial=True)
            if layout.buffers and weight != 0:
                tensors = replica.with_buffers(tensors)
            return RankGradients(
                tensors,
                checked_weight(weight),
                self._everything,
                self._optimizers if optimizer is None else OptimizerMap.of(optimizer, layout),
                chosen=optimizer is not None,
            )

        strategy.step(contribute)

    def join(self) -> None:
        """Waits while other ranks still step. Then all have the same parameters and state."""
        self._progress.join(lambda job: job.running.join())

    def state_dict(self) -> dict[str, Any]:
        """A copy of the optimizer state, as dicts of strings, integers and arrays."""
        return {
            "state": {
                name: {"optimizer": saved.optimizer, "step": saved.steps}
                | {key: array.copy() for key, array in saved.arrays.items()}
                for name, saved in self._progress.job.strategy.state().items()
            }
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()` and the current parameters. Every rank must call it."""
        self._progress.load(
            lambda job: job.running.load(lambda: _parsed(state)),
            alone=lambda job: _collective(job).restore(_parsed(state)),
        )

    def close(self) -> None:
        """Joins, then releases the server and the group if they are its own."""
        self._progress.close(None, self.join)

    def _close_after(self, error: BaseException) -> None:
        self._progress.close(error, self.join)


class _Arrays(WatchesEdits):
    """A `Replica` over the caller's model, whose entries may be replaced between steps."""

    def __init__(self, model: ModelLike, buffers: Iterable[str] | None) -> None:
        self._model = model
        self.layout, _ = Layout.of(model, buffers)
        self.shared: Indices = None
        self.unaveraged: frozenset[int] = frozenset()
        self._own_layout = self.layout
        self._unedited = {}
        if _native.overlapping(self.bind().tensors):
            raise ValueError(
                "two of the parameters share memory; list a tied tensor once, and give it the sum "
                "of its gradients"
            )

    def agree(self, team: Team) -> None:
        """Takes rank 0's order, so that ranks match by name."""
        self.layout = agreed_layout(team, self.layout)

    def bind(self, indices: Indices = None) -> Output:
        return self.layout.write(
            self.arranged(self._model), "parameter {}", indices, read_first=True
        )

    def bind_target(self, indices: Indices, *, while_pushing: bool = False) -> Output:
        return self.bind(indices)

    def fingerprints(self, indices: Indices) -> dict[int, object]:
        return {
            index: sample(array) for index, array in by_index(self.bind(indices).tensors).items()
        }

    def with_buffers(self, given: Tensors) -> Tensors:
        """A step's tensors, with the model's own values for the buffers that are not among them."""
        arrays = by_index(given)
        if not (missing := sorted(self.layout.buffers - arrays.keys())):
            return given
        arrays |= by_index(self.bind(missing).tensors.packed_copy())
        return self.layout.read(list(map(arrays.get, range(len(self.layout)))), "{}", partial=True)

    def arranged(self, model: ModelLike) -> ModelLike:
        """A list follows this rank's order, which may not be the layout's."""
        own = self._own_layout
        if self.layout is not own and isinstance(model, list | tuple) and len(model) == len(own):
            return dict(zip(own.names, model, strict=True))
        return model


class _ArraysTrainee:
    """An elastic job's `Trainee`. The optimizer's state passes from each job to the next."""

    def __init__(
        self,
        strategy: object,
        options: StrategyOptions,
        describe: Callable[[bool], _Arrays],
        optimizer: Optimizers | None,
    ) -> None:
        by_name = dict(sorted(optimizer.items())) if isinstance(optimizer, Mapping) else optimizer
        self.construction = repr(by_name), ""
        self._strategy = strategy
        self._options = options
        self._describe = describe

    def start_job(
        self, group: Group, prepare: Callable[[_ArraysJob], None], last: "_ArraysJob | None"
    ) -> _ArraysJob:
        def build(job: _ArraysJob) -> Strategy:
            prepare(job)
            strategy = AllReduce(job.team, job.replica, job.options)
            if last is not None and (job.team.rank == 0 or job.team.keeps_own):
                strategy.restore(last.strategy.state())
            return strategy

        return Job(self._strategy, group, self._options, self._describe, build)

    def keep_state(self) -> Callable[[], object]:
        return _nothing  # the last job still has it

    def follow(self, job: _ArraysJob, last: _ArraysJob) -> None:
        _collective(job).restore(last.strategy.state())

    def drop_step(self) -> None:
        pass

    def hyperparameters(self) -> bytes:
        return b""  # a gp.optim optimizer never changes

    def take_hyperparameters(self, encoded: bytes) -> None:
        pass


def _nothing() -> None:
    pass


def _collective(job: _ArraysJob) -> AllReduce:
    """An elastic job's strategy."""
    strategy = job.running
    assert isinstance(strategy, AllReduce)
    return strategy


def _parsed(saved: Any) -> State:
    """The inverse of `DistributedOptimizer.state_dict`."""
    entries = saved.get("state") if isinstance(saved, Mapping) else None
    if not isinstance(entries, Mapping):
        raise ValueError(f"expected what state_dict() returns, not {quoted(saved)}")
    state = {}
    for name, entry in entries.items():
        if not isinstance(entry, Mapping) or not {"optimizer", "step"} <= entry.keys():
            raise ValueError(f"the state of {quoted(name)} lacks its 'optimizer' or its 'step'")
        arrays = {
            key: as_array(value, f"{quoted(key)} of {quoted(name)}")
            for key, value in entry.items()
            if key not in ("optimizer", "step")
        }
        state[name] = TensorState(entry["optimizer"], entry["step"], arrays)
    return state
