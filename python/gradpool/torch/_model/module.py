"""A module's tensors as gradpool's arrays: in place on the CPU, and staged from other devices."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase

from ..._base import checks
from ..._base.wording import quoted
from ..._native import Tensors
from ..._tensors.arrays import Array, ModelLike, mark_written
from ..._tensors.layout import Indices, Layout, Output, Spec
from ..._tensors.names import AliasedLayout, plain_name, spelling_of
from ..._training.options import BufferSync, check_buffer_sync
from . import cuda as _cuda
from .aliases import aliases_of, obsolete_in
from .arrays import Order, host_array, real_view, store, to_array
from .fingerprint import fingerprint
from .inventory import ModuleInventory, OptimizerInventory
from .mirror import Mirror


class ModuleTensors:
    """A module's parameters and buffers, which are addressed by their index in `layout`.

    Attributes:
        parameters: The shared parameters, by index.
        buffers: The indices of the buffers that travel after construction.
        unaveraged: Those of them that take the first rank's values, and not the ranks' mean.
        shared: The parameters, and those buffers.
        mirror: What CUDA tensors travel through. None if the module had none at construction.
    """

    shared: Indices
    _bound: tuple[Indices, list[Any], Output] | None  # what `bind` last saw, and returned

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        share_frozen: bool = True,
        buffer_sync: BufferSync = "mean",
    ) -> None:
        check_buffer_sync(buffer_sync)
        self._buffer_sync = buffer_sync
        self.inventory = ModuleInventory(model, checks.flag("share_frozen", share_frozen))
        specs = [self._spec(name) for name in (*self.inventory.parameters, *self.inventory.buffers)]
        if not specs and self.inventory.left_out:
            raise ValueError(
                "every parameter is frozen, so share_frozen=False leaves none to share"
            )
        if not specs:
            raise ValueError("the model has neither parameters nor buffers")
        self._aliases, self._obsolete = aliases_of(model), obsolete_in(model)
        self._arrange(specs, [None] * len(specs))

    def rearrange(self, names: list[str], orders: list[Order]) -> None:
        """Numbers the tensors anew, and presents each with its dimensions in the given order."""
        self._arrange([self._spec(*each) for each in zip(names, orders, strict=True)], orders)

    def inventory_of(self, optimizer: torch.optim.Optimizer) -> OptimizerInventory:
        return OptimizerInventory(optimizer, self.inventory, self.layout.index)

    def tensor(self, index: int) -> torch.Tensor:
        return self._named(self.layout.names[index])

    def array(self, index: int, tensor: torch.Tensor, what: str) -> tuple[Array, bool]:
        """A tensor shaped like the one at `index`, and whether the array is its own memory."""
        return to_array(tensor, self._orders[index], f"{what} {self._labels[index]}")

    def view(self, index: int, tensor: torch.Tensor) -> Array | None:
        """`array`, if that would be the tensor's own memory."""
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            return None
        real = real_view(tensor, self._orders[index])
        return host_array(real, self._labels[index]) if real.is_contiguous() else None

    def store(self, index: int, tensor: torch.Tensor, array: Array) -> None:
        """The inverse of `array`."""
        store(tensor, self._orders[index], array)

    def store_all(self, tensors: Mapping[int, torch.Tensor], arrays: Mapping[int, Array]) -> None:
        """`store` for each of the tensors, through the mirror where it fits."""
        uploaded = () if self.mirror is None else self.mirror.upload(tensors, arrays)
        for index, tensor in tensors.items():
            if index not in uploaded:
                store(tensor, self._orders[index], arrays[index])

    def bind(self, indices: Indices = None) -> Output:
        """Stages in new memory, since the mirror may hold gradients that are yet to be pushed."""
        tensors = self._tensors(indices)
        # Binding costs far more than seeing that no tensor has moved since the last time.
        places = [(id(t), t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors.values()]
        if self._bound is not None and self._bound[:2] == (indices, places):
            return self._bound[2]
        output = self._output(indices, tensors, {})
        self._bound = None if output.is_staged else (indices, places, output)
        return output

    def bind_mirror(self, indices: Indices, needed: Container[int] | None = None) -> Output:
        """`bind`, with CUDA tensors in the mirror, so valid only until that is next used.

        If `needed` is given, the caller reads only those tensors, and overwrites the others.
        """
        if self.mirror is None:
            return self.bind(indices)
        tensors = self._tensors(indices)
        return self._output(indices, tensors, self.mirror.download(tensors, needed))

    def bind_target(self, indices: Indices, *, while_pushing: bool = False) -> Output:
        """Downloads nothing. During a push the mirror is in use, so the values land beside it."""
        if self.mirror is None:
            return self.bind(indices)
        tensors = self._tensors(indices)
        slots = self.mirror.download(tensors, needed=())
        if while_pushing:
            slots = {index: np.empty_like(slot) for index, slot in slots.items()}
        return self._output(indices, tensors, slots)

    def release(self) -> None:
        if self.mirror is not None:
            self.mirror.release()

    def fingerprints(self, indices: Indices) -> dict[int, object]:
        taken: dict[int, object] = {}
        for i in range(len(self._labels)) if indices is None else indices:
            taken[i] = fingerprint(self.parameters[i] if i in self.parameters else self.tensor(i))
        return taken

    def _tensors(self, indices: Indices) -> dict[int, torch.Tensor]:
        tensors, parameters = {}, self.parameters
        for index in range(len(self._labels)) if indices is None else indices:
            tensors[index] = parameters[index] if index in parameters else self.tensor(index)
        return tensors

    def _output(
        self, indices: Indices, tensors: dict[int, torch.Tensor], mirrored: dict[int, Array]
    ) -> "_ModuleOutput":
        """Binds tensors. Those in `mirrored` have their arrays, and go back through the mirror."""
        arrays, copied = [], {}
        for index, tensor in tensors.items():
            if (array := mirrored.get(index)) is None:
                # Detached, since torch's swap_tensors refuses a tensor that anything else holds.
                array, in_place = self.array(index, tensor.detach(), "tensor")
                if not in_place:
                    copied[index] = array
            arrays.append(array)
        bound = self.layout.write(arrays, "tensor {}", indices).tensors
        return _ModuleOutput(bound, self, list(tensors.values()), copied, mirrored)

    def _is_averaged(self, name: str) -> bool:
        """Under "auto" only statistics are, since the mean of masks or of indices is neither."""
        if self._buffer_sync != "auto":
            return self._buffer_sync == "mean"
        module, key = self.inventory.buffers[name]
        return isinstance(module, _NormBase) or key.endswith(("running_mean", "running_var"))

    def _named(self, name: str) -> torch.Tensor:
        if name in self.inventory.parameters:
            return self.inventory.parameters[name]
        buffer: torch.Tensor = getattr(*self.inventory.buffers[name])
        return buffer

    def _spec(self, name: str, order: Order = None) -> Spec:
        tensor = self._named(name)
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"tensor {quoted(name)} has no values yet; materialise the model first"
            )
        view = real_view(tensor.resolve_conj(), order)
        buffer = name in self.inventory.buffers or not view.is_floating_point()
        return Spec(name, str(view.dtype).removeprefix("torch."), tuple(view.shape), buffer)

    def _arrange(self, specs: list[Spec], orders: list[Order]) -> None:
        layout: Layout = AliasedLayout(specs, self._aliases, self._obsolete)
        self.layout, self._orders = layout, orders
        self._labels = [quoted(name) for name in layout.names]
        self.parameters = {layout.index[n]: p for n, p in self.inventory.parameters.items()}
        buffers = [layout.index[name] for name in self.inventory.buffers]
        self.buffers = buffers if self._buffer_sync != "local" else []
        self.unaveraged = frozenset(
            i for i in self.buffers if not self._is_averaged(layout.names[i])
        )
        self.shared = None if buffers == self.buffers else sorted(self.parameters)
        self._bound = None
        on_gpu = any(_cuda.holds(self._named(name)) for name in layout.names)
        self.mirror = Mirror(layout, orders) if on_gpu else None


