"""Finds what an elastic job must carry for a newcomer to train as the others do.

An optimizer does not know its schedulers, nor a module its optimizers and averages, so they are
looked for among the interpreter's objects. That is done only as a rank starts.
"""

import gc
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from ..._training.elastic.carry import Stateful
from .._wrapping.wrapper import OptimizerWrapper, parameters_of


def uncarried(
    model: torch.nn.Module, own: torch.optim.Optimizer, carried: Sequence[Stateful]
) -> list[Any]:
    """The module's other optimizers, all their schedulers, and its averages, in a fixed order."""
    found = _instances(torch.optim.Optimizer, LRScheduler, AveragedModel)
    positions = {id(parameter): n for n, parameter in enumerate(model.parameters())}
    # Each optimizer's place. One that wraps another, or that another wraps, has the same groups.
    places = {id(own.param_groups): -1}
    others: list[tuple[tuple[int, int, str], Any]] = []  # each after what it is sorted by
    for each in (*carried, *found):
        if not isinstance(each, torch.optim.Optimizer) or isinstance(each, OptimizerWrapper):
            continue
        if "param_groups" not in vars(each) or id(each.param_groups) in places:
            continue
        if trained := [positions[id(p)] for p in parameters_of(each) if id(p) in positions]:
            places[id(each.param_groups)] = min(trained)
            others.append(((0, min(trained), type(each).__name__), each))
    schedulers = [
        each
        for each in found
        if isinstance(each, LRScheduler)
        and id(getattr(vars(each).get("optimizer"), "param_groups", None)) in places
    ]
    inner = {id(part) for each in schedulers for part in getattr(each, "_schedulers", ())}
    for each in schedulers:
        if id(each) not in inner:
            others.append(((1, places[id(each.optimizer.param_groups)], type(each).__name__), each))

    if not any(isinstance(each, AveragedModel) for each in carried):
        parts = {_shapes(module) for module in model.modules()}
        others += [
            ((2, 0, type(each).__name__), each)
            for each in found
            if isinstance(each, AveragedModel)
            and all(each is not module for module in model.modules())
            and "n_averaged" in vars(each).get("_buffers", ())
            and _shapes(each.module) in parts
        ]

    listed = set(map(id, carried))
    missing = sorted((pair for pair in others if id(pair[1]) not in listed), key=lambda p: p[0])
    for (*_, name), count in Counter(key for key, _ in missing).items():
        if count > 1:
            raise ValueError(
                f"{count} {name}s act on the same parameters, and a newcomer could not tell their "
                "states apart; list them in carry=, or delete those that are no longer used"
            )
    return [each for _, each in missing]


def _instances(*kinds: type) -> list[Any]:
    """Listing all objects would write to each, and so copy the heap that loader workers share."""
    classes = list(kinds)
    for each in classes:
        classes += type.__subclasses__(each)
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), kinds)]


def _shapes(module: torch.nn.Module) -> tuple[torch.Size, ...]:
    return tuple(parameter.shape for parameter in module.parameters())
