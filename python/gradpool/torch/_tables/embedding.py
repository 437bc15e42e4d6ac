"""Embeddings whose tables stay on a server."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..._base import checks
from ..._base.wording import listed, quoted
from ...errors import TensorMismatchError
from .table import Client, Found, RemoteTable, core_for, look_up

_MODES = ("sum", "mean", "max")


class RemoteEmbedding(RemoteTable):
    """Looks rows up in a server's tensor, as `nn.Embedding(sparse=True)` does in its own weight.

    `forward` pulls the rows, and `backward` adds to `grad`. A `RemoteOptimizer`, or `push`, sends
    that to the server, which takes the step. A parent's `zero_grad()` and `requires_grad_()` reach
    it through its only parameter, which has no elements and is in no state dict.

    Args:
        client: A connection to a server that has its model already. Lookups and pushes block, with
            the asyncio client too.
        name: The table's name there.
        padding_idx: A row that gets no gradient, and so keeps the value that the server has.
    """

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        """The rows at `indices`, which may have any shape, on the device of `indices`."""
        [found] = look_up(self.client, {self: indices})
        return _embedded(self, found)


class RemoteEmbeddings(torch.nn.Module):
    """Several tables of one server, whose rows come in one pull and are of one version.

    `tables[name]` is each one's `RemoteEmbedding`.

    Args:
        client: As for `RemoteEmbedding`.
        names: The tables' names on the server.
        padding_idx: One for all the tables, or a mapping from some of the names.
    """

    def __init__(
        self,
        client: Client,
        names: Iterable[str],
        *,
        padding_idx: int | Mapping[str, int | None] | None = None,
    ) -> None:
        super().__init__()
        chosen, _ = core_for(client).layout().select(names)
        if not isinstance(padding_idx, Mapping):
            padding_idx = dict.fromkeys(chosen, padding_idx)
        self._client = client
        self._by_name = {
            name: RemoteEmbedding(client, name, padding_idx=padding_idx.get(name))
            for name in chosen
        }
        self._check_known(padding_idx, "padding_idx")
        self.tables = torch.nn.ModuleList(self._by_name.values())  # a ModuleDict refuses dots

    def __getitem__(self, name: str) -> RemoteEmbedding:
        return self._by_name[name]

    def forward(self, indices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The rows of each table that `indices` names, which need not be all of them."""
        if not isinstance(indices, Mapping):
            raise TypeError(f"indices must map tables' names to ids, not be {quoted(indices)}")
        self._check_known(indices, "the lookup")
        wanted: dict[RemoteTable, torch.Tensor] = {self[name]: ids for name, ids in indices.items()}
        found = look_up(self._client, wanted)
        return {t.name: _embedded(t, each) for t, each in zip(wanted, found, strict=True)}

    def _check_known(self, names: Iterable[str], what: str) -> None:
        if unknown := [name for name in names if name not in self._by_name]:
            raise TensorMismatchError(
                f"{what} names {listed(unknown)}; the tables are {listed(list(self._by_name))}"
            )


class RemoteEmbeddingBag(RemoteTable):
    """`RemoteEmbedding`, but it reduces bags of rows as `nn.EmbeddingBag` does.

    Args:
        client: As for `RemoteEmbedding`.
        name: The name on the server of a float table with two dimensions.
        mode: "sum", "mean" or "max".
        padding_idx: A row that is left out of every bag.
        include_last_offset: Whether `offsets` ends with the number of indices.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        mode: str = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(client, name, padding_idx=padding_idx)
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {listed(_MODES)}, not {quoted(mode)}")
        if len(self._spec.shape) != 2 or "float" not in self._spec.dtype:
            raise TensorMismatchError(
                f"tensor {quoted(name)} is {self._spec.dtype} of shape {self._spec.shape}; "
                "bags need a float table with two dimensions"
            )
        self.mode = mode
        self.include_last_offset = checks.flag("include_last_offset", include_last_offset)

    def forward(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A row for each bag: each row of `indices`, or each run that begins at an offset."""
        last_offset = self.include_last_offset
        if getattr(indices, "is_nested", False):
            nested: Any = indices
            indices, offsets, last_offset = nested.values(), nested.offsets(), True
            if per_sample_weights is not None:
                per_sample_weights = per_sample_weights.values()
        [(rows, positions, padding)] = look_up(self.client, {self: indices})
        return torch.nn.functional.embedding_bag(
            positions,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.to(rows),
            include_last_offset=last_offset,
            padding_idx=padding,
        ).to(self.handle.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _embedded(table: RemoteTable, found: Found) -> torch.Tensor:
    rows, positions, _ = found
    result = rows.index_select(0, positions.reshape(-1)).reshape(positions.shape + rows.shape[1:])
    return result.to(table.handle.dtype) if result.is_floating_point() else result
