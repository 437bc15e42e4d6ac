"""`DistributedOptimizer` for a PyTorch module."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._compile import _disable_dynamo

from ..._base import checks
from ..._base.fixed_settings import fixed_settings
from ..._collective import Group
from ..._protocol.settings import Staleness
from ..._tensors.compression import Compression
from ..._training.elastic.carry import Stateful, checked_carry
from ..._training.elastic.progress import ElasticProgress, check_arguments
from ..._training.elastic.settings import Elastic
from ..._training.job import Job
from ..._training.options import Average, BufferSync, StrategyOptions
from ..._training.progress import ShowsProgress, TrainingProgress
from ..._training.server_access import ServerOrClient
from ..._training.strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy
from ..._training.team import RollCall
from ...errors import NonFiniteError
from .._model.module import ModuleReplica
from .._wrapping.scaling import CallingScaler, Scaling
from .._wrapping.translation import Translator
from .._wrapping.wrapper import (
    Closure,
    OptimizerWrapper,
    check_optimizer,
    parameters_of,
    wrapper_step,
)
from .backward_hooks import BackwardHooks
from .companions import uncarried
from .driver import Driver
from .listener import DriverListener
from .local_step import LocalStep
from .passes import Passes
from .server_step import ServerStep
from .trainee import ModuleTrainee, TorchJob


@fixed_settings(but=["model"])
class DistributedOptimizer(ShowsProgress, OptimizerWrapper):
    """Wraps a torch optimizer, so that an unedited model and loop train on every rank of a group.

    Under the collective strategies, which take any optimizer, `.grad` is the ranks' mean when
    `backward()` returns. The server strategies take the optimizers that `gp.optim` has.

    Construction overwrites the model with rank 0's, or with that of a server that is already
    initialised. A step writes only the optimizer's own parameters and the buffers, and does not
    send frozen parameters.

    Args:
        strategy, group, server, clip_grad_norm, staleness, compression, elastic, carry: As for
            `gp.DistributedOptimizer`. The module's other optimizers, all their schedulers and its
            `AveragedModel` are carried without being listed.
        average: "step" leaves each rank's `.grad` its own until `step()`, for a program that edits
            it on purpose. The server strategies always do, but without this they refuse such edits.
        share_frozen: False leaves out the parameters that are frozen now. They are never sent,
            copied or stored, so each rank loads its own.
        buffer_sync: What a step gives the buffers: the ranks' "mean", the "first" rank's values,
            or nothing if they are "local". "auto" is the mean for normalisation layers'
            statistics, and otherwise the first rank's values.
        overlap: Whether gradients travel while `backward()` runs, which never changes the result.
            None means where the ranks are on several hosts.
    """

    # Or GradScaler would skip step() on a rank that overflowed, and leave the others waiting.
    _step_supports_amp_scaling = True

    _progress: TrainingProgress[TorchJob]

    def __init__(
        self,
        model: torch.nn.Module,
        torch_optimizer: torch.optim.Optimizer,
        strategy: GradientSyncStrategy | str = "all_reduce",
        *,
        group: Group | None = None,
        server: ServerOrClient | None = None,
        clip_grad_norm: float | None = None,
        staleness: Staleness | None = None,
        compression: Compression = None,
        average: Average = "backward",
        share_frozen: bool = True,
        buffer_sync: BufferSync = "auto",
        overlap: bool | None = None,
        elastic: Elastic | None = None,
        carry: Iterable[Stateful] = (),
    ) -> None:
        def describe(uses_server: bool) -> ModuleReplica:
            check_optimizer(torch_optimizer)
            overlaps = overlap is not None and checks.flag("overlap", overlap)
            if overlaps and (uses_server or average == "step"):
                raise ValueError(
                    "overlap=True applies only to the all_reduce and hierarchical strategies, "
                    "with average='backward'"
                )
            replica = ModuleReplica(
                model, share_frozen=share_frozen, buffer_sync=buffer_sync, any_order=server is None
            )
            # These raise for an optimizer that does not fit, before anything is overwritten.
            own = replica.inventory_of(torch_optimizer)
            if uses_server:
                Translator(torch_optimizer, own, len(replica.layout)).current()
            return replica

        def build(job: TorchJob) -> Driver:
            if job.kind not in SERVER_STRATEGIES:
                return LocalStep(
                    job.team, job.replica, job.options, torch_optimizer, passes, overlap
                )
            served = SERVER_STRATEGIES[job.kind](job.team, job.replica, job.options)
            return ServerStep(served, job.replica, torch_optimizer, passes)

        def elastic_job(generation: Group, prepare: Callable[[TorchJob], None]) -> TorchJob:
            def prepare_and_build(job: TorchJob) -> Driver:
                prepare(job)
                return build(job)

            return Job(strategy, generation, options, describe, prepare_and_build)

        options = StrategyOptions(
            server,
            clip_grad_norm,
            staleness,
            compression,
            buffer_sync,
            average,
            elastic is not None,
        )
        check_arguments(elastic, carry, strategy, group, server)
        self._passes = passes = Passes()
        self._carried: list[Stateful] | None = None  # unless the job is elastic
        self._unchecked_model: torch.nn.Module | None = None  # see _check_carry
        if elastic is None:
            job = Job(strategy, group, options, describe, build)
            self._progress = TrainingProgress(job, passes.weight)
        else:
            trainee = ModuleTrainee(torch_optimizer, elastic_job, passes)
            describe(False)  # so that a mistake is raised before the job is disturbed
            carried = checked_carry(carry)
            carried += uncarried(model, [torch_optimizer], carried)
            for each in carried:
                # Its step() fails until it has scaled something, and a first share may be empty.
                if isinstance(each, torch.amp.GradScaler):
                    each.scale(torch.ones((), device=parameters_of(torch_optimizer)[0].device))
            self._carried, self._unchecked_model = carried, model
            self._progress = ElasticProgress(elastic, carried, trainee, passes.weight)
        super().__init__(torch_optimizer)
        self._listener = DriverListener(self._progress, passes)
        self._hooks = BackwardHooks(self._driver.averageable.values(), self._listener)

    @property
    def _job(self) -> TorchJob:
        return self._progress.job

    @property
    def _driver(self) -> Driver:
        return self._progress.job.strategy

    @property
    def strategy(self) -> GradientSyncStrategy:
        """The one in use."""
        return self._job.kind

    @property
    def dropped_steps(self) -> int:
        """This rank's asynchronous steps that the server refused as too stale."""
        return self._job.strategy.dropped_steps

    @wrapper_step
    def step(self, closure: Closure | None = None, *, weight: float | None = None) -> Any:
        """Averages the buffers and any gradients that are still local, and takes one step.

        `weight` is this rank's share of the mean. It makes the ranks average again, so prefer
        `weighted()`.
        """
        progress, passes, loss = self._progress, self._passes, None
        progress.job.running  # noqa: B018 (raises once it is closed)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # its scheduler looks
        names, index_of = self._job.replica.layout.names, self._driver.index_of
        passes.missed = [
            names[index_of[id(p)]] for p in self._hooks.refresh() if p.grad is not None
        ]
        caller = CallingScaler(self) if "found_inf" in vars(self) else None
        scaling, chosen = Scaling() if caller is None else caller.scaling, passes.weight.chosen
        try:
            if closure is not None and weight is not None:
                passes.weight.chosen = weight  # for the closure's backward pass
            if self._carried is not None:
                self._check_carry(self._carried, caller)
                if closure is not None:  # once, since the step may be tried again
                    with torch.enable_grad():
                        loss, closure = closure(), None
            own = progress.step(lambda job, w: job.running.step(closure, w, scaling), weight)
        except NonFiniteError:
            self._driver.contributions.note_refusal()
            if caller is None:
                raise
            caller.conclude(overflowed=True)
            return loss
        except Exception:
            passes.weight.chosen = chosen
            if caller is not None:
                caller.abandon()
            raise
        if caller is not None:
            caller.conclude(overflowed=False)
        return own if loss is None else loss

    @_disable_dynamo
    def synchronize(self, *, weight: float | None = None) -> None:
        """Averages the `.grad`s now, once every rank has made its last backward pass.

        For the collective strategies, in a loop that sets gradients by hand, gives its `weight`
        late, or makes more passes on some ranks than on others.
        """
        own = self._passes.weight
        self._progress.average(lambda job: job.running.synchronize(own.value(weight)))
        if weight is not None:
            own.chosen = weight

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A `with` block whose backward passes only add to this rank's own gradients."""
        before, self._passes.muted = self._passes.muted, True
        try:
            yield
        finally:
            self._passes.muted = before

    @_disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._hooks.refresh()
        self._passes.weight.drop_spent()
        self._passes.forget(parameters_of(self.optimizer))
        if self._passes.weight.rows == 0:  # GradScaler.update() fails unless it has seen a gradient
            trained = (p for p in parameters_of(self.optimizer) if p.requires_grad)
            smallest = min(trained, key=torch.Tensor.numel, default=None)
            if smallest is not None and smallest.grad is None:
                dtype = getattr(smallest, "grad_dtype", None)
                smallest.grad = torch.zeros_like(smallest, dtype=dtype)  # which has no weight

    def join(self) -> None:
        """Waits while other ranks still step. Then all have the same model and optimizer."""
        self._progress.join(_join)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes up rank 0's model as it is now. Every rank must call it."""
        self._blank = None
        self._progress.load(
            lambda job: job.running.load_state_dict(state_dict),
            alone=lambda job: self.optimizer.load_state_dict(state_dict),
        )

    def _state_dict(self) -> dict[str, Any]:
        return self._driver.state_dict()

    def _check_carry(self, carried: list[Stateful], caller: CallingScaler | None) -> None:
        """Raises if a newcomer would start without something that the steps depend on."""
        missing = []
        if (model := self._unchecked_model) is not None:  # for what was made after the wrapper
            missing = uncarried(model, [self.optimizer], carried)
        if caller is not None and caller.scaler is not None and caller.scaler not in carried:
            missing.append(caller.scaler)
        if missing:
            raise ValueError(
                f"a newcomer to this elastic job would begin its {type(missing[0]).__name__} "
                "anew; create that before the DistributedOptimizer, and list it in carry="
            )
        self._unchecked_model = None

    def _close(self, error: BaseException | None) -> None:
        self._blank = None
        if not self._inherited:
            self._hooks.remove()
        try:
            joined = self._progress.close(error, self._driver.join)
        finally:
            self._passes.held.close()
        if joined:
            self._driver.mirror_state()


def _join(job: TorchJob) -> None:
    job.running.join()
    with RollCall(job.team, "the reading of the state", everyone=True):
        job.strategy.mirror_state()
