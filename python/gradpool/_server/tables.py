"""A server's tensors as tables: checks the rows that a request names, and reads them.

Row ids come from the network, so nothing here trusts a client's own checks.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from .. import _native
from .._base.wording import quoted
from .._native import Tensors
from .._protocol.messages import Contribute, Shard, tensor_label
from .._protocol.settings import Settings
from .._tensors import row_payload
from .._tensors.layout import Indices, Layout, Spec
from .._tensors.row_payload import RowSet
from .._tensors.rows import TableRows, check_range, row_width
from ..errors import ProtocolError, TensorMismatchError


class Tables:
    """Immutable. On a shard, a table may be a flat piece that begins and ends in mid-row."""

    def __init__(self, layout: Layout, shard: Shard | None) -> None:
        self._layout = layout
        self._shard = shard

    def push_layout(self, request: Contribute) -> Layout:
        """The layout of a payload with rows. Raises, before memory is taken, if they cannot be."""
        self.check_sets(sets := request.rows or [], request.indices)
        dense, indices = self._dense_layout(request)
        return row_payload.payload_layout(self._layout, dense.native.packed_bytes(indices), sets)

    def split(
        self, request: Contribute, payload: Tensors, node: int, settings: Settings
    ) -> tuple[Tensors, list[TableRows]]:
        """The payload that the dense tensors would have had alone, and the checked rows."""
        if request.arena is not None:
            raise ProtocolError("a contribution with rows cannot lie in shared memory")
        self.check_sets(sets := request.rows or [], request.indices)
        dense, tables = row_payload.unpack(payload, sets, *self._dense_layout(request))
        self.check_ids(tables)
        if settings.check_finite and (index := row_payload.non_finite(payload, tables)) is not None:
            raise self._layout.non_finite(index, tensor_label("gradient", node))
        if request.encoding is not None or not settings.deterministic:
            # The payload's memory is given back once the dense tensors are decoded or summed.
            tables = [t._replace(ids=t.ids.copy(), values=t.values.copy()) for t in tables]
        return dense, tables

    def check_sets(self, sets: Sequence[RowSet], dense: Indices) -> None:
        """Raises unless a contribution can hold these rows beside its `dense` tensors."""
        held, last = set(range(len(self._layout)) if dense is None else dense), -1
        for each in sets:
            self._height(each)
            if each.tensor <= last or each.tensor in held or each.tensor in self._layout.buffers:
                raise TensorMismatchError(
                    f"{self._label(each.tensor)} is out of order, sent twice or for a buffer"
                )
            last = each.tensor

    def check_ids(self, tables: Iterable[TableRows]) -> None:
        """Raises unless a gradient's ids are in range and strictly increasing."""
        for rows in tables:
            label = self._label(rows.tensor)
            check_range(rows.ids, self._height(RowSet.of(rows)), label)
            if (rows.ids[1:] <= rows.ids[:-1]).any():
                raise TensorMismatchError(f"{label} has indices that do not increase")

    def take(
        self, store: _native.Store, wanted: Sequence[tuple[RowSet, bytes]]
    ) -> tuple[int, Tensors]:
        """The current version's number, and a copy of some rows: a pull of them leases nothing."""
        all_ids, last = [], -1
        for rows, ids in wanted:
            height, label = self._height(rows), self._label(rows.tensor)
            if rows.tensor <= last:
                raise TensorMismatchError(f"{label} is out of order or sent twice")
            if len(ids) != 8 * rows.count:
                raise TensorMismatchError(f"{label} must come with {rows.count} int64 indices")
            all_ids.append(np.frombuffer(ids, np.int64))
            check_range(all_ids[-1], height, label)
            last = rows.tensor
        sets = [rows for rows, _ in wanted]
        values = row_payload.values_layout(self._layout, sets).native.empty(None)
        tables = store.pin([rows.tensor for rows in sets])
        for rows, indices, array in zip(sets, all_ids, values.arrays(), strict=True):
            _native.take_rows(tables, (rows.tensor, rows.skip, indices, array))
        return tables.version, values

    def _dense_layout(self, request: Contribute) -> tuple[Layout, Indices]:
        if request.encoding is None:
            return self._layout, request.indices
        return request.encoding.payload_layout(self._layout, request.indices), None

    def _height(self, rows: RowSet) -> int:
        """How many rows the table has here. Raises unless `rows` fits it."""
        if rows.tensor >= len(self._layout):
            raise TensorMismatchError(f"the model has no tensor number {rows.tensor}")
        spec, label = self._layout.specs[rows.tensor], self._label(rows.tensor)
        whole = self._whole.get(spec.name, spec)
        is_cut = whole.shape != spec.shape and len(spec.shape) == 1
        width = row_width(whole if is_cut else spec, label)
        if rows.width != width or rows.skip >= (width if is_cut else 1):
            raise TensorMismatchError(f"{label} does not fit its rows of {width} elements")
        height = spec.shape[0]
        if is_cut and height:
            height = (rows.skip + height + width - 1) // width
        if rows.count > height:
            raise TensorMismatchError(f"{label} has {rows.count} rows; the tensor has {height}")
        return height

    @functools.cached_property
    def _whole(self) -> dict[str, Spec]:
        return {spec.name: spec for spec in self._shard.specs} if self._shard else {}

    def _label(self, tensor: int) -> str:
        return f"a request for rows of {quoted(self._layout.names[tensor])}"
