"""Prepares a module and its tensors for the collectives between two steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """A `with` block in `eval()` mode and without gradients. Each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # parents first, since train() reaches their children
            if module.training != training:
                module.train(training)


@contextlib.contextmanager
def on_host(tensors: Any) -> Iterator[Any]:
    """Yields the tensors, with stand-ins on the CPU whose values then go back to their devices."""
    moved = []

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor
        moved.append((tensor, copy := tensor.detach().cpu()))
        return copy

    yield tree_map_only(torch.Tensor, stand_in, tensors)
    for tensor, copy in moved:
        tensor.detach().copy_(copy)
