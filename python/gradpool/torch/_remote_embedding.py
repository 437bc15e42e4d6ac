"""An embedding whose table stays on a server."""

import functools
import weakref
from typing import Any

import numpy as np
import torch

from .._base.wording import quoted
from .._client import user_calls
from .._client.base_versions import BaseVersions
from .._client.client import ParameterServerClient, core_of
from .._client.row_calls import pull_rows
from .._protocol.settings import Staleness
from .._tensors.arrays import Array, as_array, numpy_dtype
from .._tensors.rows import Rows, row_ids, row_width
from .._update.optimizers import Optimizers
from ._arrays import as_tensor


class RemoteEmbedding(torch.nn.Module):
    """Looks rows up in a server's tensor, as `nn.Embedding(sparse=True)` does in its own weight.

    It has no parameters. `forward` pulls the rows, `backward` collects their gradients, and `push`
    sends those to the server, whose optimizer steps them.

    Args:
        client: A connection to a server that has its model already.
        name: The table's name there.
    """

    def __init__(self, client: ParameterServerClient, name: str) -> None:
        super().__init__()
        if not isinstance(client, ParameterServerClient):
            raise TypeError(f"client must be a ParameterServerClient, not {type(client).__name__}")
        layout = core_of(client).layout()
        layout.select([name])
        self._client = client
        self._spec = layout.specs[layout.index[name]]
        row_width(self._spec, f"tensor {quoted(name)}")
        # The gradients since the last push, each after the number and the versions of its pull.
        self._collected: list[tuple[int, BaseVersions, Array, Array]] = []
        self._pulls = 0

    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        """The rows at `indices`, which may have any shape, on the device of `indices`."""
        spec, indices = self._spec, torch.as_tensor(indices)
        given = row_ids(indices.cpu(), spec.shape[0], f"the lookup in {quoted(spec.name)}")
        ids, positions = np.unique(given.reshape(-1), return_inverse=True)
        base = BaseVersions()
        pulled = pull_rows(core_of(self._client), base, None, spec.name, ids, None, None)
        self._pulls += 1
        rows = as_tensor(pulled[positions].reshape(given.shape + spec.shape[1:]))
        rows = rows.to(indices.device)
        if not torch.is_grad_enabled() or spec.buffer:
            return rows
        collect = functools.partial(_collect, weakref.ref(self), self._pulls, base, given)
        rows.requires_grad_().register_post_accumulate_grad_hook(collect)  # type: ignore[no-untyped-call]
        return rows.clone()  # a leaf could not be changed in place

    def push(
        self,
        *,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
    ) -> int:
        """Pushes the gradients since the last push, and returns the version that will hold them.

        Without any, it contributes no rows, so that a round need not wait. The gradients are
        forgotten even if it raises: a stale or non-finite one would only be refused again. The
        arguments are those of `push_gradients`, and staleness counts from the oldest lookup.
        """
        spec, gradients, self._collected = self._spec, self._collected, []
        ids = [np.empty(0, np.int64)] + [each[2] for each in gradients]
        values = [np.empty((0, *spec.shape[1:]), numpy_dtype(spec.dtype))]
        values += [each[3] for each in gradients]
        core = core_of(self._client)
        if gradients:
            base = min(gradients, key=lambda each: each[0])[1]
        else:  # a server with a staleness limit wants a base even so
            pull_rows(core, base := BaseVersions(), None, spec.name, ids[0], None, None)
        rows = {spec.name: Rows(np.concatenate(ids), np.concatenate(values))}
        return user_calls.contribute(
            core, base, None, "gradient", rows, weight, None, optimizer, staleness
        ).holding

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients since the last push."""
        self._collected = []

    def extra_repr(self) -> str:
        return f"{self._spec.name!r}, shape={self._spec.shape}"


def _collect(
    table: "weakref.ref[RemoteEmbedding]", pull: int, base: BaseVersions, ids: Array, rows: Any
) -> None:
    """Moves the gradient that a backward pass has left on looked-up rows to their table."""
    gradient, rows.grad = rows.grad, None
    if (alive := table()) is not None:
        values = as_array(gradient.detach().to_dense().cpu(), "the gradient")
        shape = (ids.size, *values.shape[ids.ndim :])
        alive._collected.append((pull, base, ids.reshape(-1), values.reshape(shape)))
