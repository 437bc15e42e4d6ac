"""`DistributedOptimizer` for NumPy arrays."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _native
from .._base.closing import Closing
from .._base.wording import quoted
from .._collective import Communicator, Group
from .._protocol.settings import Staleness
from .._tensors.arrays import ModelLike, as_array
from .._tensors.compression import Compression
from .._tensors.layout import Layout, Output
from .._update.optimizers import OptimizerMap, Optimizers
from .._update.state import State, TensorState
from .job import Job, agreed_layout
from .server_access import ServerOrClient
from .strategies.choice import GradientSyncStrategy
from .strategies.strategy import RankGradients, StrategyOptions, checked_weight


class DistributedOptimizer(Closing):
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
    """

    def __init__(
        self,
        parameters: ModelLike,
        optimizer: Optimizers | None,
        strategy: GradientSyncStrategy | str = GradientSyncStrategy.ALL_REDUCE,
        *,
        group: Group | None = None,
        server: ServerOrClient | None = None,
        buffers: Iterable[str] = (),
        clip_grad_norm: float | None = None,
        staleness: Staleness | None = None,
        compression: Compression = None,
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

        options = StrategyOptions(server, clip_grad_norm, staleness, compression)
        self._job = Job(strategy, group, options, describe)
        self._groups = (
            None if optimizer is None else OptimizerMap.of(optimizer, self._job.replica.layout)
        )

    @property
    def strategy(self) -> GradientSyncStrategy:
        """The one in use."""
        return self._job.kind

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

        A missing or None entry counts as zero, and a buffer's entry is its value. `weight` is this
        rank's share of the mean, such as its batch size. `optimizer` holds for this step alone.
        """
        strategy = self._job.running

        def contribute() -> RankGradients:
            return RankGradients(
                strategy.read(self._job.replica.arranged(gradients)),
                checked_weight(weight),
                self._groups if optimizer is None else OptimizerMap.of(optimizer, strategy.layout),
                chosen=optimizer is not None,
            )

        strategy.step(contribute)

    def join(self) -> None:
        """Waits while other ranks still step. Then all have the same parameters and state."""
        self._job.running.join()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the optimizer state, as dicts of strings, integers and arrays."""
        return {
            "state": {
                name: {"optimizer": saved.optimizer, "step": saved.steps}
                | {key: array.copy() for key, array in saved.arrays.items()}
                for name, saved in self._job.strategy.state().items()
            }
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()` and the current parameters. Every rank must call it."""
        self._job.running.load(lambda: _parsed(state))

    def close(self) -> None:
        """Joins, then releases the server and the group if they are its own."""
        self._job.close(None, self.join)

    def _close_after(self, error: BaseException) -> None:
        self._job.close(error, self.join)


class _Arrays:
    """A `Replica` over the caller's model, whose entries may be replaced between steps."""

    def __init__(self, model: ModelLike, buffers: Iterable[str]) -> None:
        self._model = model
        self.layout, _ = Layout.of(model, buffers)
        self._own_layout = self.layout
        if _native.overlapping(self.bind().tensors):
            raise ValueError(
                "two of the parameters share memory; list a tied tensor once, and give it the sum "
                "of its gradients"
            )

    def agree(self, communicator: Communicator) -> None:
        """Takes rank 0's order, so that ranks match by name."""
        self.layout = agreed_layout(communicator, self.layout)

    def bind(self) -> Output:
        return self.layout.write(self.arranged(self._model), "parameter {}", read_first=True)

    def arranged(self, model: ModelLike) -> ModelLike:
        """A list follows this rank's order, which may not be the layout's."""
        own = self._own_layout
        if self.layout is not own and isinstance(model, list | tuple) and len(model) == len(own):
            return dict(zip(own.names, model, strict=True))
        return model


def _parsed(saved: Any) -> State:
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
