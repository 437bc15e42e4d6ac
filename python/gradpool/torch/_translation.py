"""A torch optimizer's settings and state in a server's terms, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from .._base.wording import listed
from .._update.optimizers import CLASSES, Optimizer, OptimizerMap, class_name
from .._update.state import State, TensorState
from ._module import ModuleReplica

TorchState: TypeAlias = dict[torch.Tensor, dict[str, Any]]

# StrategyOptions that change torch's arithmetic, and that gp.optim lacks.
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable", "lr_decay", "initial_accumulator_value")
_ADVICE = "use the all_reduce or hierarchical strategy, which take any optimizer"


def groups_of(optimizer: torch.optim.Optimizer, replica: ModuleReplica) -> OptimizerMap:
    """The hyperparameters as they are now. Raises ValueError if `gp.optim` cannot express them."""
    translated = [_translate(optimizer, group) for group in optimizer.param_groups]
    if len(translated) == 1:
        return OptimizerMap.of(translated[0], replica.layout)
    assignment = [0] * len(replica.layout)
    for position, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            assignment[replica.index(parameter)] = position
    return OptimizerMap(translated, assignment)


def to_server(
    state: Mapping[torch.Tensor, Any], groups: OptimizerMap, replica: ModuleReplica
) -> State:
    result = {}
    for parameter, entry in state.items():
        index = replica.index(parameter)
        name, tensors = replica.layout.names[index], dict(entry)
        steps = int(tensors.pop("step", 1))  # which SGD does not count
        arrays = {
            key: replica.array(index, tensor, f"{key} of")[0]
            for key, tensor in tensors.items()
            if tensor is not None
        }
        if steps and arrays:
            result[name] = TensorState(class_name(groups[index]), steps, arrays)
    return result


def from_server(state: State, replica: ModuleReplica) -> TorchState:
    """On the CPU, and for half types in float32 and with their master copy."""
    result: TorchState = {}
    for name, saved in state.items():
        index = replica.layout.index[name]
        parameter = replica.tensor(index)
        wide = torch.promote_types(parameter.dtype, torch.float32)
        entry = result[parameter] = {}
        if saved.optimizer not in ("SGD", None):
            entry["step"] = torch.tensor(float(saved.steps), dtype=torch.float32)
        for key, array in saved.arrays.items():
            entry[key] = torch.empty_like(parameter, dtype=wide, device="cpu")
            replica.store(index, entry[key], array)
    return result


def _translate(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Optimizer:
    # Exact classes only, since a subclass may change the arithmetic.
    name = next((name for name in CLASSES if type(optimizer) is getattr(torch.optim, name)), None)
    if name is None:
        raise ValueError(
            f"a server cannot take the steps of {type(optimizer).__name__}, only those of "
            f"torch.optim's {', '.join(CLASSES)}; {_ADVICE}"
        )
    if unsupported := [option for option in _UNSUPPORTED if group.get(option)]:
        raise ValueError(f"a server's {name} has no {listed(unsupported)}; {_ADVICE}")
    cls = CLASSES["AdamW" if name == "Adam" and group.get("decoupled_weight_decay") else name]
    return cls(**{field.name: group[field.name] for field in dataclasses.fields(cls)})
