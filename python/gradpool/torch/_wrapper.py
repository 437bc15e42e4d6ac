"""What makes a wrapper pass for the optimizer that it wraps."""

import abc
from collections import defaultdict
from typing import Any

import torch

from .._base.closing import Closing
from .._base.forks import ProcessBound


class OptimizerWrapper(ProcessBound, Closing, torch.optim.Optimizer, abc.ABC):
    """`optimizer` is the wrapped one. Its `load_state_dict` replaces its groups and its state, so
    they are looked up each time."""

    _remedy = "save its state_dict() instead"

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        ProcessBound.__init__(self)
        self.optimizer = optimizer
        # This sets up the hooks, without the new groups that the constructor would make.
        torch.optim.Optimizer.__setstate__(self, {})
        for name, hooks in vars(optimizer).items():
            if name.endswith(("state_dict_pre_hooks", "state_dict_post_hooks")):
                setattr(self, name, hooks)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        return self.optimizer.state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        self.optimizer.state = state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def close(self) -> None:
        self._close(None)

    def _close_after(self, error: BaseException) -> None:
        self._close(error)

    @abc.abstractmethod
    def _close(self, error: BaseException | None) -> None: ...


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, torch.nn.Module):
        raise TypeError("got a module as the optimizer; pass the model first, then its optimizer")
    if not isinstance(optimizer, torch.optim.Optimizer):
        kind = type(optimizer)
        raise TypeError(f"expected a torch.optim.Optimizer, not {kind.__module__}.{kind.__name__}")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
