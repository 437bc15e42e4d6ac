"""The sparse gradient of a table that stays on a server.

A table's rows are not a Parameter, or other optimizers, `state_dict()` and `to()` would want the
whole table. But a parent module reaches its children only through their Parameters. So a table has
one with no elements, its *handle*. Lookups depend on the handle in autograd's graph, and what is
done to the handle's gradient is done to the table's: accumulating, zeroing and dropping.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._client.base_versions import WholeVersions
from ..._tensors.arrays import Array
from ..._tensors.layout import Spec

_ALIASING = (torch.Tensor.data.__get__, torch.Tensor.detach)  # type: ignore[attr-defined]
_ZEROING = (torch.Tensor.zero_, torch.zero_, torch._foreach_zero_)


class Base(NamedTuple):
    """The versions that one pull saw. The oldest sorts first."""

    number: int
    versions: WholeVersions


@dataclasses.dataclass(eq=False)
class Lookup:
    """Some distinct rows in autograd's graph, which keeps this alive."""

    base: Base
    ids: Array  # increasing
    padding: int | None  # the position among them of a row that gets no gradient
    # The last gradient that reached them, and which backward pass that was. It counts only if the
    # pass accumulates into the handle, which `torch.autograd.grad` does not.
    gradient: torch.Tensor | None = None
    graph_task: int = -1


class _HandleGrad(torch.Tensor):
    """The class of a handle's `.grad`, which has no elements to show what was done to it."""

    zeroed = False
    unscaled = False
    stepped = False  # by a fused optimizer, which leaves the handle's version as it was

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _ALIASING:
            return args[0]
        if func is torch.linalg.vector_norm:  # which has no infinity norm of no elements
            return torch.zeros((), dtype=args[0].dtype, device=args[0].device)
        if getattr(func, "__name__", "").startswith("_fused_"):
            for each in args[1]:
                if isinstance(each, cls):
                    each.stepped = True
        if func in _ZEROING or func is torch._amp_foreach_non_finite_check_and_unscale_:
            for each in args[0] if isinstance(args[0], list | tuple) else args:
                if isinstance(each, cls):
                    setattr(each, "zeroed" if func in _ZEROING else "unscaled", True)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class TableGradient:
    """One table's. Each call is given the handle, since `to()` can replace that.

    Attributes:
        oldest: The base of the oldest lookup in the gradient, as of the last `get`.
        lost: Whether it was cleared after another optimizer had stepped the handle, and so was
            not that of a discarded batch. `set` ends that.
    """

    def __init__(self, spec: Spec) -> None:
        self.oldest: Base | None = None
        self.lost = False
        self._handle_version = 0  # at the last accumulation; a step raises it
        self._watched: _HandleGrad | None = None  # the handle's gradient then
        self._shape, self._dtype = spec.shape, getattr(torch, spec.wide_dtype)
        self._value: torch.Tensor | None = None
        self._hooked: Callable[[], object] = lambda: None  # gives the handle that has the hook
        self._lookups = weakref.WeakValueDictionary[int, Lookup]()

    def get(self, handle: torch.Tensor) -> torch.Tensor | None:
        """The gradient, after dropping or zeroing it if that has been done to the handle's."""
        if self._value is None or (self._value.is_sparse and not self._value._nnz()):
            self.oldest = None
        watched: Any = handle.grad
        if type(watched) is torch.Tensor:
            watched.__class__ = _HandleGrad  # in place, since DDP may hold on to this very tensor
        if watched is None or getattr(watched, "zeroed", False):
            fused = self._watched is not None and self._watched.stepped
            self.lost |= self.oldest is not None and (
                fused or handle._version != self._handle_version
            )
            self._value = None if watched is None or self._value is None else self._value.zero_()
            self.oldest = None
            if watched is not None:
                watched.zeroed = False
        return self._value

    def set(self, handle: torch.Tensor, value: torch.Tensor | None) -> None:
        if value is not None and handle.grad is None:
            handle.grad = torch.zeros_like(handle)
        self.get(handle)
        self._value, self.lost = value, False

    def is_scaled(self, handle: torch.Tensor) -> bool:
        """Whether a GradScaler has unscaled the handle in another optimizer, and missed this."""
        return self.get(handle) is not None and getattr(handle.grad, "unscaled", False)

    def attach(self, handle: torch.Tensor, rows: torch.Tensor, lookup: Lookup) -> torch.Tensor:
        """The same rows, whose gradient `backward()` will add to this one."""
        if self._hooked() is not handle:
            handle.register_post_accumulate_grad_hook(self._accumulate)  # type: ignore[no-untyped-call]
            self._hooked = weakref.ref(handle)
        self._lookups[lookup.base.number] = lookup
        attached: torch.Tensor = _Attached.apply(handle, rows, self, lookup)  # type: ignore[no-untyped-call]
        return attached

    def _accumulate(self, handle: torch.Tensor) -> None:
        """Adds the gradients that this backward pass has brought to the lookups."""
        total, graph_task = self.get(handle), torch._C._current_graph_task_id()
        for lookup in list(self._lookups.values()):
            if lookup.gradient is None or lookup.graph_task != graph_task:
                continue
            ids, values, lookup.gradient = lookup.ids, lookup.gradient, None
            if (padding := lookup.padding) is not None:
                ids = np.delete(ids, padding)
                values = torch.cat([values[:padding], values[padding + 1 :]])
            gradient = torch.sparse_coo_tensor(
                torch.from_numpy(ids[None].copy()),
                values.to("cpu", self._dtype),
                self._shape,
                device="cpu",
                is_coalesced=True,
                check_invariants=False,
            )
            total = gradient if total is None else total + gradient
            self.oldest = min(lookup.base, self.oldest or lookup.base)
        self._value, self._handle_version = total, handle._version
        if isinstance(handle.grad, _HandleGrad):
            self._watched = handle.grad
            handle.grad.unscaled = handle.grad.stepped = False


class _Attached(torch.autograd.Function):
    """Passes rows through, and leaves their gradient with their lookup."""

    @staticmethod
    def forward(
        ctx: Any, handle: torch.Tensor, rows: torch.Tensor, table: TableGradient, lookup: Lookup
    ) -> torch.Tensor:
        ctx.table, ctx.lookup, ctx.handle = table, lookup, handle
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.table.get(ctx.handle)  # now, since this pass is about to give the handle a gradient
        ctx.lookup.gradient = gradient.detach()
        ctx.lookup.graph_task = torch._C._current_graph_task_id()
        return torch.zeros_like(ctx.handle), None, None, None
