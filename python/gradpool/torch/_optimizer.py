"""`DistributedOptimizer` for a PyTorch module."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from .._base import checks
from .._base.fixed_settings import fixed_settings
from .._client.user_warnings import warn
from .._collective import Group
from .._protocol.settings import Staleness
from .._tensors.compression import Compression
from .._training.job import Job
from .._training.options import BufferSync, StrategyOptions
from .._training.server_access import ServerOrClient
from .._training.strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy
from .._training.team import RollCall
from ..errors import NonFiniteError
from ._driver import Driver
from ._hook import GROUP_OF_ONE, torch_world_size
from ._local_step import LocalStep
from ._module import ModuleReplica
from ._server_step import ServerStep
from ._translation import Translator
from ._wrapper import Closure, OptimizerWrapper, check_optimizer, parameters_of, wrapper_step


@fixed_settings(but=["model"])
class DistributedOptimizer(OptimizerWrapper):
    """Wraps a torch optimizer, so that an unedited model and loop train on every rank of a group.

    Construction overwrites the model with rank 0's, or with that of a server that is already
    initialised. A step writes only the optimizer's own parameters and the buffers, and does not
    send frozen parameters. The collective strategies take any optimizer; the server strategies take
    those that `gp.optim` has.

    Args:
        strategy, group, server, clip_grad_norm, staleness, compression: As for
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

        def build(job: Job[ModuleReplica, Driver]) -> Driver:
            if group is None and job.team.size == 1 < torch_world_size():
                warn(f"this DistributedOptimizer averages nothing: {GROUP_OF_ONE}")
            if job.kind not in SERVER_STRATEGIES:
                return LocalStep(job.team, job.replica, job.options, torch_optimizer, overlap)
            served = SERVER_STRATEGIES[job.kind](job.team, job.replica, job.options)
            return ServerStep(served, job.replica, torch_optimizer)

        options = StrategyOptions(server, clip_grad_norm, staleness, compression, buffer_sync)
        self._job = Job(strategy, group, options, describe, build)
        self._driver = self._job.strategy
        super().__init__(torch_optimizer)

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
        driver = self._job.running
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # its scheduler looks
        found_inf = getattr(self, "found_inf", None)  # GradScaler.step sets it, and grad_scale
        try:
            if (scale := getattr(self, "grad_scale", None)) is not None:
                self._unscale(float(scale))
            return driver.step(closure, weight, None if found_inf is None else bool(found_inf))
        except Exception as error:
            if isinstance(error, NonFiniteError):
                driver.note_refusal()
                if found_inf is not None:
                    return None
            for name in ("found_inf", "grad_scale"):  # GradScaler removes them only on success
                vars(self).pop(name, None)
            raise

    def synchronize(self, *, weight: float | None = None) -> None:
        """Averages the `.grad`s now, for code that reads them before `step()`.

        For the collective strategies. A non-finite gradient is reported by the step.
        """
        self._job.running.synchronize(weight)

    def no_sync(self) -> AbstractContextManager[None]:
        """A `with` block for backward passes that only accumulate, so need not be sent early.

        It only saves traffic: the step averages whatever the gradients then are.
        """
        return self._driver.no_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._driver.forget_gradients()
        super().zero_grad(set_to_none)

    def join(self) -> None:
        """Waits while other ranks still step. Then all have the same model and optimizer."""
        self._job.running.join()
        with RollCall(self._job.team, "the reading of the state", everyone=True):
            self._driver.mirror_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes up rank 0's model as it is now. Every rank must call it."""
        self._blank = None
        self._job.running.load_state_dict(state_dict)

    def _state_dict(self) -> dict[str, Any]:
        return self._driver.state_dict()

    def _unscale(self, scale: float) -> None:
        """Divides by a GradScaler's scale, before averaging since each rank has its own."""
        parameters = parameters_of(self.optimizer)
        if any(p.dtype is torch.float16 and p.requires_grad for p in parameters):
            raise ValueError(
                "GradScaler cannot unscale float16 gradients, since the small ones would become 0; "
                "keep the trained parameters in float32, and use torch.autocast"
            )
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.detach().mul_(1 / scale)

    def _close(self, error: BaseException | None) -> None:
        self._blank = None
        if self._job.close(error, self._driver.join):
            self._driver.mirror_state()
