"""The caller's arrays and their `gp.optim` optimizer, as a `Replica`."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import msgspec

from .. import _native
from .._base.wording import quoted
from .._native import Tensors
from .._tensors.arrays import ModelLike, as_array
from .._tensors.layout import Indices, Layout, Output
from .._update.optimizers import OptimizerMap, Optimizers
from .._update.state import State, TensorState
from .._update.stepper import Stepper
from .edits import sample
from .gradients import RankGradients, by_index, checked_weight, gradient_label
from .options import Options
from .replica import Replica, agreed_layout, broadcast_tree
from .roll_call import Team


class ArrayStep(msgspec.Struct):
    """The arguments of a `step()`."""

    gradients: ModelLike
    optimizer: Optimizers | None


class ArrayReplica(Replica):
    """The model's entries may be replaced between steps, so they are bound again each time.

    Attributes:
        stepper: The optimizer's state under a collective strategy, once the ranks have agreed.
    """

    def __init__(
        self,
        model: ModelLike,
        buffers: Iterable[str] | None,
        optimizer: Optimizers | None,
        options: Options,
    ) -> None:
        super().__init__()
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                "gp.DistributedOptimizer takes arrays and a gp.optim optimizer; for a torch "
                "optimizer, use gradpool.torch.DistributedOptimizer(model, optimizer)"
            )
        self._model, self._optimizer, self._clip = model, optimizer, options.clip_grad_norm
        self.layout = self._own_layout = Layout.of(model, buffers)[0]
        if _native.overlapping(self.bind().tensors):
            raise ValueError(
                "two of the parameters share memory; list a tied tensor once, and give it the sum "
                "of its gradients"
            )
        if optimizer is not None:
            OptimizerMap.of(optimizer, self.layout)  # raises before anything is overwritten

    def agree(self, team: Team) -> None:
        """Takes rank 0's order, so that ranks match by name."""
        self.layout = layout = agreed_layout(team, self.layout)[0]
        self.stepper = Stepper(layout, self._clip)
        usual = self._optimizer
        self._optimizers = None if usual is None else OptimizerMap.of(usual, layout)
        self._everything, self._label = self.trained(), gradient_label(team.rank)

    def bind(self, indices: Indices = None) -> Output:
        model = self._arranged(self._model)
        return self.layout.write(model, "parameter {}", indices, read_first=True)

    def fingerprints(self, indices: Indices) -> dict[int, object]:
        return {
            index: sample(array) for index, array in by_index(self.bind(indices).tensors).items()
        }

    def contribute(self, call: ArrayStep, weight: float | None) -> RankGradients:
        layout, chosen = self.layout, call.optimizer
        tensors = layout.read(self._arranged(call.gradients), self._label, partial=True)
        if layout.buffers and weight != 0:
            tensors = self._with_buffers(tensors)
        return RankGradients(
            tensors,
            checked_weight(weight),
            self._everything,
            self._optimizers if chosen is None else OptimizerMap.of(chosen, layout),
            chosen=chosen is not None,
        )

    def state_dict(self, served: State | None = None) -> dict[str, Any]:
        state = self.stepper.export(copy=False) if served is None else served
        return _as_state_dict(state, copy=True)

    def load_state_dict(self, saved: Any) -> None:
        self.stepper = self.stepper.restored(_from_state_dict(saved))

    def snapshot_state(self) -> Callable[[], None]:
        return functools.partial(setattr, self, "stepper", self.stepper)  # which a load replaces

    def share_state(self, team: Team, root: int) -> None:
        saved = broadcast_tree(
            team, root, lambda: _as_state_dict(self.stepper.export(copy=False), copy=False)
        )
        if team.rank != root and not team.keeps_own_state:
            self.load_state_dict(saved)

    def server_optimizer(self) -> Optimizers | None:
        return self._optimizer

    def load_server_state(self, saved: Any) -> State:
        return _from_state_dict(saved)

    def construction(self) -> tuple[str, str]:
        given = self._optimizer
        return repr(dict(sorted(given.items())) if isinstance(given, Mapping) else given), ""

    def inherit(self, last: Self) -> None:
        self.stepper = self.stepper.restored(last.stepper.export(copy=False))

    def _with_buffers(self, given: Tensors) -> Tensors:
        """A step's tensors, with the model's own values for the buffers that are not among them."""
        arrays = by_index(given)
        if not (missing := sorted(self.layout.buffers - arrays.keys())):
            return given
        arrays |= by_index(self.bind(missing).tensors.packed_copy())
        return self.layout.read(list(map(arrays.get, range(len(self.layout)))), "{}", partial=True)

    def _arranged(self, model: ModelLike) -> ModelLike:
        """A list follows this rank's order, which may not be the layout's."""
        own = self._own_layout
        if self.layout is not own and isinstance(model, list | tuple) and len(model) == len(own):
            return dict(zip(own.names, model, strict=True))
        return model


def _as_state_dict(state: State, *, copy: bool) -> dict[str, Any]:
    return {
        "state": {
            name: {"optimizer": saved.optimizer, "step": saved.steps}
            | {key: array.copy() if copy else array for key, array in saved.arrays.items()}
            for name, saved in state.items()
        }
    }


def _from_state_dict(saved: Any) -> State:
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
