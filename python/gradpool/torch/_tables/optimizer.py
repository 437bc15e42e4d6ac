"""The torch optimizer of a module's remote tables, whose steps a server takes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._base.wording import quoted
from ..._protocol.settings import Staleness
from ..._update.optimizers import Optimizer, Optimizers, checked
from ..._update.row_rules import check_optimizer
from ...errors import TensorMismatchError
from .table import Client, RemoteTable, core_for, push


class _Weight(torch.Tensor):
    """Stands for a table in `param_groups`. It has no elements, and its `.grad` is the table's."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    table: RemoteTable
    optimizer: Optimizer  # before any scheduler changed it

    @property
    def grad(self) -> torch.Tensor | None:
        return self.table.grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self.table.grad = gradient


class RemoteOptimizer(torch.optim.Optimizer):
    """Steps every remote table in a module, with one push for each client.

    As with any torch optimizer, gradients accumulate until `zero_grad()`, a scheduler sets the
    rate, and GradScaler unscales it and skips it. The server keeps the optimizer's state.

    Args:
        model: A module that is or holds remote tables. Its other parameters need an optimizer of
            their own.
        optimizer: A `gp.optim` optimizer, or a mapping of table names to them, which gives each
            table a parameter group. By default, the server's.
    """

    # GradScaler then calls `step` even after an overflow, and sets two attributes while it does.
    _step_supports_amp_scaling = True

    def __init__(self, model: torch.nn.Module, optimizer: Optimizers | None = None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        tables = [module for module in model.modules() if isinstance(module, RemoteTable)]
        tables = [table for table in tables if not table.is_buffer]
        if not tables:
            raise ValueError(
                "the model has no RemoteEmbedding, RemoteEmbeddings or RemoteEmbeddingBag to step"
            )
        self._is_given = optimizer is not None
        weights = [_weight(table, optimizer) for table in tables]
        apart = isinstance(optimizer, Mapping) or len({each.optimizer for each in weights}) > 1
        groups: dict[object, dict[str, Any]] = {}
        for each in weights:
            key = each.table.name if apart else None, each.optimizer
            groups.setdefault(key, {"params": [], **vars(each.optimizer)})["params"].append(each)
        shared = {
            key: value
            for key, value in vars(weights[0].optimizer).items()
            if all(key in group for group in groups.values())
        }
        super().__init__(list(groups.values()), shared)
        for table in tables:
            table.is_stepped = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses all but its own groups, since a server can step only its tables."""
        given = param_group["params"]
        if not isinstance(given, list) or not all(isinstance(each, _Weight) for each in given):
            raise ValueError(
                "a RemoteOptimizer steps only the remote tables of its model; give other "
                "parameters to a torch.optim optimizer"
            )
        super().add_param_group(param_group)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float | None = None,
        staleness: Staleness | None = None,
    ) -> Any:
        """Pushes the tables' gradients, and returns what `closure` does.

        It waits for this worker's previous round if no lookup has, but not for its own.

        `weight` and `staleness` are as in `push_gradients`, and staleness counts from the oldest
        lookup. A step with no gradient still counts in a round. So does one that GradScaler skips,
        with no weight, if other workers would wait for it.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        done: list[_Weight] = []
        try:
            overflowed = bool(getattr(self, "found_inf", False))
            scale = getattr(self, "grad_scale", None)
            for client, stepped in self._by_client().items():
                brought = self._brought(client, stepped)
                if not overflowed:
                    _push_unscaled(client, list(stepped), scale, weight, brought, staleness)
                elif not core_for(client).settings.takes_lone_steps:
                    push(client, {}, 0.0, brought, staleness)
                done += stepped
        except BaseException:
            for each in done:  # or repeating the step would count them twice
                each.grad = None
            for name in ("found_inf", "grad_scale"):  # or the next scale is multiplied by this one
                vars(self).pop(name, None)
            raise
        return loss

    def _by_client(self) -> dict[Client, dict[_Weight, Optimizer]]:
        """Each table's optimizer, with its group's hyperparameters as they are now."""
        result: dict[Client, dict[_Weight, Optimizer]] = {}
        for group in self.param_groups:
            first = group["params"][0].optimizer
            now = dataclasses.replace(first, **{key: group[key] for key in vars(first)})
            for each in group["params"]:
                result.setdefault(each.table.client, {})[each] = now
        return result

    def _brought(self, client: Client, stepped: dict[_Weight, Optimizer]) -> Optimizers | None:
        """What a push brings. It may step others' tensors in its round, so it covers them all."""
        if not self._is_given and all(each.optimizer == now for each, now in stepped.items()):
            return None
        core, ours = core_for(client), {each.table.name: now for each, now in stepped.items()}
        theirs, spare = core.settings.optimizer, next(iter(ours.values()))
        return {
            name: ours.get(name) or _entry(theirs, name) or spare for name in core.layout().names
        }


def _weight(table: RemoteTable, given: Optimizers | None) -> _Weight:
    choices = core_for(table.client).settings.optimizer if given is None else checked(given)
    if choices is None:
        raise ValueError(
            f"table {quoted(table.name)} has no optimizer; give optimizer= to the server or to "
            "RemoteOptimizer"
        )
    if (optimizer := _entry(choices, table.name)) is None:
        raise TensorMismatchError(f"optimizer has no entry for {quoted(table.name)}")
    if table.handle.requires_grad:
        check_optimizer(optimizer, table.name)
    weight = torch.empty(0, device="cpu").as_subclass(_Weight)
    weight.table, weight.optimizer = table, optimizer
    return weight


def _entry(optimizers: Optimizers | None, name: str) -> Optimizer | None:
    return optimizers.get(name) if isinstance(optimizers, Mapping) else optimizers


def _push_unscaled(
    client: Client, weights: list[_Weight], scale: torch.Tensor | None, *options: Any
) -> None:
    """The tables keep their scaled gradients until the push is accepted, so it can be repeated."""
    gradients = {each.table: gradient for each in weights if (gradient := each.grad) is not None}
    if scale is None:
        push(client, gradients, *options)
        return
    unscaled = {table: gradient * (1 / float(scale)) for table, gradient in gradients.items()}
    push(client, unscaled, *options)
    for table, gradient in unscaled.items():
        table.grad = gradient
