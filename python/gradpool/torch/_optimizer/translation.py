"""A torch optimizer's settings and state in a server's terms, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec
import torch

from ..._base.wording import listed
from ..._update.optimizers import CLASSES, Optimizer, OptimizerMap, class_name
from ..._update.state import State, TensorState
from .._model.inventory import OptimizerInventory
from .._model.module import ModuleTensors

TorchState: TypeAlias = dict[torch.Tensor, dict[str, Any]]

_TRANSLATED = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")  # in both torch.optim and gp.optim
# Options that change torch's arithmetic, and that gp.optim lacks.
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable", "lr_decay", "initial_accumulator_value")
_ADVICE = "use the all_reduce or hierarchical strategy, which take any optimizer"


class Translator:
    """Expresses a torch optimizer's current hyperparameters as `gp.optim` optimizers."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, own: OptimizerInventory, count: int
    ) -> None:
        """`count` is the number of tensors in the model's layout."""
        self._optimizer = optimizer
        self._own = own
        self._count = count
        self._last: tuple[bytes, object, OptimizerMap] | None = None

    def current(self) -> OptimizerMap:
        """Raises ValueError if `gp.optim` cannot express the hyperparameters."""
        groups, group_of = self._optimizer.param_groups, self._own.group_of
        try:
            settings = msgspec.msgpack.encode([group | {"params": None} for group in groups])
        except TypeError:  # a rate that is a tensor, say, which can change in place
            settings = b""
        if settings and self._last and self._last[0] == settings and self._last[1] is group_of:
            return self._last[2]
        translated = [_translate(self._optimizer, group) for group in groups]
        assignment = [group_of.get(i, 0) for i in range(self._count)] if len(groups) > 1 else ()
        self._last = settings, group_of, OptimizerMap(translated, assignment)
        return self._last[2]


def to_server(
    state: Mapping[torch.Tensor, Any],
    own: OptimizerInventory,
    optimizers: OptimizerMap,
    replica: ModuleTensors,
) -> State:
    """The state of the optimizer's shared parameters, as a server keeps it."""
    result = {}
    for index, parameter in own.parameters.items():
        tensors = dict(state.get(parameter, ()))
        steps = int(tensors.pop("step", 1))  # which SGD does not count
        arrays = {
            key: replica.array(index, tensor, f"{key} of")[0]
            for key, tensor in tensors.items()
            if tensor is not None
        }
        if steps and arrays:
            name = replica.layout.names[index]
            result[name] = TensorState(class_name(optimizers[index]), steps, arrays)
    return result


def from_server(state: State, replica: ModuleTensors) -> TorchState:
    """A server's state as torch tensors on the CPU. Half types' is float32, with a master copy."""
    result: TorchState = {}
    for name, saved in state.items():
        index = replica.layout.index[name]
        parameter = replica.tensor(index)
        wide = torch.promote_types(parameter.dtype, torch.float32)
        entry = result[parameter] = {}
        if saved.optimizer not in ("SGD", None):
            entry["step"] = torch.tensor(float(saved.steps), dtype=torch.float32, device="cpu")
        for key, array in saved.arrays.items():
            entry[key] = torch.empty_like(parameter, dtype=wide, device="cpu")
            replica.store(index, entry[key], array)
    return result


def _translate(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Optimizer:
    """One parameter group as torch would step it, which its constructor may never have checked."""
    name = type(optimizer).__name__
    # Exact classes only, since a subclass may change the arithmetic.
    if name not in _TRANSLATED or type(optimizer) is not getattr(torch.optim, name):
        raise ValueError(
            f"a server cannot take the steps of {name}, only those of "
            f"torch.optim's {', '.join(_TRANSLATED)}; {_ADVICE}"
        )
    defaults = optimizer.defaults
    # torch reads no keys other than those of the defaults.
    settings = {key: value for key, value in group.items() if key in defaults}
    if defaults.get("initial_accumulator_value"):  # which Adagrad applies to every group
        settings["initial_accumulator_value"] = defaults["initial_accumulator_value"]
    if unsupported := [option for option in _UNSUPPORTED if settings.get(option)]:
        raise ValueError(f"a server's {name} has no {listed(unsupported)}; {_ADVICE}")
    if "decoupled_weight_decay" in settings:
        name = "AdamW" if settings["decoupled_weight_decay"] else "Adam"
    if name == "SGD" and not settings["momentum"]:
        settings["nesterov"] = False
    cls = CLASSES[name]
    return cls(**{field.name: settings[field.name] for field in dataclasses.fields(cls)})
