"""A module's tensors as gradpool's arrays: in place on the CPU, and staged from other devices."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np
import torch

from .._base.wording import quoted
from .._collective import Communicator
from .._native import Tensors
from .._tensors.arrays import Array, ModelLike, as_array, dtype_name
from .._tensors.layout import Layout, Output, Spec
from .._training.job import agreed_layout
from .._training.roll_call import RollCall

_Order: TypeAlias = tuple[int, ...] | None  # dimensions by falling stride; None if they already are


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if the kernels can use its memory, else a copy that they can."""
    if tensor.is_cpu and tensor.is_contiguous():
        return tensor
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor over a writable array's memory."""
    if dtype_name(array) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class ModuleReplica:
    """A module's deduplicated parameters and persistent buffers, by index into `layout`.

    With `any_order`, a tensor such as a channels_last one is presented with its dimensions in
    memory order, which saves copying it. That is only for a model that nobody else pulls by shape.
    """

    def __init__(self, model: torch.nn.Module, *, any_order: bool = False) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._any_order = any_order
        self._parameters = dict(model.named_parameters())
        self._buffers: dict[str, tuple[torch.nn.Module, str]] = {}  # a module may replace a buffer
        seen = {id(parameter) for parameter in self._parameters.values()}
        for name, module, key in _persistent_buffers(model):
            if id(getattr(module, key)) not in seen:
                seen.add(id(getattr(module, key)))
                self._buffers[name] = module, key
        specs = [self._spec(name) for name in (*self._parameters, *self._buffers)]
        if not specs:
            raise ValueError("the model has neither parameters nor buffers")
        self._arrange(Layout(specs), [None] * len(specs))

    def agree(self, communicator: Communicator) -> None:
        layout = agreed_layout(communicator, self.layout)
        with RollCall(communicator, "the comparison of strides", everyone=True) as roll:
            own = [_order(self._tensor(n)) if self._any_order else None for n in layout.names]
            roll.note = msgspec.msgpack.encode(own)
        everyone = [msgspec.msgpack.decode(n, type=list[_Order]) for n in roll.notes.values()]
        orders = [each[0] if len(set(each)) == 1 else None for each in zip(*everyone, strict=True)]
        specs = [self._spec(name, order) for name, order in zip(layout.names, orders, strict=True)]
        self._arrange(Layout(specs), orders)

    def tensor(self, index: int) -> torch.Tensor:
        return self._tensor(self.layout.names[index])

    def index(self, parameter: torch.Tensor) -> int:
        try:
            return self._indices[id(parameter)]
        except KeyError:
            raise ValueError(
                f"the optimizer has a parameter of shape {tuple(parameter.shape)} that the model "
                "lacks; pass a module that holds them all, such as a torch.nn.ModuleList"
            ) from None

    def array(self, index: int, tensor: torch.Tensor, what: str) -> tuple[Array, bool]:
        """A tensor shaped like the one at `index`, and whether the array is its own memory."""
        label = f"{what} {self._labels[index]}"
        if tensor.layout is not torch.strided:
            raise TypeError(
                f"{label} is sparse, which gradpool does not support; "
                "for an embedding, pass sparse=False"
            )
        view = _view(tensor, self._orders[index])
        host = on_host(view)
        return as_array(host, label), host is view

    def store(self, index: int, tensor: torch.Tensor, array: Array) -> None:
        """The inverse of `array`."""
        _view(tensor.detach(), self._orders[index]).copy_(as_tensor(array))

    def bind(self) -> Output:
        found = [self.array(i, self.tensor(i), "tensor") for i in range(len(self.layout))]
        output = self.layout.write([array for array, _ in found], "tensor {}")
        staged = {index: array for index, (array, direct) in enumerate(found) if not direct}
        return _StagedOutput(output.tensors, self, staged)

    def _tensor(self, name: str) -> torch.Tensor:
        if name in self._parameters:
            return self._parameters[name]
        buffer: torch.Tensor = getattr(*self._buffers[name])
        return buffer

    def _spec(self, name: str, order: _Order = None) -> Spec:
        tensor = self._tensor(name)
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"tensor {quoted(name)} has no values yet; materialise the model first"
            )
        view = _view(tensor, order)
        buffer = name in self._buffers or not view.is_floating_point()
        return Spec(name, str(view.dtype).removeprefix("torch."), tuple(view.shape), buffer)

    def _arrange(self, layout: Layout, orders: list[_Order]) -> None:
        self.layout, self._orders = layout, orders
        self._labels = [quoted(name) for name in layout.names]
        self._indices = {id(p): layout.index[name] for name, p in self._parameters.items()}
        self.parameters = {layout.index[name]: p for name, p in self._parameters.items()}
        self.buffers = [layout.index[name] for name in self._buffers]


class _StagedOutput(Output):
    def __init__(self, tensors: Tensors, replica: ModuleReplica, staged: dict[int, Array]) -> None:
        super().__init__(tensors)
        self._replica = replica
        self._staged = staged

    def finish(self) -> None:
        for index, array in self._staged.items():
            self._replica.store(index, self._replica.tensor(index), array)


def load_parameters(model: torch.nn.Module, pulled: ModelLike) -> None:
    """Copies pulled arrays, or a snapshot's, into a module's parameters and buffers.

    A mapping may hold only some of them. Nothing is written unless every name and shape fits.
    """
    replica = ModuleReplica(model)
    if isinstance(pulled, Mapping):
        # A server initialised from a state_dict() also has the other names of a tied tensor.
        known: dict[str, Any] = model.state_dict(keep_vars=True)
        pulled = {n: v for n, v in pulled.items() if n in replica.layout.index or n not in known}
    tensors = replica.layout.read(pulled, "pulled tensor {}", partial=True)
    indices = range(len(tensors)) if tensors.indices is None else tensors.indices
    for index, array in zip(indices, tensors.arrays(), strict=True):
        # torch warns of read-only memory even as a source, so such arrays are copied first.
        replica.store(index, replica.tensor(index), np.require(array, requirements="W"))


def _persistent_buffers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str]]:
    for prefix, module in model.named_modules():
        for key, _ in module.named_buffers(recurse=False):
            if key not in module._non_persistent_buffers_set:
                yield f"{prefix}.{key}" if prefix else key, module, key


def _order(tensor: torch.Tensor) -> _Order:
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def _view(tensor: torch.Tensor, order: _Order) -> torch.Tensor:
    if order is not None:
        tensor = tensor.permute(order)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
