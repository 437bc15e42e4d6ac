"""Which tensors a module and its optimizer hold, and whether that has changed since wrapping."""

import operator
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from ..._base.wording import quoted
from ..._tensors.names import plain_name
from .._tables.table import handles_in

_values = operator.methodcaller("values")

_WRAP_AGAIN = "close the wrapper, change the model, and then wrap it again"


class ModuleInventory:
    """A module's deduplicated parameters and persistent buffers, as they were at construction.

    The names are those of the uncompiled module, whether or not it went through `torch.compile`.

    Attributes:
        parameters: Those that are shared with other workers.
        left_out: Those that `share_frozen=False` keeps to this worker.
        handles: The remote tables' empty parameters, which are in neither of those.
        buffers: Each one's module and attribute, since a module may replace a buffer at any time.
    """

    def __init__(self, model: torch.nn.Module, share_frozen: bool) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        _check_not_sharded(model)
        self._model = model
        self._share_frozen = share_frozen
        self.parameters: dict[str, torch.Tensor] = {}
        self.left_out: dict[str, torch.Tensor] = {}
        for name, parameter in _named_parameters(model).items():
            shared = share_frozen or parameter.requires_grad
            (self.parameters if shared else self.left_out)[name] = parameter
        self.handles = handles_in(model)
        self.buffers: dict[str, tuple[torch.nn.Module, str]] = {}
        seen = set(map(id, model.parameters()))
        for name, module, key in _persistent_buffers(model):
            if id(getattr(module, key)) not in seen:
                seen.add(id(getattr(module, key)))
                self.buffers[name] = module, key
        self._remember_tree()

    def sparse_tables(self) -> list[str]:
        """The shared parameters that belong to an embedding with `sparse=True`."""
        kinds = torch.nn.Embedding | torch.nn.EmbeddingBag
        weights = {id(m.weight) for m in self._model.modules() if isinstance(m, kinds) and m.sparse}
        return [name for name, parameter in self.parameters.items() if id(parameter) in weights]

    def check_unchanged(self) -> None:
        """Raises if the module now has a parameter that would not be kept in step."""
        now = list(chain.from_iterable(map(_values, self._tables)))
        if len(now) != len(self._entries) or not all(map(operator.is_, now, self._entries)):
            self._compare()
            self._remember_tree()
        for name, parameter in self.left_out.items():
            if parameter.requires_grad:
                raise ValueError(
                    f"parameter {quoted(name)} has been unfrozen, but share_frozen=False left it "
                    "out as frozen; unfreeze it before wrapping, or use share_frozen=True"
                )

    def _remember_tree(self) -> None:
        """Notes every module's parameters and children, which a step can compare without a walk."""
        self._tables: list[Any] = [
            table for each in self._model.modules() for table in (each._parameters, each._modules)
        ]
        self._entries = list(chain.from_iterable(map(_values, self._tables)))

    def _compare(self) -> None:
        """Allows parameters to be renamed or removed, and frozen ones that are not shared."""
        _check_not_sharded(self._model)
        known = set(map(id, self.parameters.values()))
        left_out = {}
        for name, parameter in _named_parameters(self._model).items():
            if self.parameters.get(name, parameter) is not parameter:
                raise ValueError(
                    f"parameter {quoted(name)} was replaced after the model was wrapped, so the "
                    f"workers' copies would drift apart; {_WRAP_AGAIN}"
                )
            if id(parameter) not in known:
                if self._share_frozen or (parameter.requires_grad and name not in self.left_out):
                    raise ValueError(
                        f"parameter {quoted(name)} was added after the model was wrapped, so the "
                        f"workers' copies would drift apart; {_WRAP_AGAIN}"
                    )
                left_out[name] = parameter
        self.left_out = left_out
        for name, module, key in _persistent_buffers(self._model):
            if name in self.buffers:
                self.buffers[name] = module, key


class OptimizerInventory:
    """Where an optimizer's parameters are in a model's layout. Call `refresh` before each use.

    Attributes:
        group_of: The position of each shared parameter's group, by its index in the layout. It is
            replaced by a new object whenever the groups change.
        parameters: The shared parameters by index, in increasing order, which all ranks share.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, module: ModuleInventory, index: Mapping[str, int]
    ) -> None:
        self._optimizer = optimizer
        self._module = module
        self._indices = {id(p): index[name] for name, p in module.parameters.items()}
        self._groups: list[list[torch.Tensor]] = []  # which keeps their ids from being reused
        self._ids: list[list[int]] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Follows changes to the groups. Raises for a parameter that would not be kept in step."""
        ids = [list(map(id, group["params"])) for group in self._optimizer.param_groups]
        if ids != self._ids:
            self._locate([list(group["params"]) for group in self._optimizer.param_groups])
            self._ids = ids
        for name, parameter in self._left_out:
            if parameter.grad is not None:
                raise ValueError(
                    f"parameter {quoted(name)} has a gradient, but share_frozen=False left it out "
                    "as frozen; set its .grad to None, or use share_frozen=True"
                )

    def _locate(self, groups: list[list[torch.Tensor]]) -> None:
        unshared = {id(p): name for name, p in self._module.left_out.items()}
        group_of, parameters, left_out = {}, {}, []
        for position, group in enumerate(groups):
            for parameter in group:
                if (index := self._indices.get(id(parameter))) is not None:
                    group_of[index], parameters[index] = position, parameter
                elif id(parameter) in unshared:
                    left_out.append((unshared[id(parameter)], parameter))
                elif parameter not in self._module.handles:
                    raise ValueError(
                        f"the optimizer has a parameter of shape {tuple(parameter.shape)} that the "
                        "model lacks; pass a module that holds them all, such as a "
                        "torch.nn.ModuleList"
                    )
        self.group_of = group_of
        self.parameters = {index: parameters[index] for index in sorted(parameters)}
        self._groups, self._left_out = groups, left_out


def _check_not_sharded(model: torch.nn.Module) -> None:
    """Looks for torch's classes only if they have been imported, which is slow."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    fsdp = sys.modules.get("torch.distributed.fsdp")
    # Between a forward pass and its backward pass, FSDP's parameters are plain tensors.
    wrappers = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    tensors = chain(model.named_parameters(), model.named_buffers())
    causes = chain(
        (
            f"{f'module {quoted(name)}' if name else 'the model'} is under FSDP"
            for name, module in model.named_modules()
            if isinstance(module, wrappers)
        ),
        (f"tensor {quoted(name)} is a DTensor" for name, t in tensors if isinstance(t, dtensor)),
    )
    for cause in causes:
        raise ValueError(
            f"{cause}, but gradpool needs the whole model on every rank; pass a module that is not "
            'sharded, or keep FSDP and give it the backend: init_process_group("gradpool")'
        )


def _named_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    named: dict[str, torch.Tensor] = {}
    handles = handles_in(model)
    for name, parameter in model.named_parameters():
        if parameter in handles:
            continue
        if named.setdefault(plain_name(name), parameter) is not parameter:
            raise ValueError(f"two parameters are both named {quoted(plain_name(name))}")
    return named


def _persistent_buffers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str]]:
    for prefix, module in model.named_modules():
        for key, _ in module.named_buffers(recurse=False):
            if key not in module._non_persistent_buffers_set:
                yield plain_name(f"{prefix}.{key}" if prefix else key), module, key
