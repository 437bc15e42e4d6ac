"""What all the modules whose table stays on a server share: lookups, their gradient, and pushes.

A table's rows are not a Parameter, or other optimizers, `state_dict()` and `to()` would want the
whole table. But a parent module reaches its children only through their Parameters. So a table has
one with no elements, its *handle*. Lookups depend on the handle in autograd's graph, and the table
does to its own sparse gradient what is done to the handle's: accumulating, zeroing and dropping.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from .._base import checks
from .._base.wording import quoted
from .._client import user_calls
from .._client.aio import AsyncParameterServerClient, connected_core
from .._client.base_versions import WholeVersions
from .._client.client import ParameterServerClient, core_of
from .._client.core import ClientCore
from .._client.row_calls import pull_tables
from .._protocol.settings import Staleness
from .._tensors.arrays import FLOATS, Array
from .._tensors.rows import row_ids, row_width
from .._update.optimizers import Optimizers
from ._arrays import as_tensor

Client: TypeAlias = ParameterServerClient | AsyncParameterServerClient

_pull_numbers = itertools.count()


class _Base(NamedTuple):
    """The versions that one pull saw. The oldest sorts first."""

    number: int
    versions: WholeVersions


@dataclasses.dataclass(eq=False)
class _Lookup:
    """Some distinct rows in autograd's graph, which keeps this alive."""

    pull: _Base
    ids: Array
    # The last gradient that reached them, and which backward pass that was. It counts only if the
    # pass accumulates into the handle, which `torch.autograd.grad` does not.
    gradient: torch.Tensor | None = None
    graph_task: int = -1


class Found(NamedTuple):
    """The outcome of a lookup: `rows[positions]` are the rows at its indices."""

    rows: torch.Tensor  # distinct, and in at least float32, so that gradients are summed in that
    positions: torch.Tensor
    padding: int | None  # the position of `padding_idx`, if that was looked up


class _HandleGrad(torch.Tensor):
    """The class of a handle's `.grad`, which has no elements to show what was done to it."""

    zeroed = False
    unscaled = False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _ALIASING:
            return args[0]
        if func in _ZEROING or func is torch._amp_foreach_non_finite_check_and_unscale_:
            for each in args[0] if isinstance(args[0], list | tuple) else args:
                if isinstance(each, cls):
                    setattr(each, "zeroed" if func in _ZEROING else "unscaled", True)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


_ALIASING = (torch.Tensor.data.__get__, torch.Tensor.detach)  # type: ignore[attr-defined]
_ZEROING = (torch.Tensor.zero_, torch.zero_, torch._foreach_zero_)


class RemoteTable(torch.nn.Module):
    """The base of the modules that look rows up in one tensor of a server."""

    def __init__(self, client: Client, name: str, *, padding_idx: int | None = None) -> None:
        super().__init__()
        layout = core_for(client).layout()
        layout.select([name])
        self.client, self.name = client, name
        self._spec = spec = layout.specs[layout.index[name]]
        self.is_buffer = spec.buffer  # on the server, which then never steps it
        self.num_embeddings = spec.shape[0] if spec.shape else 0
        self.embedding_dim = row_width(spec, f"tensor {quoted(name)}")
        self.padding_idx = None if padding_idx is None else self._row("padding_idx", padding_idx)
        dtype = getattr(torch, spec.dtype if spec.dtype in FLOATS else "float32")
        self.handle = torch.nn.Parameter(torch.empty(0, dtype=dtype), not spec.buffer)
        self._hooked: Callable[[], object] = lambda: None  # gives the handle that has the hook
        self._lookups = weakref.WeakValueDictionary[int, _Lookup]()
        self._grad: torch.Tensor | None = None
        self._oldest: _Base | None = None  # of those behind `_grad`

    @property
    def grad(self) -> torch.Tensor | None:
        """What `nn.Embedding(sparse=True)` has in `weight.grad`, but always on the CPU."""
        self._follow_handle()
        return self._grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self.handle.grad is None:
            self.handle.grad = torch.zeros_like(self.handle)
        self._follow_handle()
        self._grad = gradient

    def push(
        self,
        *,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
    ) -> int:
        """Pushes this table's gradient alone, and returns the version that will hold it.

        Without a gradient it still contributes, so that a round need not wait. The gradient is
        dropped even if it raises: a stale or non-finite one would only be refused again. The
        arguments are those of `push_gradients`, and staleness counts from the oldest lookup.
        """
        try:
            if self.grad is not None and getattr(self.handle.grad, "unscaled", False):
                raise ValueError(
                    f"push() cannot undo a GradScaler's scale in table {quoted(self.name)}; make a "
                    "gradpool.torch.RemoteOptimizer, and pass that to scaler.step()"
                )
            gradients = {} if self.grad is None else {self: self.grad}
            return push(self.client, gradients, weight, optimizer, staleness)
        finally:
            self.grad = None

    def named_modules(self, *arguments: Any, **keywords: Any) -> Any:
        """A parent's `zero_grad` comes by here, in time to watch a `.grad` that DDP replaced."""
        self._follow_handle()
        return super().named_modules(*arguments, **keywords)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, shape={self._spec.shape}{padding}"

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The handle is no part of a state dict."""

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        _, prefix, _, _, missing, *_ = arguments
        missing[:] = [key for key in missing if key != f"{prefix}handle"]

    def _row(self, argument: str, index: int) -> int:
        """A row's number, given one that may count from the end."""
        height = self.num_embeddings
        return checks.integer(argument, index, at_least=-height, at_most=height - 1) % height

    def _found(self, pull: _Base, ids: Array, values: Array, positions: torch.Tensor) -> Found:
        rows = as_tensor(values).to(positions.device)
        if rows.is_floating_point():
            wide = getattr(torch, self._spec.wide_dtype)
            rows = rows.to(torch.promote_types(wide, self.handle.dtype))
        if torch.is_grad_enabled() and self.handle.requires_grad and not self.is_buffer:
            if self._hooked() is not self.handle:  # which `to()` can replace
                hook = functools.partial(_on_accumulation, weakref.ref(self))
                self.handle.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
                self._hooked = weakref.ref(self.handle)
            self._lookups[pull.number] = lookup = _Lookup(pull, ids)
            rows = _Differentiable.apply(self.handle, rows, self, lookup)  # type: ignore[no-untyped-call]
        return Found(rows, positions, self._padding_among(ids))

    def _padding_among(self, ids: Array) -> int | None:
        if self.padding_idx is None or not (found := np.flatnonzero(ids == self.padding_idx)).size:
            return None
        return int(found[0])

    def _follow_handle(self) -> None:
        """Drops or zeroes the gradient if that has been done to the handle's."""
        if (watched := self.handle.grad) is None:
            self._grad = None
        elif not isinstance(watched, _HandleGrad):
            watched.__class__ = _HandleGrad  # in place, since DDP may hold on to this very tensor
        elif watched.zeroed:
            watched.zeroed = False
            if self._grad is not None:
                self._grad.zero_()
        if self._grad is None or (self._grad.is_sparse and not self._grad._nnz()):
            self._oldest = None

    def _accumulate(self) -> None:
        """Adds the gradients that this backward pass has brought to the lookups."""
        total, graph_task = self.grad, torch._C._current_graph_task_id()
        for lookup in list(self._lookups.values()):
            if lookup.gradient is None or lookup.graph_task != graph_task:
                continue
            ids, values, lookup.gradient = lookup.ids, lookup.gradient, None
            if (padding := self._padding_among(ids)) is not None:
                ids = np.delete(ids, padding)
                values = torch.cat([values[:padding], values[padding + 1 :]])
            gradient = torch.sparse_coo_tensor(
                torch.tensor(ids[None]),
                values.to("cpu", getattr(torch, self._spec.wide_dtype)),
                self._spec.shape,
                is_coalesced=True,
                check_invariants=False,
            )
            total = gradient if total is None else total + gradient
            self._oldest = min(lookup.pull, self._oldest or lookup.pull)
        self._grad = total
        if isinstance(self.handle.grad, _HandleGrad):
            self.handle.grad.unscaled = False


