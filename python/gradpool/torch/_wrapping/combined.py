"""Several torch optimizers as one, such as Muon for the matrices and AdamW for the rest."""

from collections import defaultdict
from typing import Any

import torch

from .wrapper import Closure, check_optimizer, parameters_of


def as_one_optimizer(given: Any) -> torch.optim.Optimizer:
    """Checks an optimizer, or a list of them."""
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    for optimizer in optimizers:
        check_optimizer(optimizer)
    if not optimizers:
        raise ValueError("the list of optimizers is empty")
    owned = [set(map(id, parameters_of(optimizer))) for optimizer in optimizers]
    if sum(map(len, owned)) > len(set[int]().union(*owned)):
        raise ValueError("two optimizers in the list have the same parameter")
    single: torch.optim.Optimizer = optimizers[0]
    return single if len(optimizers) == 1 else CombinedOptimizer(optimizers)


class CombinedOptimizer(torch.optim.Optimizer):
    """Looks, in its `state_dict()` too, like one optimizer with all its parts' groups in turn."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.parts = optimizers
        torch.optim.Optimizer.__setstate__(self, {})  # which sets up the hooks

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.parts for group in each.param_groups]

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The settings that all have, by which a scheduler tells what it may change."""
        first = self.parts[0].defaults
        return {key: first[key] for key in first if all(key in o.defaults for o in self.parts)}

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        return defaultdict(dict, (item for each in self.parts for item in each.state.items()))

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        for each in self.parts:
            each.state = defaultdict(dict, {p: state[p] for p in parameters_of(each) if p in state})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("there are several inner optimizers; add the group to one of them")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.parts:
            each.zero_grad(set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        """Only the first optimizer is given the closure. The others use the gradients it leaves."""
        first, *others = self.parts
        loss = first.step() if closure is None else first.step(closure)
        for each in others:
            each.step()
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # the global hooks run for each optimizer

    def state_dict(self) -> dict[str, Any]:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        offset = 0
        for number, each in enumerate(self.parts):
            part = dict(each.state_dict())
            whole["state"] |= {offset + key: entry for key, entry in part.pop("state").items()}
            for group in part.pop("param_groups"):
                whole["param_groups"].append(
                    group | {"params": [offset + key for key in group["params"]]}
                )
            whole |= {f"{number}.{key}": value for key, value in part.items()}
            offset += len(parameters_of(each))
        for after in self._optimizer_state_dict_post_hooks.values():
            whole = after(self, whole) or whole
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        whole = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            whole = before(self, whole) or whole
        groups = list(whole["param_groups"])
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            raise ValueError("the state's parameter groups do not match those of the optimizers")
        for number, each in enumerate(self.parts):
            own, groups = groups[: len(each.param_groups)], groups[len(each.param_groups) :]
            keys = [key for group in own for key in group["params"] if key in whole["state"]]
            prefix = f"{number}."
            extras = {k.removeprefix(prefix): v for k, v in whole.items() if k.startswith(prefix)}
            state = {key: whole["state"][key] for key in keys}
            each.load_state_dict({**extras, "state": state, "param_groups": own})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)
