"""Asynchronous SGD with damped staleness."""

import dataclasses
import threading

from .. import optim
from .._base import checks
from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._base.forks import ProcessBound
from .._protocol.messages import tensor_label
from .._protocol.settings import Settings, Staleness
from .._tensors.arrays import Array, ModelLike
from .._tensors.layout import Output
from .._update.optimizers import OptimizerMap
from ..errors import ServerRestartedError, StaleUpdateError
from .cautions import warn_if_optimizer_replaced, warn_if_staleness_replaced
from .server_access import ServerAccess, ServerOrClient


@dataclasses.dataclass(frozen=True)
class AsyncSGDConfig:
    """`torch.optim.SGD`'s hyperparameters, and what to do with late gradients.

    A gradient computed `s` versions ago is multiplied by `staleness_factor ** s`, and dropped if
    `s` is above `max_staleness`. None drops nothing, which is what shards need.
    """

    learning_rate: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 0.0
    max_staleness: int | None = None
    staleness_factor: float = 0.9

    def __post_init__(self) -> None:
        for name in ("learning_rate", "momentum", "weight_decay"):
            checks.number(name, getattr(self, name))
        checks.number("staleness_factor", self.staleness_factor, at_most=1)
        if self.max_staleness is not None:
            checks.integer("max_staleness", self.max_staleness)


@fixed_settings("lr", *(field.name for field in dataclasses.fields(AsyncSGDConfig)))
class AsyncSGD(ProcessBound, Closing):
    """One worker of asynchronous training, on a thread or in a process. The constructor pulls.

    Every step goes to the server, which keeps the momentum and judges staleness atomically with
    the update. A step is applied, or counted in `dropped_steps`, or raises.

    Args:
        config: This worker's hyperparameters.
        worker_id: Its node id.
        parameter_server: An initialised server with a quorum of 1, or with `repeats`: anything that
            `ParameterServerClient` takes, or a ready client, which is then left open.
    """

    _remedy = "pass the server's address, and create one in each process"

    def __init__(
        self, config: AsyncSGDConfig, worker_id: int, parameter_server: ServerOrClient
    ) -> None:
        super().__init__()
        if not isinstance(config, AsyncSGDConfig):
            raise TypeError(f"config must be a gp.AsyncSGDConfig, not {type(config).__name__}")
        self._optimizer = optim.SGD(
            config.learning_rate, momentum=config.momentum, weight_decay=config.weight_decay
        )
        self._staleness = Staleness(config.max_staleness, config.staleness_factor)
        self._lock = threading.Lock()
        self._dropped = 0
        self._restarted = False  # from a restart until a pull from the new run has succeeded
        self._closed = False
        self._access = access = ServerAccess(
            parameter_server, worker_id, check=_check_quorum, staleness=self._staleness
        )
        try:
            self._layout = layout = access.repeat(access.core.layout)
            access.attach(layout)
            # Pulls land in the spare and are then swapped in, so that one that fails tears nothing.
            self._parameters, self._spare = (Output(layout.native.empty(None)) for _ in range(2))
            access.repeat(lambda: access.model.pull(self._parameters))
            settings = access.core.settings
            warn_if_optimizer_replaced(settings, self._optimizer, "the SGD of AsyncSGDConfig")
            warn_if_staleness_replaced(settings, self._staleness, "that of AsyncSGDConfig")
        except BaseException:
            access.close()
            raise
        self._optimizers = OptimizerMap.of(self._optimizer, layout)
        self._label = tensor_label("gradient", access.worker_id)

    @property
    def dropped_steps(self) -> int:
        """The steps that were refused as too stale, or that met a restarted server."""
        return self._dropped

    def step(self, gradients: ModelLike, *, learning_rate: float | None = None) -> None:
        """Pushes gradients computed on `get_parameters()`, and takes the server's newest model.

        `learning_rate` replaces the config's for this step alone, which is how schedules work.
        """
        self._check_process()
        optimizers = self._optimizers
        if learning_rate is not None:
            rate = checks.number("learning_rate", learning_rate)
            optimizers = OptimizerMap([dataclasses.replace(self._optimizer, lr=rate)])
        with self._lock:
            if self._closed:
                raise checks.ClosedError("this AsyncSGD is closed")
            if self._restarted:
                self._dropped += 1
            else:
                try:
                    self._exchange(gradients, optimizers)
                except ServerRestartedError:
                    self._restarted = True
            if self._restarted:
                self._access.recover(self._parameters.tensors, self._spare)
                self._restarted = False
            self._parameters, self._spare = self._spare, self._parameters

    def get_parameters(self) -> list[Array]:
        """Copies of the parameters as of the last step. It does not ask the server."""
        self._check_process()
        with self._lock:
            return [array.copy() for array in self._parameters.arrays()]

    def close(self) -> None:
        self._close(dropped=False)

    def _close_after(self, error: BaseException) -> None:
        self._close(dropped=True)

    def _exchange(self, gradients: ModelLike, optimizers: OptimizerMap) -> None:
        """Pushes, and pulls into the spare even if the push is too stale."""
        model = self._access.model
        try:
            tensors = self._layout.read(
                self._layout.match_list(gradients), self._label, partial=True
            )
        except (ValueError, TypeError):
            with model.core.call() as call:
                model.core.note_refusal(call)
            raise
        try:
            model.push_pull(tensors, self._spare, groups=optimizers, staleness=self._staleness)
            return
        except ServerRestartedError:
            self._dropped += 1
            raise
        except StaleUpdateError:
            self._dropped += 1
        model.pull(self._spare)

    def _close(self, dropped: bool) -> None:
        self._closed = True
        self._access.close(dropped)


def _check_quorum(settings: Settings) -> None:
    if settings.quorum != 1 and not settings.repeats:
        raise ValueError(
            "AsyncSGD needs a server with a quorum of 1, but this one's rounds wait for "
            f"{settings.quorum or 'all'} workers; give it expected_updates_per_round=1, or "
            "repeats=True"
        )
