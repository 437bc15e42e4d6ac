"""`DistributedOptimizer` for a PyTorch module."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._base import checks
from .._base.fixed_settings import fixed_settings
from .._client.user_warnings import warn
from .._collective import Group
from .._protocol.settings import Staleness
from .._tensors.compression import Compression
from .._training.elastic.carry import Stateful, checked_carry
from .._training.elastic.progress import ElasticProgress, check_arguments
from .._training.elastic.settings import Elastic
from .._training.job import Job
from .._training.options import BufferSync, StrategyOptions
from .._training.progress import ShowsProgress, TrainingProgress
from .._training.server_access import ServerOrClient
from .._training.strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy
from .._training.team import RollCall
from ..errors import NonFiniteError
from ._driver import Driver
from ._hook import GROUP_OF_ONE, torch_world_size
from ._local_step import LocalStep
from ._module import ModuleReplica
from ._server_step import ServerStep
from ._trainee import ModuleTrainee, TorchJob
from ._translation import Translator
from ._wrapper import (
    Closure,
    OptimizerWrapper,
    check_optimizer,
    parameters_of,
    unscale,
    wrapper_step,
)


@fixed_settings(but=["model"])
class DistributedOptimizer(ShowsProgress, OptimizerWrapper):
    """Wraps a torch optimizer, so that an unedited model and loop train on every rank of a group.

    Construction overwrites the model with rank 0's, or with that of a server that is already
    initialised. A step writes only the optimizer's own parameters and the buffers, and does not
    send frozen parameters. The collective strategies take any optimizer; the server strategies take
    those that `gp.optim` has.

    Args:
        strategy, group, server, clip_grad_norm, staleness, compression, elastic, carry: As for
            `gp.DistributedOptimizer`.
        share_frozen: False leaves out the parameters that are frozen now. They are never sent,
            copied or stored, so each rank loads its own.
        buffer_sync: What a step gives the buffers: the ranks' "mean", the "first" rank's values,
            or nothing if they are "local".
        overlap: Whether gradients travel while `backward()` runs, which never changes the result.
            None means where the ranks are on several hosts. True is for the collective strategies.
    """

    # Or GradScaler would skip step() on the rank that overflowed, and leave the others waiting.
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
        share_frozen: bool = True,
        buffer_sync: BufferSync = "mean",
        overlap: bool | None = None,
        elastic: Elastic | None = None,
        carry: Iterable[Stateful] = (),
    ) -> None:
        def describe(uses_server: bool) -> ModuleReplica:
            check_optimizer(torch_optimizer)
            if overlap is not None and checks.flag("overlap", overlap) and uses_server:
                raise ValueError(
                    "overlap=True applies only to the all_reduce and hierarchical strategies"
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
            if group is None and elastic is None and job.team.size == 1 < torch_world_size():
                warn(f"this DistributedOptimizer averages nothing: {GROUP_OF_ONE}")
            if job.kind not in SERVER_STRATEGIES:
                return LocalStep(job.team, job.replica, job.options, torch_optimizer, overlap)
            served = SERVER_STRATEGIES[job.kind](job.team, job.replica, job.options)
            return ServerStep(served, job.replica, torch_optimizer)

        def elastic_job(generation: Group, prepare: Callable[[TorchJob], None]) -> TorchJob:
            def prepare_and_build(job: TorchJob) -> Driver:
                prepare(job)
                return build(job)

            return Job(strategy, generation, options, describe, prepare_and_build)

        options = StrategyOptions(server, clip_grad_norm, staleness, compression, buffer_sync)
        check_arguments(elastic, carry, strategy, group, server)
        self._is_elastic = elastic is not None
        if elastic is None:
            self._progress = TrainingProgress(Job(strategy, group, options, describe, build))
        else:
            trainee = ModuleTrainee(torch_optimizer, elastic_job)
            describe(False)  # so that a mistake is raised before the job is disturbed
            carried = checked_carry(carry)
            for each in carried:
                # Its step() fails until it has scaled something, and a first share may be empty.
                if isinstance(each, torch.amp.GradScaler):
                    each.scale(torch.ones((), device=parameters_of(torch_optimizer)[0].device))
            self._progress = ElasticProgress(elastic, carried, trainee)
        super().__init__(torch_optimizer)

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
        """Averages the gradients and the buffers, and takes one step.

        `weight` is this rank's share of the mean, such as its batch size.
        """
        progress, loss = self._progress, None
        progress.job.running  # noqa: B018 (raises once it is closed)
        if closure is not None and self._is_elastic:  # once, since the step may be tried again
            with torch.enable_grad():
                loss, closure = closure(), None
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # its scheduler looks
        found_inf = getattr(self, "found_inf", None)  # GradScaler.step sets it, and grad_scale
        try:
            overflowed = None if found_inf is None else bool(found_inf)
            if progress.share == 0 and not progress.synchronized:
                self._drop_gradients()
                overflowed = None if found_inf is None else False
            if (scale := getattr(self, "grad_scale", None)) is not None:
                self._driver.averaging_watch.warn_if_averaged()
                unscale(parameters_of(self.optimizer), float(scale))  # each rank has its own
            own = progress.step(lambda job, w: job.running.step(closure, w, overflowed), weight)
            return own if loss is None else loss
        except Exception as error:
            if isinstance(error, NonFiniteError):
                self._driver.note_refusal()
                if found_inf is not None:
                    return loss
            for name in ("found_inf", "grad_scale"):  # GradScaler removes them only on success
                vars(self).pop(name, None)
            raise

    def synchronize(self, *, weight: float | None = None) -> None:
        """Averages the `.grad`s now, for code that reads them before `step()`.

        For the collective strategies. A non-finite gradient is reported by the step.
        """
        if self._progress.share == 0:
            self._drop_gradients()
        self._progress.synchronize(lambda job, w: job.running.synchronize(w), weight)

    def no_sync(self) -> AbstractContextManager[None]:
        """A `with` block for backward passes that only accumulate, so need not be sent early.

        It only saves traffic: the step averages whatever the gradients then are.
        """
        return self._driver.no_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._progress.job.strategy.forget_gradients()
        super().zero_grad(set_to_none)
        if self._progress.share == 0:  # GradScaler.update() fails unless it has seen a gradient
            trained = (p for p in parameters_of(self.optimizer) if p.requires_grad)
            smallest = min(trained, key=torch.Tensor.numel, default=None)
            if smallest is not None and smallest.grad is None:
                dtype = getattr(smallest, "grad_dtype", None)
                smallest.grad = torch.zeros_like(smallest, dtype=dtype)  # which the step drops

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

    def _drop_gradients(self) -> None:
        """For an empty share, whose loss is a mean of nothing, and may have left NaNs."""
        for parameter in self._job.replica.parameters.values():
            parameter.grad = None

    def _close(self, error: BaseException | None) -> None:
        self._blank = None
        self._driver.averaging_watch.close()
        if self._progress.close(error, self._driver.join):
            self._driver.mirror_state()


def _join(job: TorchJob) -> None:
    job.running.join()
    with RollCall(job.team, "the reading of the state", everyone=True):
        job.strategy.mirror_state()