class _ModuleOutput(Output):
    """A module's tensors for writing. Those at the indices in `staged` are copies on the host."""

    def __init__(
        self,
        bound: Tensors,
        module: ModuleTensors,
        tensors: list[torch.Tensor],
        copied: dict[int, Array],
        mirrored: dict[int, Array],
    ) -> None:
        super().__init__(bound)
        self._torch_tensors = tensors
        self._copied = copied
        self._mirrored = mirrored
        self.is_staged = bool(copied or mirrored)
        self._module = module if self.is_staged else None  # it keeps the others: so no cycle

    def finish(self) -> None:
        if (module := self._module) is not None:
            for index, array in self._copied.items():
                module.store(index, module.tensor(index), array)
            module.store_all({i: module.tensor(i) for i in self._mirrored}, self._mirrored)
        mark_written(self._torch_tensors)

    def abandon(self) -> None:
        mark_written(self._torch_tensors)


def load_parameters(model: torch.nn.Module, pulled: ModelLike) -> None:
    """Copies pulled arrays, or a snapshot's, into a module's parameters and buffers.

    A mapping may hold only some of them. The prefix that `torch.compile` adds to names is ignored,
    in the module and in the mapping.

    Raises:
        TensorMismatchError: A name is unknown or a shape is wrong. Nothing has been written.
    """
    module = ModuleTensors(model)
    if isinstance(pulled, Mapping):
        plain = {plain_name(name): value for name, value in pulled.items()}
        if len(plain) != len(pulled):
            raise ValueError("a pulled tensor is there twice, with and without '_orig_mod.'")
        # A server initialised from a state_dict() also has the other names of a tied tensor.
        theirs, spare, doubles = spelling_of(module.layout, plain)
        own = {other: name for name, other in theirs.items()}
        unused = set(map(plain_name, model.state_dict(keep_vars=True))) - set(module.layout.names)
        unused = (unused - own.keys()).union(spare, doubles)
        pulled = {own.get(name, name): value for name, value in plain.items() if name not in unused}
    tensors = module.layout.read(pulled, "pulled tensor {}", partial=True)
    indices = range(len(tensors)) if tensors.indices is None else tensors.indices
    for index, array in zip(indices, tensors.arrays(), strict=True):
        # torch warns of read-only memory even as a source, so such arrays are copied first.
        module.store(index, module.tensor(index), np.require(array, requirements="W"))
