"""What a wrapper does when torch.distributed.checkpoint calls its `step()`.

To save or load an optimizer whose `state` is empty, that package first steps it with gradients of
zero, only to learn which tensors the state will have. A wrapper must not take that for a step: it
may come on one rank alone, and the state also looks empty while a server keeps it.
"""

import sys
from collections import defaultdict
from typing import Any

import torch

from .callers import callers

_PACKAGE = "torch.distributed.checkpoint"


def called_by_checkpointing() -> bool:
    """Whether torch.distributed.checkpoint is the caller. Nothing else tells its step apart."""
    if _PACKAGE in sys.modules:
        for frame in callers():
            if frame.f_globals.get("__name__", "").startswith(_PACKAGE):
                return True
    return False


def blank_state(optimizer: torch.optim.Optimizer) -> defaultdict[torch.Tensor, Any]:
    """The state of an optimizer that has its tensors but has taken no step.

    It comes from a step on copies of the parameters, which leaves the optimizer as it was.
    """
    if parts := getattr(optimizer, "parts", None):  # a `CombinedOptimizer`
        return defaultdict(dict, (item for part in parts for item in blank_state(part).items()))
    groups, state = optimizer.param_groups, optimizer.state
    originals: dict[torch.Tensor, torch.Tensor] = {}

    def stand_in(parameter: torch.Tensor) -> torch.Tensor:
        copy = parameter.detach().clone().requires_grad_()
        copy.grad, originals[copy] = parameter.grad, parameter
        return copy

    step = type(optimizer).step
    try:
        optimizer.state, optimizer.param_groups = defaultdict(dict), []
        for group in groups:
            copied = group | {
                "params": [stand_in(p) for p in group["params"] if p.grad is not None]
            }
            if "weight_decay" in copied:  # which would reach the moments
                copied["weight_decay"] = 0.0
            optimizer.param_groups.append(copied)
        getattr(step, "__wrapped__", step)(optimizer)  # without the user's hooks
        blank = {originals.get(key, key): entry for key, entry in optimizer.state.items()}
    finally:
        optimizer.param_groups, optimizer.state = groups, state
    for entry in blank.values():
        if isinstance(entry, dict) and "step" in entry:
            entry["step"] = entry["step"] * 0
    return defaultdict(dict, blank)
