"""What all the modules whose table stays on a server share: lookups and pushes."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..._base import checks
from ..._base.wording import quoted
from ..._client.aio import AsyncParameterServerClient, connected_core
from ..._client.base_versions import WholeVersions
from ..._client.calls import ClientCalls
from ..._client.client import ParameterServerClient, core_of
from ..._client.core import ClientCore
from ..._protocol.settings import Staleness
from ..._tensors.arrays import FLOATS, Array
from ..._tensors.rows import row_ids, row_width
from ..._update.optimizers import Optimizers
from .._model.arrays import as_tensor
from .gradient import Base, Lookup, TableGradient

Client: TypeAlias = ParameterServerClient | AsyncParameterServerClient

_pull_numbers = itertools.count()
# Those whose last push of tables may still be in an open round, since no lookup has waited for it.
_in_a_round = weakref.WeakSet[ClientCore]()


class Found(NamedTuple):
    """The outcome of a lookup: `rows[positions]` are the rows at its indices."""

    rows: torch.Tensor  # distinct, and in at least float32, so that gradients are summed in that
    positions: torch.Tensor
    padding: int | None  # the position of `padding_idx`, if that was looked up


class RemoteTable(torch.nn.Module):
    """The base of the modules that look rows up in one tensor of a server.

    Attributes:
        handle: A parameter with no elements, which gradient.py explains.
        is_stepped: Whether it has a `RemoteOptimizer`, or has been pushed.
    """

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
        nothing = torch.empty(0, dtype=dtype, device=torch.get_default_device())
        self.handle = torch.nn.Parameter(nothing, requires_grad=not spec.buffer)
        self.is_stepped = False
        self._gradient = TableGradient(spec)

    @property
    def grad(self) -> torch.Tensor | None:
        """What `nn.Embedding(sparse=True)` has in `weight.grad`, but always on the CPU."""
        return self._gradient.get(self.handle)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self._gradient.set(self.handle, gradient)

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
        self.is_stepped = True
        try:
            if self._gradient.is_scaled(self.handle):
                raise ValueError(
                    f"push() cannot undo a GradScaler's scale in table {quoted(self.name)}; make a "
                    "gradpool.torch.RemoteOptimizer, and pass that to scaler.step()"
                )
            if self._gradient.lost:
                raise ValueError(
                    f"zero_grad() cleared the gradient of table {quoted(self.name)} between the "
                    "other parameters' step and this push(); push before zeroing"
                )
            gradients = {} if self.grad is None else {self: self.grad}
            return push(self.client, gradients, weight, optimizer, staleness)
        finally:
            self.grad = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.grad = None if set_to_none or self.grad is None else self.grad.zero_()

    def named_modules(self, *arguments: Any, **keywords: Any) -> Any:
        """A parent's `zero_grad` comes by here, in time to watch a `.grad` that DDP replaced."""
        self._gradient.get(self.handle)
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

    def _found(self, base: Base, ids: Array, values: Array, positions: torch.Tensor) -> Found:
        rows = as_tensor(values).to(positions.device)
        if rows.is_floating_point():
            wide = getattr(torch, self._spec.wide_dtype)
            rows = rows.to(torch.promote_types(wide, self.handle.dtype))
        padding = None
        if self.padding_idx is not None and (found := np.flatnonzero(ids == self.padding_idx)).size:
            padding = int(found[0])
        if torch.is_grad_enabled() and self.handle.requires_grad and not self.is_buffer:
            self._gradient.get(self.handle)
            if self._gradient.lost and not self.is_stepped:
                raise ValueError(
                    f"nothing trains table {quoted(self.name)}, since a torch.optim optimizer "
                    "cannot; add a gradpool.torch.RemoteOptimizer, call push() before zero_grad(), "
                    "or freeze it with requires_grad_(False)"
                )
            rows = self._gradient.attach(self.handle, rows, Lookup(base, ids, padding))
        return Found(rows, positions, padding)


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
        if not isinstance(indices, torch.Tensor):
            indices = torch.as_tensor(indices, device=table.handle.device)
        ids = row_ids(indices.cpu(), table.num_embeddings, f"the lookup in {quoted(table.name)}")
        distinct[table.name], places = np.unique(ids.reshape(-1), return_inverse=True)
        positions.append(torch.from_numpy(places.reshape(ids.shape)).to(indices.device))
    base = Base(next(_pull_numbers), WholeVersions())
    pulled = ClientCalls(core := core_for(client), base.versions).pull_rows(distinct)
    _in_a_round.discard(core)
    return [
        table._found(base, distinct[table.name], pulled[table.name], places)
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
    bases = [base for table in gradients if (base := table._gradient.oldest) is not None]
    versions = WholeVersions()
    if not bases or core in _in_a_round:  # a pull gives a base, and waits for the last round
        ClientCalls(core, versions).pull_rows({})
    if bases:
        versions = min(bases).versions
    holding = ClientCalls(core, versions).push_gradients(
        by_name, weight=weight, optimizer=optimizer, staleness=staleness
    )
    if not core.settings.takes_lone_steps:
        _in_a_round.add(core)
    return holding