class _Differentiable(torch.autograd.Function):
    """Passes rows through, and leaves their gradient with their lookup."""

    @staticmethod
    def forward(
        ctx: Any, handle: torch.Tensor, rows: torch.Tensor, table: RemoteTable, lookup: _Lookup
    ) -> torch.Tensor:
        ctx.table, ctx.lookup, ctx.handle = table, lookup, handle
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.table._follow_handle()  # now, since this pass is about to give the handle a gradient
        ctx.lookup.gradient = gradient.detach()
        ctx.lookup.graph_task = torch._C._current_graph_task_id()
        return torch.zeros_like(ctx.handle), None, None, None


def _on_accumulation(table: "weakref.ref[RemoteTable]", handle: torch.Tensor) -> None:
    if (alive := table()) is not None:
        alive._accumulate()


def handles_in(model: torch.nn.Module) -> set[torch.Tensor]:
    return {module.handle for module in model.modules() if isinstance(module, RemoteTable)}


def core_for(client: Client) -> ClientCore:
    if isinstance(client, AsyncParameterServerClient):
        return connected_core(client)
    if not isinstance(client, ParameterServerClient):
        raise TypeError(f"client must be a ParameterServerClient, not {type(client).__name__}")
    return core_of(client)


@torch._disable_dynamo  # type: ignore[attr-defined]
def look_up(client: Client, wanted: Mapping[RemoteTable, Any]) -> list[Found]:
    """Pulls each distinct row once, for tables of different names, in one round trip."""
    distinct, positions = {}, []
    for table, indices in wanted.items():
        indices = torch.as_tensor(indices)
        ids = row_ids(indices.cpu(), table.num_embeddings, f"the lookup in {quoted(table.name)}")
        distinct[table.name], places = np.unique(ids.reshape(-1), return_inverse=True)
        positions.append(torch.from_numpy(places.reshape(ids.shape)).to(indices.device))
    pull = _Base(next(_pull_numbers), WholeVersions())
    pulled = pull_tables(core_for(client), pull.versions, None, distinct)
    return [
        table._found(pull, distinct[table.name], pulled[table.name], places)
        for table, places in zip(wanted, positions, strict=True)
    ]


def push(
    client: Client,
    gradients: Mapping[RemoteTable, torch.Tensor],
    weight: float | None,
    optimizer: Optimizers | None,
    staleness: Staleness | None,
) -> int:
    """Makes one contribution of some tables' gradients. Returns the version that will hold it."""
    core, by_name = core_for(client), dict[str, torch.Tensor]()
    for table, gradient in gradients.items():  # several modules may share a table
        by_name[table.name] = by_name[table.name] + gradient if table.name in by_name else gradient
    if pulls := [table._oldest for table in gradients if table._oldest is not None]:
        base = min(pulls).versions
    else:  # with no lookup, nothing has waited for this worker's last round, or given it a base
        pull_tables(core, base := WholeVersions(), None, {})
    return user_calls.contribute(
        core, base, None, "gradient", by_name, weight, None, optimizer, staleness
    ).holding
