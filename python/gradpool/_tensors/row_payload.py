"""How rows travel and are journalled.

The payload of a contribution with rows begins with the bytes that its dense tensors would have had
alone. Each table's int64 ids and values follow. The reply to a pull holds just the values.
"""

import functools
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from .._base import limits
from .._native import Tensors
from .arrays import Array
from .layout import Indices, Layout, Spec
from .rows import TableRows

_Size = Annotated[int, msgspec.Meta(ge=0, le=limits.MODEL_BYTES)]


class RowSet(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Describes one table's rows in a payload."""

    tensor: _Size
    count: _Size
    width: _Size
    skip: _Size  # as in `TableRows`

    @classmethod
    def of(cls, rows: TableRows) -> "RowSet":
        count, width = rows.values.shape
        return cls(rows.tensor, count, width, rows.skip)


def values_layout(model: Layout, sets: Sequence[RowSet]) -> Layout:
    """The layout of the reply to a pull of these rows."""
    return _values_layout(tuple((model.specs[s.tensor].dtype, s.count, s.width) for s in sets))


@functools.lru_cache(maxsize=16)
def _values_layout(tables: tuple[tuple[str, int, int], ...]) -> Layout:
    return Layout(
        Spec(f"values {position}", dtype, (count, width), buffer=True)
        for position, (dtype, count, width) in enumerate(tables)
    )


def payload_layout(model: Layout, dense_bytes: int, sets: Sequence[RowSet]) -> Layout:
    specs = [Spec("dense", "uint8", (dense_bytes,), buffer=True)]
    for position, each in enumerate(sets):
        specs.append(Spec(f"ids {position}", "int64", (each.count,), buffer=True))
        dtype = model.specs[each.tensor].dtype
        specs.append(Spec(f"values {position}", dtype, (each.count, each.width)))
    return Layout(specs, room=3)


def pack(model: Layout, dense: Tensors, tables: Sequence[TableRows]) -> Tensors:
    """A payload over the rows' own arrays and a copy of `dense`."""
    [packed] = dense.packed_copy().segments() or [memoryview(b"")]
    arrays: list[Array] = [np.frombuffer(packed, np.uint8)]
    for rows in tables:
        arrays += rows.ids, rows.values
    return payload_layout(model, dense.nbytes, list(map(RowSet.of, tables))).read(arrays, "{}")


def unpack(
    payload: Tensors, sets: Sequence[RowSet], dense_layout: Layout, indices: Indices
) -> tuple[Tensors, list[TableRows]]:
    """The inverse of `pack`, over the payload's memory. It does not check the ids."""
    dense, *rest = payload.arrays()
    tables = [
        TableRows(each.tensor, each.skip, ids, values)
        for each, ids, values in zip(sets, rest[::2], rest[1::2], strict=True)
    ]
    return dense_layout.native.packed(dense.data, indices), tables


def non_finite(payload: Tensors, tables: Sequence[TableRows]) -> int | None:
    """The first table whose rows in a payload hold a NaN or an infinity."""
    position = payload.first_refused()
    return None if position is None else tables[position // 2 - 1].tensor
