"""Asynchronous SGD with damped staleness."""

import dataclasses
import threading

from .. import optim
from .._base import checks
from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._base.forks import ProcessBound
from .._client.remote_model import RemoteModel, ServerOrClient
from .._native import Tensors
from .._protocol.messages import Done, NoteRefusal, tensor_label
from .._protocol.settings import Settings, Staleness, default_damping
from .._tensors.arrays import Array, ModelLike
from .._tensors.layout import Output
from .._update.optimizers import OptimizerMap
from ..errors import ServerRestartedError, StaleUpdateError


@dataclasses.dataclass(frozen=True)
class AsyncSGDConfig:
    """`torch.optim.SGD`'s hyperparameters, and what to do with late gradients.

    A gradient's staleness `s` is the number of versions that others made while it was computed.
    It is divided by 1 + s, unless the server has a damping of its own. A `staleness_factor`
    multiplies it by `staleness_factor ** s` instead. It is dropped if `s` is above `max_staleness`;
    None drops nothing, which is what shards need. Workers share one momentum, on the server.

    This replaces the server's optimizer and any staleness factor, and the lower of the two limits
    applies. `AsyncSGD` warns where that overrides something that the server was given.
    """

    learning_rate: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 0.0
    max_staleness: int | None = None
    staleness_factor: float | None = None

    def __post_init__(self) -> None:
        for name in ("learning_rate", "momentum", "weight_decay"):
            checks.number(name, getattr(self, name))
        if self.staleness_factor is not None:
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
            `ParameterServerClient` takes, or a ready client (for TLS or compression), which is
            then left open.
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
        self._config = config
        self._lock = threading.Lock()
        self._dropped_steps = 0
        self._closed = False
        self._remote = remote = RemoteModel.connect(
            parameter_server, worker_id, check=_check_quorum
        )
        try:
            remote.check_own(self._optimizer, self._staleness(), "that of AsyncSGDConfig")
            layout = remote.retrying(remote.core.layout)
            remote.attach(layout)
            # Pulls land in the spare and are then swapped in, so that one that fails tears nothing.
            self._parameters, self._spare = (Output(layout.native.empty(None)) for _ in range(2))
            remote.retrying(lambda: remote.pull(self._parameters))
        except BaseException:
            remote.close()
            raise
        self._optimizers = OptimizerMap.of(self._optimizer, layout)
        self._label = tensor_label("gradient", remote.worker_id)

    @property
    def dropped_steps(self) -> int:
        """The steps that were refused as too stale, or that met a restarted server."""
        return self._dropped_steps

    def step(self, gradients: ModelLike, *, learning_rate: float | None = None) -> None:
        """Pushes gradients computed on `get_parameters()`, and takes the server's newest model.

        `learning_rate` replaces the config's for this step alone, which is how schedules work.
        A server that has restarted empty or older is given this worker's parameters, and its
        momentum starts again.

        Raises:
            NonFiniteError, TensorMismatchError: For a NaN or a wrong shape, with nothing changed.
        """
        self._check_process()
        optimizers = self._optimizers
        if learning_rate is not None:
            rate = checks.number("learning_rate", learning_rate)
            optimizers = OptimizerMap([dataclasses.replace(self._optimizer, lr=rate)])
        with self._lock:
            if self._closed:
                raise checks.ClosedError("this AsyncSGD is closed")
            remote, tensors = self._remote, self._bind(gradients)
            staleness = self._staleness()
            try:
                remote.push_pull(tensors, self._spare, groups=optimizers, staleness=staleness)
            except (StaleUpdateError, ServerRestartedError):
                self._dropped_steps += 1
                try:
                    remote.pull(self._spare)
                except ServerRestartedError:
                    remote.recover(self._parameters.tensors, self._spare)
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

    def _staleness(self) -> Staleness:
        limit, factor = self._config.max_staleness, self._config.staleness_factor
        if factor is None:
            return default_damping(self._remote.core.settings.staleness, limit)
        return Staleness(limit, factor)

    def _bind(self, gradients: ModelLike) -> Tensors:
        layout = self._remote.layout
        try:
            return layout.read(layout.match_list(gradients), self._label, partial=True)
        except (ValueError, TypeError):
            self._remote.core.ask(NoteRefusal(), Done)
            raise

    def _close(self, dropped: bool) -> None:
        self._closed = True
        self._remote.close(dropped)


def _check_quorum(settings: Settings) -> None:
    if not settings.takes_lone_steps:
        raise ValueError(
            "AsyncSGD needs a server with a quorum of 1, but this one's rounds wait for "
            f"{settings.quorum or 'all'} workers; give it expected_updates_per_round=1, or "
            "repeats=True"
        )
