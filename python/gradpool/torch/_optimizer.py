"""`DistributedOptimizer` for a PyTorch module."""

from typing import Any

import torch

from .._collective import Group
from .._protocol.settings import Staleness
from .._tensors.compression import Compression
from .._training.job import Job
from .._training.roll_call import RollCall
from .._training.server_access import ServerOrClient
from .._training.strategies.all_reduce import AllReduce
from .._training.strategies.choice import GradientSyncStrategy
from .._training.strategies.strategy import StrategyOptions
from ..errors import NonFiniteError
from ._driver import Closure, Driver
from ._local_step import LocalStep
from ._module import ModuleReplica
from ._server_step import ServerStep
from ._sharing import share_hyperparameters
from ._translation import groups_of
from ._wrapper import OptimizerWrapper, check_optimizer, parameters_of


class DistributedOptimizer(OptimizerWrapper):
    """Wraps a torch optimizer, so that an unedited model and loop train on every rank of a group.

    Construction overwrites the model with rank 0's, or with that of a server that is already
    initialised. The other arguments are those of `gp.DistributedOptimizer`. The collective
    strategies take any optimizer; the server strategies take those that `gp.optim` has.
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
    ) -> None:
        def describe(uses_server: bool) -> ModuleReplica:
            check_optimizer(torch_optimizer)
            replica = ModuleReplica(model, any_order=server is None)
            for parameter in parameters_of(torch_optimizer):
                replica.index(parameter)
            if uses_server:
                groups_of(torch_optimizer, replica)
            return replica

        options = StrategyOptions(server, clip_grad_norm, staleness, compression)
        self._job = job = Job(strategy, group, options, describe)
        super().__init__(torch_optimizer)
        self._driver: Driver
        if isinstance(job.strategy, AllReduce):
            self._driver = LocalStep(job.strategy, job.replica, torch_optimizer)
        else:
            self._driver = ServerStep(job.strategy, job.replica, torch_optimizer)
        try:
            self._driver.start()
        except BaseException:
            job.release(failed=False)
            raise

    @property
    def strategy(self) -> GradientSyncStrategy:
        """The one in use."""
        return self._job.kind

    @property
    def dropped_steps(self) -> int:
        """This rank's asynchronous steps that the server refused as too stale."""
        return self._job.strategy.dropped_steps

    def step(self, closure: Closure | None = None, *, weight: float | None = None) -> Any:
        """Averages the gradients and the buffers, and takes one step.

        `weight` is this rank's share of the mean, such as its batch size.
        """
        driver = self._running()
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # its scheduler looks
        found_inf = getattr(self, "found_inf", None)  # GradScaler.step sets it, and grad_scale
        try:
            self._unscale()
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
        self._running().synchronize(weight)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._driver.forget_gradients()
        super().zero_grad(set_to_none)

    def join(self) -> None:
        """Waits while other ranks still step. Then all have the same model and optimizer."""
        self._join()
        with RollCall(self._job.running.communicator, "the reading of the state", everyone=True):
            self._driver.mirror_state()

    def state_dict(self) -> dict[str, Any]:
        """In the wrapped optimizer's format, even where a server keeps the state."""
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes up the model as it is now, so load that first. Every rank must call it."""
        self._running().load_state_dict(state_dict)

    def _running(self) -> Driver:
        self._job.check_open()
        return self._driver

    def _unscale(self) -> None:
        """Before averaging, since each rank's GradScaler has a scale of its own."""
        if (scale := getattr(self, "grad_scale", None)) is not None:
            inverse = 1 / float(scale)
            for parameter in parameters_of(self.optimizer):
                if parameter.grad is not None:
                    parameter.grad.detach().mul_(inverse)

    def _join(self) -> None:
        strategy = self._job.running
        self._driver.forget_gradients()
        if (ahead := strategy.join()) is not None:
            share_hyperparameters(strategy.communicator, self.optimizer, ahead)
            self._driver.follow(ahead)

    def _close(self, error: BaseException | None) -> None:
        if self._job.close(error, self._join):
            self._driver.mirror_state()
